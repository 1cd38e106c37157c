"""Lining up datasets that are joined, by what their axes mean and not by position."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np

from keras_h5seq import notify
from keras_h5seq.index.dataset import Dataset
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.readers.composed import Derived, through
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Rows


@dataclasses.dataclass(frozen=True)
class AxisLabels:
    """The labels along one axis, such as genes or latitudes. They are read only if need be.

    Attributes:
        digests: Of the labels in their order, and of the same sorted.
        owner: The dataset, as messages name it.
    """

    digests: list[str]
    owner: str
    file: ScannedFile
    query: MetadataQuery

    def values(self) -> list[Any]:
        is_open = self.file.is_open
        values: list[Any] = self.file.ask(self.query)
        if not is_open:
            self.file.close()
        return values


class Alignment:
    """What the first of an array's datasets had, for the others to follow.

    Attributes:
        is_needed: False for an array of one dataset, which has nothing to line up with.
        dimensions: The names of the first variable's axes, and that variable in messages.
    """

    def __init__(self, is_needed: bool) -> None:
        self.is_needed, self._has_warned = is_needed, False
        self.dimensions: tuple[list[str], str] | None = None
        self._labels: dict[str, AxisLabels] = {}
        self._units: dict[Hashable, tuple[str, str]] = {}

    def first_labels(self, axis_name: str, labels: AxisLabels) -> AxisLabels:
        return self._labels.setdefault(axis_name, labels)

    def note_units(self, field: Hashable, dataset: Dataset) -> None:
        if isinstance(units := dataset.attrs.get("units"), str):
            first, owner = self._units.setdefault(field, (units.strip(), dataset.label))
            if first != units.strip() and not self._has_warned:
                self._has_warned = True
                notify.warn(
                    f"{owner} has the units {first!r:.80}, but {dataset.label} has {units!r:.80}. "
                    "They are joined as stored. Load them apart, convert one, and concatenate()."
                )


def order_like(first: AxisLabels, own: AxisLabels) -> Rows | None:
    """Where each of the first's labels is among `own`, which are the same in another order.

    None if labels repeat, so that this cannot be told.
    """
    places = {label: place for place, label in enumerate(own.values())}
    order = np.array([places.get(label, -1) for label in first.values()], np.int64)
    return order if len(places) == len(order) and order.min() >= 0 else None


def reordered(source: Source, axis: int, order: Rows | int) -> Source:
    """`source` with its positions along an axis taken in that order, or at one position."""
    if np.array_equal(order, np.arange(source.shape[axis])[::-1]):
        return through(source, _Take(axis, slice(None, None, -1)), axis - 1)
    return Derived([source], _Take(axis, order), axis - 1)


def transposed(source: Source, axes: list[int]) -> Source:
    kept = next(n for n, axis in enumerate(axes) if n != axis) - 1
    return through(source, _Transpose(tuple(axes)), kept)


@dataclasses.dataclass(frozen=True, eq=False)
class _Take:
    axis: int
    index: Any

    def __call__(self, values: Array) -> Array:
        taken: Array = values[(*[slice(None)] * self.axis, self.index)]
        return taken


@dataclasses.dataclass(frozen=True)
class _Transpose:
    axes: tuple[int, ...]

    def __call__(self, values: Array) -> Array:
        return values.transpose(self.axes)
