"""Patches: boxes over the leading axes of each sample. Positions are computed, never listed."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads
from keras_h5seq.rows import Array, Rows, bounds_of, run_of


class Patches(View):
    """`sample_shapes` and `grids` have a line for each sample, or one for all if they are dense."""

    def __init__(self, base: Lazy, size: Any, stride: Any) -> None:
        self.sample_shapes = shapes = (
            base.shapes() if base.element is not None else base.shapes()[:1]
        )
        self.size = arguments.sizes("size", size)
        rank = len(self.size)
        self.stride = self.size if stride is None else arguments.sizes("stride", stride, rank)
        super().__init__(base, self.size, self.stride)
        self._require_fit()
        self.grids = -(-(shapes[:, :rank] - self.size) // self.stride) + 1
        if self.grids.prod(axis=1, dtype=float).sum() * (base.shape[0] // len(shapes)) >= 2**62:
            raise ValueError(f"{base.label} has too many patches to number. Raise `stride`.")
        self._bounds = bounds_of(self.grids.prod(axis=1))
        self.shape = (
            int(self.first_of(np.array(base.shape[0]))),
            *self.size,
            *shapes[0, rank:].tolist(),
        )
        self.dtype = base.dtype if base.element is None else base.element
        self.classes = base.classes
        self.catalog = base.catalog and base.catalog.renumbered(self.first_of)

    def first_of(self, samples: Rows) -> Rows:
        """The number of each sample's first patch."""
        firsts: Rows = samples * self._bounds[1] if len(self.grids) == 1 else self._bounds[samples]
        return firsts

    def under(self, rows: Rows) -> Rows:
        """The sample of each patch."""
        return rows // self._bounds[1] if len(self.grids) == 1 else run_of(self._bounds, rows)

    def shape_of(self, sample: Any) -> Rows:
        """The shape of samples, along the axes that patches move on."""
        return self.sample_shapes[sample % len(self.sample_shapes), : len(self.size)]

    def positions(self, sample: int) -> list[Rows]:
        """Where patches start along each axis."""
        lasts = self.shape_of(sample) - self.size
        return [
            np.append(np.arange(0, last, step), last)
            for last, step in zip(lasts, self.stride, strict=True)
        ]

    def corners(self, rows: Rows) -> Rows:
        """Each patch's sample, and where it starts there."""
        corners = np.empty((len(rows), 1 + len(self.size)), np.int64)
        corners[:, 0] = samples = self.under(rows)
        rest, grids = rows - self.first_of(samples), self.grids[samples % len(self.grids)]
        for axis in range(len(self.size), 0, -1):
            rest, corners[:, axis] = np.divmod(rest, grids[:, axis - 1])
        corners[:, 1:] = np.minimum(
            corners[:, 1:] * self.stride, self.shape_of(samples) - self.size
        )
        return corners

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        return self.base.read(self._boxes(rows), context)

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.base, self._boxes(selection.rows))]

    def overlaps(self) -> list[tuple[Any, Rows | None]]:
        return [(self, None)]

    def _boxes(self, rows: Rows) -> Selection:
        corners = self.corners(rows)
        return Selection(corners[:, 0], 1, corners[:, 1:], self.size)

    def _require_fit(self) -> None:
        shapes, rank = self.sample_shapes, len(self.size)
        if rank > shapes.shape[1]:
            raise ValueError(
                f"Patches of {self.size} need samples with at least {rank} axes, but those of "
                f"{self.base.label} have shape {tuple(shapes[0].tolist())}. If the whole dataset "
                "is one sample, pass stack=True."
            )
        for is_bad, fault in (
            (
                shapes[:, :rank] < self.size,
                "is smaller than a patch. Call pad() first, or use smaller patches",
            ),
            (
                shapes[:, rank:] != shapes[0, rank:],
                "differs from the first along an axis that patches keep whole. Call pad() first",
            ),
        ):
            if is_bad.any():
                sample = int(is_bad.any(axis=1).argmax())
                shape = tuple(shapes[sample].tolist())
                raise ValueError(
                    f"For patches of {self.size}, the sample of shape {shape} in "
                    f"{self.base.locate(sample)} {fault}."
                )
