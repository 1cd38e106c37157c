"""One box of every sample, and nothing outside it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.bands import cuts_of
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads, Wrapper
from keras_h5seq.rows import BLOCK_BYTES, Array, Box, size_of


class Cropped(Wrapper):
    """`box` covers every axis of a sample."""

    shapes = Source.shapes

    def __init__(self, whole: Source, box: Box) -> None:
        super().__init__(whole)
        self.shape, self._corner = (whole.shape[0], *size_of(box)), [cut.start for cut in box]
        steps = (whole.chunk or (1,) * len(whole.shape))[1:]
        self._share = math.prod(
            len(cuts_of(cut, step) if step > 1 else range(cut.start, cut.stop)) / -(-size // step)
            for cut, step, size in zip(box, steps, whole.shape[1:], strict=True)
        )
        self.cost = whole.cost * self._share

    def read(self, selection: Selection) -> Array:
        return self.source.read(self._in_whole(selection))

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.source, self._in_whole(selection))]

    def ranges(self, selection: Selection | None = None) -> Ranges:
        return super().ranges(selection) if selection or self._share > 1 / 8 else iter(())

    def blocks(self, nbytes: int = BLOCK_BYTES) -> Iterator[range]:
        is_joined = len(self.source.inputs) > 1  # whose parts each start a band
        return self.source.blocks(nbytes) if is_joined else Source.blocks(self, nbytes)

    def _in_whole(self, selection: Selection) -> Selection:
        corners = np.full((len(selection.starts), len(self._corner)), self._corner, np.int64)
        if selection.size:
            corners[:, : len(selection.size)] += selection.corners
        size = selection.shape_from(self.shape)[1:]
        return Selection(selection.starts, selection.lengths, corners, size)
