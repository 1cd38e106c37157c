"""Plans: which bytes a selection needs, and where they go. Making one reads nothing."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from keras_h5seq.index.dataset import Dataset
from keras_h5seq.rows import Rows

# For each range: the number of its file (None if there is one file), its offset and its size.
ByteRanges = tuple[Any, Rows, Any]
# The part of a chunk that is wanted, and its place in the result.
ChunkPart = tuple[tuple[Any, ...], tuple[Any, ...]]


@dataclasses.dataclass(slots=True)
class CopyPlan:
    """Items of one shape and strides, each at an offset in a file. They are copied end to end.

    Attributes:
        offsets: One for each of `owners`, or a line for each.
        is_sequential: Whether the system's own read-ahead suits these offsets.
    """

    owners: Any
    offsets: Rows
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    is_sequential: bool = False

    def ranges(self) -> ByteRanges:
        """A range for each unbroken run of bytes, in C order."""
        runs, size = runs_of(self.shape, self.strides, self.dtype.itemsize)
        return self.owners, self.offsets if len(runs) == 1 else self.offsets[:, None] + runs, size


@dataclasses.dataclass(slots=True)
class SpanPlan:
    """Unbroken ranges of bytes that differ in size."""

    owners: Any
    offsets: Rows
    sizes: Rows

    def ranges(self) -> ByteRanges:
        return self.owners, self.offsets, self.sizes


@dataclasses.dataclass(slots=True)
class ChunkPlan:
    """Chunks to decode, each once, and the parts of each that make the result.

    Attributes:
        places: The position of each chunk in the dataset's chunk index.
        parts: For each chunk; None if each is one whole row of the result.
        unwritten: The parts of chunks that were never written, which hold the fill value.
        chunk: The shape and the strides of a decoded chunk, with the sample axis first.
    """

    dataset: Dataset
    shape: tuple[int, ...]
    chunk: tuple[tuple[int, ...], tuple[int, ...]]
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


def runs_of(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[Rows, int]:
    """Where each unbroken run of a strided box starts, in C order, and the bytes in a run."""
    rank, size = run_length(shape, strides, itemsize)
    starts = _remembered_starts if math.prod(shape[:rank]) <= 2**14 else _starts
    return starts(shape[:rank], strides[:rank]), size


@functools.lru_cache(maxsize=256)
def run_length(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> tuple[int, int]:
    """How many leading axes of a strided box lie outside its runs, and the bytes in a run."""
    rank = len(shape)
    while rank and (strides[rank - 1] == size or shape[rank - 1] == 1):
        rank, size = rank - 1, size * shape[rank - 1]
    return rank, size


def _starts(shape: tuple[int, ...], strides: tuple[int, ...]) -> Rows:
    starts = np.zeros(1, np.int64)
    for length, stride in zip(shape, strides, strict=True):
        starts = (starts[:, None] + np.arange(length) * stride).ravel()
    return starts


_remembered_starts = functools.lru_cache(maxsize=64)(_starts)
