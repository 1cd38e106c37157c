"""Ragged rows that each lie whole and unencoded: a contiguous dataset for each sample."""

from __future__ import annotations

import math
import operator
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
        self.files = tuple(files)
        self.shape = (len(shapes),)
        self.dtype = np.dtype(object)
        self.element = stored.newbyteorder("=")
        self.rank = shapes.shape[1]
        self._stored = stored
        self._owners = owners
        self._offsets = offsets
        self._shapes = shapes
        self._sizes = shapes.prod(axis=1) * stored.itemsize
        self.range_reader = RangeReader(files, owners, offsets, self._sizes)

    def shapes(self) -> Rows:
        return self._shapes

    def plan(self, selection: Selection) -> ReadPlan:
        selection = selection.by_row()
        rows = selection.starts
        box = selection.size
        if not box:
            return SpanPlan(self._owners[rows], self._offsets[rows], self._sizes[rows])
        # Runs end with the box's last axis in every sample, though in some they would run on.
        itemsize = self._stored.itemsize
        shapes = self._shapes[rows].tolist()
        outer_axes = box[:-1]
        run_starts = np.empty((len(rows), math.prod(outer_axes)), np.int64)
        for line, shape, corner in zip(run_starts, shapes, selection.corners.tolist(), strict=True):
            strides = dense_strides(tuple(shape), itemsize)
            corner_offset = sum(map(operator.mul, corner, strides))
            from_corner, _ = runs_of(outer_axes, strides[: len(outer_axes)], 0)
            np.add(from_corner, corner_offset, out=line)
        run_starts += self._offsets[rows, None]
        values_in_run = box[-1] * math.prod(shapes[0][len(box) :])
        return CopyPlan(self._owners[rows], run_starts, (values_in_run,), (itemsize,), self._stored)

    def read(self, selection: Selection) -> Array:
        plan = self.plan(selection)
        shapes = self._shapes[selection.rows].tolist()
        if not isinstance(plan, SpanPlan):
            shape = selection.shape_from((0, *shapes[0]))
            return np.ndarray(shape, self._stored, execute(plan, self.range_reader))
        pairs = zip(shapes, views(plan, self.range_reader), strict=True)
        return objects(np.ndarray(shape, self._stored, view) for shape, view in pairs)
