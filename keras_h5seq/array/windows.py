"""Sliding windows: which time steps make each one."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.catalog import Catalog
from keras_h5seq.storage.reader import Rows


@dataclasses.dataclass(frozen=True)
class Windows:
    """Windows over segments of time steps; a segment is a dataset, or one group's part of it.

    Attributes:
        steps: The steps taken from each window.
        origins: The first time step of each segment.
        bounds: Segment `s` holds windows `bounds[s]:bounds[s + 1]`.
    """

    length: int
    stride: int
    steps: int | range
    origins: Rows
    bounds: Rows

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self),) if isinstance(self.steps, int) else (len(self), len(self.steps))

    @property
    def reach(self) -> int:
        """How many windows to each side share a time step with one."""
        return (self.length - 1) // self.stride

    def starts(self, numbers: Rows) -> Rows:
        if len(self.origins) == 1:
            return numbers * self.stride
        segments = self.bounds.searchsorted(numbers, side="right") - 1
        starts: Rows = self.origins[segments] + (numbers - self.bounds[segments]) * self.stride
        return starts

    def renumbered(self, catalog: Catalog) -> Catalog:
        """`catalog`, counting windows where it counted time steps."""
        return dataclasses.replace(
            catalog, bounds=self.bounds[self.origins.searchsorted(catalog.bounds)]
        )


def make_windows(catalog: Catalog, length: Any, stride: Any, steps: Any, groups: Any) -> Windows:
    length, stride = arguments.integer("length", length, 1), arguments.integer("stride", stride, 1)
    cuts = catalog.bounds
    if groups is not None:
        values = arguments.one_per_row("groups", groups, int(cuts[-1]), "time step")
        cuts = np.union1d(cuts, np.flatnonzero(values[1:] != values[:-1]) + 1)
    sizes = np.diff(cuts)
    if sizes.max() < length:
        raise ValueError(
            f"No window of {length:,} steps fits in {catalog.label}: windows never cross a file, "
            f"dataset or group, and the longest has {sizes.max():,} steps. Shorten the windows, or "
            "if time lies along another axis, pass H5Array(..., axis=-1)."
        )
    counts = np.maximum(0, (sizes - length) // stride + 1)
    return Windows(length, stride, _steps(steps, length), cuts[:-1], np.append(0, counts.cumsum()))


def _steps(steps: Any, length: int) -> int | range:
    if steps is None:
        return range(length)
    if isinstance(steps, slice):
        if picked := range(length)[steps]:
            return picked
    elif not arguments.is_integer(steps):
        raise TypeError(f"`steps` must be an integer or a slice, but got {steps!r}.")
    elif -length <= steps < length:
        return int(steps % length)
    raise ValueError(f"`steps` must pick from a window's {length:,} steps, but got {steps!r}.")
