"""Ragged rows that each lie whole and unencoded: a contiguous dataset for each sample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq.io.file import File
from keras_h5seq.io.range_reader import RangeReader
from keras_h5seq.readers.execute import Layout, execute, views
from keras_h5seq.readers.plans import CopyPlan, ReadPlan, SpanPlan, dense_strides, runs_of
from keras_h5seq.readers.selection import Selection
from keras_h5seq.rows import Array, Rows, objects


class Scattered(Layout):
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
        self.element, self.rank, self._stored = stored.newbyteorder("="), shapes.shape[1], stored
        self._owners, self._offsets, self._shapes = owners, offsets, shapes
        self._sizes = shapes.prod(axis=1) * stored.itemsize
        self.range_reader = RangeReader(files, owners, offsets, self._sizes)

    def shapes(self) -> Rows:
        return self._shapes

    def plan(self, selection: Selection) -> ReadPlan:
        selection, itemsize = selection.by_row(), self._stored.itemsize
        rows, size = selection.starts, selection.size
        if not size:
            return SpanPlan(self._owners[rows], self._offsets[rows], self._sizes[rows])
        # Runs end with the box's last axis in every sample, though in some they would run on.
        shapes, outer = self._shapes[rows].tolist(), size[:-1]
        starts = np.empty((len(rows), math.prod(outer)), np.int64)
        for line, shape, corner in zip(starts, shapes, selection.corners.tolist(), strict=True):
            strides = dense_strides(tuple(shape), itemsize)
            first = sum(at * stride for at, stride in zip(corner, strides, strict=False))
            np.add(runs_of(outer, strides[: len(outer)], 0)[0], first, out=line)
        starts += self._offsets[rows, None]
        run = size[-1] * math.prod(shapes[0][len(size) :])
        return CopyPlan(self._owners[rows], starts, (run,), (itemsize,), self._stored)

    def read(self, selection: Selection) -> Array:
        plan, shapes = self.plan(selection), self._shapes[selection.rows].tolist()
        if not isinstance(plan, SpanPlan):
            shape = selection.shape_from((0, *shapes[0]))
            return np.ndarray(shape, self._stored, execute(plan, self.range_reader))
        pairs = zip(shapes, views(plan, self.range_reader), strict=True)
        return objects(np.ndarray(shape, self._stored, view) for shape, view in pairs)
