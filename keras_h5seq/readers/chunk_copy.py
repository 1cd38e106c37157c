"""Large compressed samples that are read in boxes: each chunk is kept as it is first decoded.

The copy holds each sample in C order, so that a box is then as quick as from a contiguous dataset.
"""

from __future__ import annotations

import numpy as np

from keras_h5seq.cache.paths import CachePath
from keras_h5seq.readers.row_copy import Gradual
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Rows, bounds_of, box_at


class ChunkCopy(Gradual):
    """`shapes` are the samples' own; one stands for all if they are dense."""

    def __init__(self, source: Source, shapes: Rows, place: CachePath | None, label: str) -> None:
        super().__init__(source, place, label)
        assert source.chunk is not None
        self._stored = self.dtype if self.element is None else self.element
        self._shapes, self._tile = shapes, np.array(source.chunk[1:])
        self._grids = -(-shapes // self._tile)
        self._starts = bounds_of(shapes.prod(axis=1) * self._stored.itemsize)
        self._first_cells = bounds_of(self._grids.prod(axis=1))
        self._repeats = self.shape[0] // len(shapes)

    def read(self, rows: Rows) -> Array:
        return self.source.read(rows)

    def read_boxes(self, corners: Rows, size: tuple[int, ...]) -> Array:
        """Boxes of one row each."""
        total, cells = (int(each[-1]) * self._repeats for each in (self._starts, self._first_cells))
        ledger = self.ledger(total, cells, may_begin=len(corners) > 1)
        if ledger is None:
            return self.source.read_boxes(corners, size)
        turns, kinds = np.divmod(corners[:, 0], len(self._shapes))
        starts = (turns * self._starts[-1] + self._starts[kinds]).tolist()
        shapes = self._shapes[kinds]
        samples: list[Array] = [
            np.ndarray(shape, self._stored, ledger.data, start)
            for shape, start in zip(shapes.tolist(), starts, strict=True)
        ]

        # The cells under each box. Those of the boxes that touch fewer are repeated.
        lows = np.zeros_like(shapes)
        lows[:, : len(size) - 1] = corners[:, 1:]
        extent = np.array([*size[1:], *shapes[0, len(size) - 1 :]])
        firsts, lasts = lows // self._tile, (lows + extent - 1) // self._tile
        steps = np.indices((lasts - firsts).max(axis=0) + 1).reshape(len(extent), -1).T
        places = np.minimum(firsts[:, None] + steps, lasts[:, None])
        numbers = np.zeros(places.shape[:2], np.int64)
        for axis, grid in enumerate(self._grids[kinds].T):
            numbers = numbers * grid[:, None] + places[..., axis]
        numbers += (turns * self._first_cells[-1] + self._first_cells[kinds])[:, None]

        def where(cell: int) -> tuple[int, tuple[slice, ...]]:
            box, step = divmod(int((numbers == cell).argmax()), len(steps))
            corner = places[box, step] * self._tile
            return box, box_at(
                corner.tolist(), np.minimum(self._tile, shapes[box] - corner).tolist()
            )

        def content(cell: int) -> Array:
            box, tile = where(cell)
            return np.ascontiguousarray(samples[box][tile]).ravel().view(np.uint8)

        for cell in np.unique(ledger.missing(numbers.ravel(), content)).tolist():
            box, tile = where(cell)
            samples[box][tile] = self.source.read_box(corners[box, :1], tile)[0]
            ledger.record(np.array([cell]), content)

        values = np.empty((len(corners), 1, *extent), self._stored)
        for value, sample, corner in zip(values, samples, corners[:, 1:].tolist(), strict=True):
            value[0] = sample[box_at(corner, size[1:])]
        return values
