"""Plans: which bytes a selection needs, and where they go. Making one reads nothing."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from keras_h5seq.index.dataset import Dataset
from keras_h5seq.io.range_reader import Owners
from keras_h5seq.rows import Rows

# For each range: the number of its file (None if there is one file), its offset and its size.
ByteRanges = tuple[Owners, Rows, Any]

# The starts of the runs in a box are remembered, if there are no more than this.
_MOST_REMEMBERED_RUNS = 2**14


class ChunkPart(NamedTuple):
    """An index for the part of a chunk that is wanted, and one for its place in the result."""

    in_chunk: tuple[Any, ...]
    in_result: tuple[Any, ...]


@dataclasses.dataclass(slots=True)
class CopyPlan:
    """Items of one shape and strides, each at an offset in a file. They are copied end to end.

    Attributes:
        offsets: One for each of `owners`, or a line for each.
        is_sequential: Whether the system's own read-ahead suits these offsets.
    """

    owners: Owners
    offsets: Rows
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    is_sequential: bool = False

    def ranges(self) -> ByteRanges:
        """A range for each unbroken run of bytes, in C order."""
        runs, size = runs_of(self.shape, self.strides, self.dtype.itemsize)
        if len(runs) == 1:
            return self.owners, self.offsets, size
        return self.owners, self.offsets[:, None] + runs, size


@dataclasses.dataclass(slots=True)
class SpanPlan:
    """Unbroken ranges of bytes that differ in size."""

    owners: Owners
    offsets: Rows
    sizes: Rows

    def ranges(self) -> ByteRanges:
        return self.owners, self.offsets, self.sizes


@dataclasses.dataclass(slots=True)
class ChunkPlan:
    """Chunks to decode, each once, and the parts of each that make the result.

    Attributes:
        shape: The shape of the result.
        chunk_shape: The shape of a decoded chunk, with the sample axis first.
        chunk_strides: The strides of a decoded chunk, in the same order.
        places: The position of each chunk in the dataset's chunk index.
        parts: The parts of each chunk; None if each chunk is one whole row of the result.
        unwritten: The parts of chunks that were never written, which hold the fill value.
    """

    dataset: Dataset
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    chunk_strides: tuple[int, ...]
    places: Rows
    parts: list[list[ChunkPart]] | None = None
    unwritten: list[ChunkPart] = dataclasses.field(default_factory=list)

    def ranges(self) -> ByteRanges:
        index = self.dataset.index
        assert index is not None
        return None, index.offsets[self.places], index.sizes[self.places]


ReadPlan = CopyPlan | SpanPlan | ChunkPlan


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def footprint(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """A strided box's first byte, counted from its first value, and the bytes that it spans."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    first_byte = sum(reach for reach in reaches if reach < 0)
    return first_byte, sum(map(abs, reaches)) + itemsize


def runs_of(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[Rows, int]:
    """Where each unbroken run of a strided box starts, in C order, and the bytes in a run."""
    outer_axes, run_bytes = run_length(shape, strides, itemsize)
    shape = shape[:outer_axes]
    strides = strides[:outer_axes]
    if math.prod(shape) <= _MOST_REMEMBERED_RUNS:
        return _remembered_starts(shape, strides), run_bytes
    return _starts(shape, strides), run_bytes


@functools.lru_cache(maxsize=256)
def run_length(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """How many leading axes of a strided box lie outside its runs, and the bytes in a run."""
    run_bytes = itemsize
    for axis in reversed(range(len(shape))):
        if strides[axis] != run_bytes and shape[axis] != 1:
            return axis + 1, run_bytes
        run_bytes *= shape[axis]
    return 0, run_bytes


def _starts(shape: tuple[int, ...], strides: tuple[int, ...]) -> Rows:
    starts = np.zeros(1, np.int64)
    for length, stride in zip(shape, strides, strict=True):
        starts = (starts[:, None] + np.arange(length) * stride).ravel()
    return starts


_remembered_starts = functools.lru_cache(maxsize=64)(_starts)
