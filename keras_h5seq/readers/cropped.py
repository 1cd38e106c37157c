"""One box of every sample, and nothing outside it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.bands import cuts_of
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Box, Rows, size_of


class Cropped(Source):
    """`box` covers every axis of a sample."""

    def __init__(self, whole: Source, box: Box) -> None:
        self.inputs, self.files, self._box = (whole,), whole.files, box
        self.shape, self.dtype = (whole.shape[0], *size_of(box)), whole.dtype
        self.chunk, self.is_encoded = whole.chunk, whole.is_encoded
        steps = (whole.chunk or (1,) * len(whole.shape))[1:]
        self._share = math.prod(
            len(cuts_of(cut, step) if step > 1 else range(cut.start, cut.stop)) / -(-size // step)
            for cut, step, size in zip(box, steps, whole.shape[1:], strict=True)
        )
        self.cost = whole.cost * self._share

    def read(self, rows: Rows) -> Array:
        return self.inputs[0].read_box(rows, self._box)

    def read_box(self, rows: Rows, box: Box) -> Array:
        inner = [
            slice(o.start + c.start, o.start + c.stop) for o, c in zip(self._box, box, strict=False)
        ]
        return self.inputs[0].read_box(rows, (*inner, *self._box[len(box) :]))

    def read_boxes(self, corners: Rows, size: tuple[int, ...]) -> Array:
        if len(size) == 1 and self.chunk:  # neighbouring windows share their chunks
            return super().read_boxes(corners, size)
        shifted = np.tile([0, *(cut.start for cut in self._box)], (len(corners), 1))
        shifted[:, : len(size)] += corners
        return self.inputs[0].read_boxes(shifted, (*size, *self.shape[len(size) :]))

    def ranges(self, rows: Rows | None = None) -> Ranges:
        return super().ranges(rows) if self._share > 1 / 8 else iter(())

    def blocks(self) -> Iterator[range]:
        is_joined = len(self.inputs[0].inputs) > 1  # whose parts each start a band
        return self.inputs[0].blocks() if is_joined else super().blocks()
