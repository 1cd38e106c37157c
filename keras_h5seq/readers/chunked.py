"""Chunks that are compressed, checksummed, unwritten or cut along another axis."""

from __future__ import annotations

import itertools

import numpy as np

from keras_h5seq.index.dataset import Dataset, axis_first
from keras_h5seq.io.h5py_files import damaged
from keras_h5seq.io.range_reader import RangeReader
from keras_h5seq.readers import filters
from keras_h5seq.readers.bands import bands_of, cuts_of
from keras_h5seq.readers.codecs import Unfamiliar
from keras_h5seq.readers.execute import DamagedChunk, Layout, execute
from keras_h5seq.readers.fallback import Fallback
from keras_h5seq.readers.plans import ChunkPart, ChunkPlan, ReadPlan, dense_strides
from keras_h5seq.readers.selection import Selection
from keras_h5seq.rows import Array


class Chunked(Layout):
    """Decodes each chunk under a selection once, along any axis."""

    chunk: tuple[int, ...]

    def __init__(self, dataset: Dataset, axis: int) -> None:
        assert dataset.index is not None
        self.files, self.dtype, self.cost = (dataset.file,), dataset.dtype, dataset.cost(axis)
        self.shape, self.chunk = axis_first(dataset.shape, axis), axis_first(dataset.chunk, axis)
        self.is_encoded = any(map(filters.compresses, dataset.used_filters))
        self._dataset, self._index, self._axis = dataset, dataset.index, axis
        self.range_reader = RangeReader(self.files, None, self._index.offsets, self._index.sizes)
        self._chunk_strides = axis_first(dense_strides(dataset.chunk, self.dtype.itemsize), axis)
        # How far apart the numbers of neighbouring chunks are, along each axis.
        self._steps = axis_first(dense_strides(dataset.grid, 1), axis)
        is_row_a_chunk = self.chunk == (1, *self.shape[1:]) and self._index.is_complete
        self._decodes_rows = is_row_a_chunk and bool(dataset.filters)

    def plan(self, selection: Selection) -> ReadPlan:
        form = self._dataset, selection.shape_from(self.shape), (self.chunk, self._chunk_strides)
        if self._decodes_rows and not selection.size:
            return ChunkPlan(*form, selection.rows)
        parts: dict[int, list[ChunkPart]] = {}
        for first, rows, box in selection.by_box(self.shape):
            # For each chunk that a band has in the box: its number in the band, the part that is
            # wanted, and where that goes.
            tiles = [
                (
                    sum(cut[0] * step for cut, step in zip(cuts, self._steps[1:], strict=True)),
                    tuple(cut[1] for cut in cuts),
                    tuple(cut[2] for cut in cuts),
                )
                for cuts in itertools.product(*map(cuts_of, box, self.chunk[1:]))
            ]
            for band, target, inside in bands_of(rows, self.band, first):
                for number, wanted, place in tiles:
                    part = (inside, *wanted), (target, *place)
                    parts.setdefault(band * self._steps[0] + number, []).append(part)
        places = self._index.find(np.fromiter(parts, np.int64, len(parts)))
        listed = list(zip(places.tolist(), parts.values(), strict=True))
        written = [each for place, each in listed if place >= 0]
        unwritten = [part for place, each in listed if place < 0 for part in each]
        return ChunkPlan(*form, places[places >= 0], written, unwritten)

    def read(self, selection: Selection) -> Array:
        plan = self.plan(selection)
        try:
            values: Array = execute(plan, self.range_reader)
        except Unfamiliar:
            return Fallback(self._dataset, self._axis).read(selection)
        except DamagedChunk as error:
            assert isinstance(plan, ChunkPlan)
            number, cause = error.args
            rows = selection.rows[number if plan.parts is None else plan.parts[number][0][1][0]]
            raise damaged(f"Row {rows.min():,} of {self._dataset.label}", cause) from None
        return values
