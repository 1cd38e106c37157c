"""Lining up datasets that are joined, by what their axes mean and not by position."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from keras_h5seq.formats.alignment.units import canonical_units
from keras_h5seq.index.dataset import Dataset, Group
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.io.cache_paths import digest_of
from keras_h5seq.readers.composed import Derived, through
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Rows


class Digests(NamedTuple):
    """Digests of some labels: in their own order, and sorted."""

    in_order: str
    as_set: str

    @staticmethod
    def of(labels: list[Any]) -> Digests:
        return Digests(digest_of(labels), digest_of(sorted(labels)))


class Units(NamedTuple):
    """The attribute `units`, and its dataset as messages name it."""

    text: str
    owner: str


@dataclasses.dataclass(frozen=True)
class AxisLabels:
    """The labels along one axis, such as genes or latitudes. They are read only if need be.

    Attributes:
        owner: The dataset, as messages name it.
        query: Reads the labels from `file`.
        bounds: The lowest label and the highest, if they are numbers.
    """

    digests: Digests
    owner: str
    file: ScannedFile
    query: MetadataQuery
    bounds: tuple[float, float] | None = None

    def values(self) -> list[Any]:
        was_open = self.file.is_open
        values: list[Any] = self.file.ask(self.query)
        if not was_open:
            self.file.close()
        return values


class Alignment:
    """What the first of an array's datasets had, for the others to follow.

    Attributes:
        is_needed: False for an array of one dataset, which has nothing to line up with.
        dimensions: The names of the first variable's axes, and that variable in messages.
        units: The first units of each field, or by None, of the dataset itself.
    """

    def __init__(self, is_needed: bool) -> None:
        self.is_needed = is_needed
        self.dimensions: tuple[list[str], str] | None = None
        self._labels: dict[str | int, AxisLabels] = {}
        self.units: dict[Hashable, Units] = {}

    def first_labels(self, axis: str | int, labels: AxisLabels) -> AxisLabels:
        """The labels that came first for an axis of this name or position, which may be these."""
        return self._labels.setdefault(axis, labels)

    def require_unswapped(self, name: str, position: int, labels: AxisLabels) -> None:
        """Raise if a dimension of a new name has the coordinates of another position."""
        for axis, first in self._labels.items():
            is_other_position = isinstance(axis, int) and axis != position
            if is_other_position and first.digests.as_set == labels.digests.as_set:
                raise ValueError(
                    f"The dimension {name!r:.80} of {labels.owner} has the coordinates of another "
                    f"axis of {first.owner}, so their axes seem swapped. Load the files apart, "
                    "transpose() one, and concatenate()."
                )

    def note_units(self, field: Hashable, dataset: Dataset | Group) -> None:
        """Raise if a dataset has other units than the first of its field."""
        text = dataset.attrs.get("units")
        if isinstance(text, str) and text.strip():
            units = Units(text, dataset.label)
            require_same_units(self.units.setdefault(field, units), units)


def require_same_units(first: Units, other: Units) -> None:
    if first.text != other.text and canonical_units(first.text) != canonical_units(other.text):
        raise ValueError(
            f"{first.owner} has the units {first.text!r:.80}, but {other.owner} has "
            f"{other.text!r:.80}, so their values cannot be joined. Load them apart and convert "
            "one, as in concatenate([a, b + 273.15]). If these are one unit, write "
            "concatenate([a, b * 1])."
        )


def order_like(first: AxisLabels, own: AxisLabels) -> Rows | None:
    """Where each of the first's labels is among `own`, which are the same in another order.

    None if labels repeat, so that this cannot be told.
    """
    places = {label: place for place, label in enumerate(own.values())}
    order = np.array([places.get(label, -1) for label in first.values()], np.int64)
    if len(places) != len(order) or order.min() < 0:
        return None
    return order


def reordered(source: Source, axis: int, order: Rows | int) -> Source:
    """`source` with its positions along an axis taken in that order, or at one position."""
    if np.array_equal(order, np.arange(source.shape[axis])):
        return source
    is_reversal = np.array_equal(order, np.arange(source.shape[axis])[::-1])
    if is_reversal:  # which is a view, and so may be done before reading
        return through(source, _Take(axis, slice(None, None, -1)), kept_axes=axis - 1)
    return Derived([source], _Take(axis, order), kept_axes=axis - 1)


def transposed(source: Source, axes: list[int]) -> Source:
    first_moved = next(position for position, axis in enumerate(axes) if position != axis)
    return through(source, _Transpose(tuple(axes)), kept_axes=first_moved - 1)


@dataclasses.dataclass(frozen=True, eq=False)
class _Take:
    axis: int
    index: Any

    def __call__(self, values: Array) -> Array:
        whole_axes = (slice(None),) * self.axis
        taken: Array = values[(*whole_axes, self.index)]
        return taken


@dataclasses.dataclass(frozen=True)
class _Transpose:
    axes: tuple[int, ...]

    def __call__(self, values: Array) -> Array:
        return values.transpose(self.axes)
