"""One box of every sample, and nothing outside it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads, Wrapper
from keras_h5seq.rows import BLOCK_BYTES, Array, Box, ceil_div, size_of

# A box that covers less of each sample than this is not worth loading the whole dataset for.
_LEAST_SHARE_LOADED = 1 / 8


class Cropped(Wrapper):
    """The same box of each sample of `whole`. The box has a slice for every axis of a sample."""

    shapes = Source.shapes

    def __init__(self, whole: Source, box: Box) -> None:
        super().__init__(whole)
        self.shape = (whole.shape[0], *size_of(box))
        self._corner = [cut.start for cut in box]
        self._share = _share_under(box, whole)
        self.cost = whole.cost * self._share

    def read(self, selection: Selection) -> Array:
        return self.source.read(self._in_whole(selection))

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.source, self._in_whole(selection))]

    def ranges(self, selection: Selection | None = None) -> Ranges:
        if selection is None and self._share <= _LEAST_SHARE_LOADED:
            return iter(())
        return super().ranges(selection)

    def blocks(self, nbytes: int = BLOCK_BYTES) -> Iterator[range]:
        if len(self.source.inputs) > 1:  # joined parts each start a band, as only the source knows
            return self.source.blocks(nbytes)
        return Source.blocks(self, nbytes)

    def _in_whole(self, selection: Selection) -> Selection:
        corners = np.full((len(selection.starts), len(self._corner)), self._corner, np.int64)
        if selection.size:
            corners[:, : len(selection.size)] += selection.corners
        size = selection.shape_from(self.shape)[1:]
        return Selection(selection.starts, selection.lengths, corners, size)


def _share_under(box: Box, whole: Source) -> float:
    """The fraction of a sample's chunks that lie under `box`; without chunks, of its values."""
    chunk = whole.chunk or (1,) * len(whole.shape)
    share = 1.0
    for cut, chunk_length, length in zip(box, chunk[1:], whole.shape[1:], strict=True):
        touched = ceil_div(cut.stop, chunk_length) - cut.start // chunk_length
        share *= touched / ceil_div(length, chunk_length)
    return share
