"""Large compressed samples that are read in boxes: each chunk is kept as it is first decoded.

The copy holds each sample in C order, so that a box is then as quick as from a contiguous dataset.
"""

from __future__ import annotations

import numpy as np

from keras_h5seq.cache import policy
from keras_h5seq.cache.copies import Copy
from keras_h5seq.io.block_store import BlockStore
from keras_h5seq.io.cache_paths import CachePath
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads
from keras_h5seq.rows import Array, Box, Rows, bounds_of, box_at, size_of


class ChunkCache(Copy):
    """Boxes come from `tiled` through the copy. Whole rows of it come from `source`."""

    def __init__(self, source: Source, tiled: Source, path: CachePath | None, label: str) -> None:
        super().__init__(source, path, label)
        assert tiled.chunk is not None
        self._tiled, self._tile = tiled, np.array(tiled.chunk[1:])
        self._stored = self.dtype if self.element is None else self.element
        self._boxes_read = 0

    def read(self, selection: Selection) -> Array:
        if not selection.size:
            return self.source.read(selection)
        selection = selection.by_row()
        self._boxes_read += len(selection.starts)
        store = self._store if self._store and self._store.is_intact() else self._begun()
        if store is None:
            return self._tiled.read(selection)
        (shapes, grids, bounds, first_chunks), size = self._geometry, selection.size
        turns, kinds = np.divmod(selection.starts, len(shapes))
        starts, shapes = (turns * bounds[-1] + bounds[kinds]).tolist(), shapes[kinds]
        samples: list[Array] = [
            np.ndarray(shape, self._stored, store.data, start)
            for shape, start in zip(shapes.tolist(), starts, strict=True)
        ]
        # The chunks under each box. Those of the boxes that touch fewer are repeated.
        lows = np.zeros_like(shapes)
        lows[:, : len(size)] = selection.corners
        extent = np.array([*size, *shapes[0, len(size) :]])
        firsts, lasts = lows // self._tile, (lows + extent - 1) // self._tile
        steps = np.indices((lasts - firsts).max(axis=0) + 1).reshape(len(extent), -1).T
        places = np.minimum(firsts[:, None] + steps, lasts[:, None])
        numbers = np.zeros(places.shape[:2], np.int64)
        for axis, grid in enumerate(grids[kinds].T):
            numbers = numbers * grid[:, None] + places[..., axis]
        numbers += (turns * first_chunks[-1] + first_chunks[kinds])[:, None]

        def where(chunk: int) -> tuple[int, Box]:
            item, step = divmod(int((numbers == chunk).argmax()), len(steps))
            corner = places[item, step] * self._tile
            return item, box_at(
                corner.tolist(), np.minimum(self._tile, shapes[item] - corner).tolist()
            )

        def content(chunk: int) -> Array:
            item, box = where(chunk)
            return np.ascontiguousarray(samples[item][box]).ravel().view(np.uint8)

        for chunk in np.unique(store.missing(numbers.ravel(), content)).tolist():
            item, box = where(chunk)
            corner = np.array([[cut.start for cut in box]])
            asked = Selection(selection.starts[item : item + 1], 1, corner, size_of(box))
            samples[item][box] = self._tiled.read(asked)[0]
            store.record(np.array([chunk]), content)
        values = np.empty((len(samples), *extent), self._stored)
        for value, sample, corner in zip(values, samples, selection.corners.tolist(), strict=True):
            value[...] = sample[box_at(corner, size)]
        return values

    def translate(self, selection: Selection) -> SourceReads:
        return [] if selection.size else [(self.source, selection)]

    @cached_property
    def _geometry(self) -> tuple[Rows, Rows, Rows, Rows]:
        """Each sample's shape, chunk grid, offset and first chunk; one line if all are alike."""
        shapes = self.shapes()[: 1 if self.element is None else None]
        grids = -(-shapes // self._tile)
        sizes = shapes.prod(axis=1) * self._stored.itemsize
        return shapes, grids, bounds_of(sizes), bounds_of(grids.prod(axis=1))

    def _begun(self) -> BlockStore | None:
        """A single box begins no copy. Blocks are not where a store has them, so all must fit."""
        if self.refusal or not (self._boxes_read > 1 or (self.path and self.path.exists())):
            return None
        shapes, _, *bounds = self._geometry
        nbytes, count = (int(each[-1]) * (self.shape[0] // len(shapes)) for each in bounds)
        if nbytes > policy.most_cached_bytes():
            self._refuse("it would not fit in half of the memory")
        return self._opened(count, -(-nbytes // count))
