"""Chunks that are compressed, checksummed, unwritten or cut along another axis."""

from __future__ import annotations

import numpy as np

from keras_h5seq.index.dataset import Dataset, axis_first
from keras_h5seq.io.h5py_files import damaged
from keras_h5seq.io.range_reader import RangeReader
from keras_h5seq.readers import filters
from keras_h5seq.readers.bands import bands_of, cuts_of
from keras_h5seq.readers.blosc import UnfamiliarChunk
from keras_h5seq.readers.execute import DamagedChunk, Layout, execute
from keras_h5seq.readers.fallback import Fallback
from keras_h5seq.readers.plans import ChunkPart, ChunkPlan, ReadPlan, dense_strides
from keras_h5seq.readers.selection import Selection
from keras_h5seq.rows import Array, Box


class Chunked(Layout):
    """Decodes each chunk under a selection once, along any axis."""

    chunk: tuple[int, ...]

    def __init__(self, dataset: Dataset, axis: int) -> None:
        assert dataset.index is not None
        self.files = (dataset.file,)
        self.dtype = dataset.dtype
        self.shape = axis_first(dataset.shape, axis)
        self.chunk = axis_first(dataset.chunk, axis)
        self.cost = dataset.cost(axis)
        self.is_encoded = any(map(filters.compresses, dataset.used_filters))
        self._dataset = dataset
        self._index = dataset.index
        self._axis = axis
        self.range_reader = RangeReader(self.files, None, self._index.offsets, self._index.sizes)
        self._chunk_strides = axis_first(dense_strides(dataset.chunk, self.dtype.itemsize), axis)
        # How far apart the numbers of neighbouring chunks are, along each axis.
        self._number_strides = axis_first(dense_strides(dataset.grid, 1), axis)
        is_row_a_chunk = self.chunk == (1, *self.shape[1:]) and self._index.is_complete
        # Why each chunk that failed to decode did so, by its place in the index.
        self._damage: dict[int, str] = {}
        self._decodes_rows = is_row_a_chunk and bool(dataset.filters)

    def plan(self, selection: Selection) -> ReadPlan:
        shape = selection.shape_from(self.shape)
        if self._decodes_rows and not selection.size:
            return ChunkPlan(self._dataset, shape, self.chunk, self._chunk_strides, selection.rows)
        parts_by_chunk = self._parts_by_chunk(selection)
        places = self._index.find(np.fromiter(parts_by_chunk, np.int64, len(parts_by_chunk)))
        written = []
        unwritten = []
        for place, parts in zip(places.tolist(), parts_by_chunk.values(), strict=True):
            if place >= 0:
                written.append(parts)
            else:
                unwritten += parts
        places = places[places >= 0]
        return ChunkPlan(
            self._dataset, shape, self.chunk, self._chunk_strides, places, written, unwritten
        )

    def read(self, selection: Selection) -> Array:
        plan = self.plan(selection)
        assert isinstance(plan, ChunkPlan)
        try:
            if self._damage:
                self._refuse_known_damage(plan)
            values: Array = execute(plan, self.range_reader)
        except UnfamiliarChunk:
            return Fallback(self._dataset, self._axis).read(selection)
        except DamagedChunk as error:
            position, cause = error.args
            self._damage[int(plan.places[position])] = str(cause)
            if plan.parts is not None:
                position = plan.parts[position][0].in_result[0]
            row = selection.rows[position].min()
            raise damaged(f"Row {row:,} of {self._dataset.label}", cause) from None
        return values

    def _refuse_known_damage(self, plan: ChunkPlan) -> None:
        """Fail before decoding anything. `check` tries each row of a damaged chunk on its own."""
        for position, place in enumerate(plan.places.tolist()):
            if place in self._damage:
                raise DamagedChunk(position, self._damage[place])

    def _parts_by_chunk(self, selection: Selection) -> dict[int, list[ChunkPart]]:
        """The parts of each chunk under the selection, by the chunk's number."""
        parts: dict[int, list[ChunkPart]] = {}
        for first, rows, box in selection.by_box(self.shape):
            tiles = self._tiles_under(box)
            for band in bands_of(rows, self.band, first):
                first_chunk = band.number * self._number_strides[0]
                for number, in_chunk, in_result in tiles:
                    part = ChunkPart((band.in_band, *in_chunk), (band.in_result, *in_result))
                    parts.setdefault(first_chunk + number, []).append(part)
        return parts

    def _tiles_under(self, box: Box) -> list[tuple[int, Box, Box]]:
        """Each chunk of one band under `box`: its number there, the part wanted, and its place."""
        tiles: list[tuple[int, Box, Box]] = [(0, (), ())]
        for wanted, length, stride in zip(
            box, self.chunk[1:], self._number_strides[1:], strict=True
        ):
            cuts = cuts_of(wanted, length)
            tiles = [
                (number + cut.number * stride, (*in_chunk, cut.in_chunk), (*place, cut.in_result))
                for number, in_chunk, place in tiles
                for cut in cuts
            ]
        return tiles
