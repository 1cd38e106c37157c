"""Large compressed samples that are read in boxes: each chunk is kept as it is first decoded.

The copy holds each sample in C order, so that a box is then as quick as from a contiguous dataset.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from keras_h5seq.cache import policy
from keras_h5seq.cache.copies import CachedSource, StoreSize
from keras_h5seq.io.block_store import BlockStore
from keras_h5seq.io.cache_paths import CachePath, NoRoomError
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads
from keras_h5seq.rows import Array, Box, Rows, bounds_of, box_at, ceil_div, size_of


class _Geometry(NamedTuple):
    """How samples lie in the copy. If all have one shape, this describes one, which repeats.

    Attributes:
        grids: How many chunks lie along each axis of each sample.
        offsets: The first byte of each sample, and then the end of the last.
        first_chunks: The number of each sample's first chunk, and then the count of all.
    """

    shapes: Rows
    grids: Rows
    offsets: Rows
    first_chunks: Rows


class ChunkCache(CachedSource):
    """A copy of decoded chunks of `tiled`, which serves boxes. Whole rows come from `source`."""

    def __init__(self, source: Source, tiled: Source, path: CachePath | None, label: str) -> None:
        super().__init__(source, path, label)
        assert tiled.chunk is not None
        self._tiled = tiled
        self._tile = np.array(tiled.chunk[1:])
        self._boxes_read = 0

    def store_size(self) -> StoreSize:
        """The copy is laid out by sample, not by chunk, so it cannot be partial."""
        geometry = self._geometry
        repeats = self.shape[0] // len(geometry.shapes)
        nbytes = int(geometry.offsets[-1]) * repeats
        chunk_count = int(geometry.first_chunks[-1]) * repeats
        if nbytes > policy.most_cached_bytes():
            raise NoRoomError("it would not fit in half of the memory")
        return StoreSize(chunk_count, ceil_div(nbytes, chunk_count))

    def is_earned_by(self, selection: Selection) -> bool:
        """The second box earns the copy."""
        self._boxes_read += len(selection)
        return self._boxes_read > 1

    def read(self, selection: Selection) -> Array:
        if not selection.size:
            return self.source.read(selection)
        selection = selection.by_row()
        store = self._store_for(selection)
        if store is None:
            return self._tiled.read(selection)
        samples = self._samples_in(store, selection.starts)
        box_shape = (*selection.size, *samples[0].shape[len(selection.size) :])
        self._fill_chunks(store, selection, samples, box_shape)
        values = np.empty((len(samples), *box_shape), self.value_dtype)
        for value, sample, corner in zip(values, samples, selection.corners.tolist(), strict=True):
            value[...] = sample[box_at(corner, selection.size)]
        return values

    def translate(self, selection: Selection) -> SourceReads:
        if selection.size:
            return []
        return [(self.source, selection)]

    @cached_property
    def _geometry(self) -> _Geometry:
        shapes = self.shapes()
        if not self.is_ragged:
            shapes = shapes[:1]
        grids = ceil_div(shapes, self._tile)
        sizes = shapes.prod(axis=1) * self.value_dtype.itemsize
        return _Geometry(shapes, grids, bounds_of(sizes), bounds_of(grids.prod(axis=1)))

    def _samples_in(self, store: BlockStore, rows: Rows) -> list[Array]:
        """Each row's place in the copy, as an array. Chunks that are not filled hold anything."""
        geometry = self._geometry
        repeats, kinds = np.divmod(rows, len(geometry.shapes))
        offsets = repeats * geometry.offsets[-1] + geometry.offsets[kinds]
        dtype = self.value_dtype
        places = zip(geometry.shapes[kinds].tolist(), offsets.tolist(), strict=True)
        return [np.ndarray(shape, dtype, store.data, offset) for shape, offset in places]

    def _chunks_under(self, selection: Selection, box_shape: tuple[int, ...]) -> tuple[Rows, Rows]:
        """For each box, the numbers of the chunks under it, and their places in the grid.

        Boxes that touch fewer chunks than others repeat some, so that all lines have one length.
        """
        geometry = self._geometry
        rank = len(box_shape)
        corners = selection.corners_over(rank)
        firsts = corners // self._tile
        lasts = (corners + box_shape - 1) // self._tile
        most_along_axes = (lasts - firsts).max(axis=0) + 1
        steps = np.indices(most_along_axes).reshape(rank, -1).T
        places = np.minimum(firsts[:, None] + steps, lasts[:, None])

        repeats, kinds = np.divmod(selection.starts, len(geometry.shapes))
        numbers = np.zeros(places.shape[:2], np.int64)
        for axis, counts in enumerate(geometry.grids[kinds].T):
            numbers = numbers * counts[:, None] + places[..., axis]
        first_chunks = repeats * geometry.first_chunks[-1] + geometry.first_chunks[kinds]
        return numbers + first_chunks[:, None], places

    def _fill_chunks(
        self,
        store: BlockStore,
        selection: Selection,
        samples: list[Array],
        box_shape: tuple[int, ...],
    ) -> None:
        """Decode those of the chunks under the boxes that the copy lacks."""
        numbers, places = self._chunks_under(selection, box_shape)

        def find(chunk: int) -> tuple[int, Box]:
            """An item whose sample holds the chunk, and the chunk's box in that sample."""
            item, step = divmod(int((numbers == chunk).argmax()), numbers.shape[1])
            corner = places[item, step] * self._tile
            size = np.minimum(self._tile, samples[item].shape - corner)
            return item, box_at(corner.tolist(), size.tolist())

        def content(chunk: int) -> Array:
            item, box = find(chunk)
            return np.ascontiguousarray(samples[item][box]).ravel().view(np.uint8)

        for chunk in np.unique(store.missing(numbers.ravel(), content)).tolist():
            item, box = find(chunk)
            corner = np.array([[cut.start for cut in box]])
            one_chunk = Selection(selection.starts[item : item + 1], 1, corner, size_of(box))
            samples[item][box] = self._tiled.read(one_chunk)[0]
            store.record(np.array([chunk]), content)
