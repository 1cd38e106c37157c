"""Ragged rows that each lie whole and unencoded: a contiguous dataset for each sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq.io.file import File
from keras_h5seq.io.range_reader import RangeReader, Ranges
from keras_h5seq.readers.boxes import dense_strides, runs_of
from keras_h5seq.readers.contiguous import corners_of
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Box, Rows, objects, size_of


class Scattered(Source):
    """Row `r` has `shapes[r]`, and starts at `offsets[r]` in `files[owners[r]]`."""

    def __init__(
        self,
        files: Sequence[File],
        owners: Rows,
        offsets: Rows,
        shapes: Rows,
        stored: np.dtype[Any],
    ) -> None:
        self.files, self.shape, self.dtype = tuple(files), (len(shapes),), np.dtype(object)
        self.element, self._stored = stored.newbyteorder("="), stored
        self._owners, self._offsets, self._shapes = owners, offsets, shapes
        self.rank = shapes.shape[1]
        self._sizes = shapes.prod(axis=1) * stored.itemsize
        self._shelf = RangeReader(files, owners, offsets, self._sizes)

    def shapes(self) -> Rows:
        return self._shapes

    def read(self, rows: Rows) -> Array:
        return objects(sample.astype(self.element) for sample in self.peek(rows))

    def peek(self, rows: Rows) -> list[Array]:
        views = self._shelf.views(self._owners[rows], self._offsets[rows], self._sizes[rows])
        shapes = self._shapes[rows].tolist()
        return [
            np.ndarray(shape, self._stored, view) for shape, view in zip(shapes, views, strict=True)
        ]

    def read_box(self, rows: Rows, box: Box) -> Array:
        return self.read_boxes(corners_of(rows, box), (1, *size_of(box)))[:, 0]

    def read_boxes(self, corners: Rows, size: tuple[int, ...]) -> Array:
        rows, itemsize = corners[:, 0], self._stored.itemsize
        if size[0] > 1 or len(size) == 1:
            return super().read_boxes(corners, size)
        shapes = self._shapes[rows]
        shape = (*size[1:], *shapes[0, len(size) - 1 :].tolist())
        # Runs end with the box's last axis in every sample, though in some they would run on.
        outer, run = shape[: len(size) - 2], int(np.prod(shape[len(size) - 2 :])) * itemsize
        starts = np.empty((len(rows), int(np.prod(outer))), np.int64)
        for line, whole, corner in zip(
            starts, shapes.tolist(), corners[:, 1:].tolist(), strict=True
        ):
            strides = dense_strides(tuple(whole), itemsize)
            first = sum(at * stride for at, stride in zip(corner, strides, strict=False))
            np.add(runs_of(outer, strides[: len(outer)], 0)[0], first, out=line)
        starts += self._offsets[rows, None]
        raw = self._shelf.gather(self._owners[rows], starts, run)
        return np.ndarray((len(rows), 1, *shape), self._stored, raw)

    def ranges(self, rows: Rows | None = None) -> Ranges:
        picked = slice(None) if rows is None else rows
        return self._shelf.ranges(
            (self._owners[picked], self._offsets[picked], self._sizes[picked])
        )

    def close(self) -> None:
        self._shelf.close()
