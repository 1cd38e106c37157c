"""One pass's shuffle: stored while that is cheap, computed beyond."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_h5seq.order.recent import Recent
from keras_h5seq.order.streams import Stream, generator
from keras_h5seq.rows import Rows

# From positions in a pass, as an array or a slice, to the rows there. A result must not be changed.
Permutation = Callable[[Any], Rows]

# Up to this size a permutation is stored, in 32 MB. A longer one is computed by a `Cipher`.
MOST_STORED = 2**22
ROUNDS = 8
# Encrypting takes about 70 NumPy calls, so a run of positions is cut from a block of this many.
_BLOCK = 2**14


class Cipher:
    """A keyed permutation of `range(size)` that takes no memory.

    It is a Feistel network on the two digits of a number in base `ceil(sqrt(size))`. Results of
    `size` or more are encrypted again until they fall in range, which keeps it one to one.
    """

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self._size = np.uint64(size)
        self._base = np.uint64(math.isqrt(size - 1) + 1)
        self._keys = rng.integers(2**64, size=ROUNDS, dtype=np.uint64)
        # A loop, its workers and its prefetch are each at a place of their own.
        self._blocks = Recent[Rows](4)

    def __call__(self, positions: Rows | slice) -> Rows:
        if not isinstance(positions, slice):
            return encrypted(positions, self._size, self._base, self._keys)
        number, start = divmod(positions.start, _BLOCK)
        stop = start + positions.stop - positions.start
        if stop > _BLOCK:
            return self(np.arange(positions.start, positions.stop))
        block = self._blocks.get(number)
        if block is None:
            first = number * _BLOCK
            block = self(np.arange(first, min(first + _BLOCK, int(self._size))))
            self._blocks.add(number, block)
        return block[start:stop]


def encrypted(positions: Rows, size: Any, base: Any, keys: NDArray[np.uint64]) -> Rows:
    """The rounds of a `Cipher`. `size`, `base` and each key is one for all, or one a position."""
    half = np.uint64(32)
    high, low = np.divmod(positions.astype(np.uint64), base)
    for key in keys:
        mixed = (low + key) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> half
        mixed *= np.uint64(0xD6E8FEB86659FD93)
        high += (mixed >> half) * base >> half
        # Unsigned subtraction wraps, so the smaller of the two is the sum modulo the base.
        wrapped = np.minimum(high, high - base)
        high = low
        low = wrapped
    values = high * base + low
    outside = values >= size
    if outside.any():
        if np.ndim(size):
            size = size[outside]
            base = base[outside]
            keys = keys[:, outside]
        values[outside] = encrypted(values[outside], size, base, keys)
    rows: Rows = values.astype(np.int64)
    return rows


@dataclasses.dataclass(frozen=True)
class Runs:
    """A shuffle of runs of `length` neighbours, in which the short run comes last.

    The rows lie on a ring that is turned by `turn`, so that runs begin elsewhere in each pass.
    """

    size: int
    length: int
    turn: int
    shuffle: Permutation

    def __call__(self, positions: Rows | slice) -> Rows:
        if isinstance(positions, slice):
            positions = np.arange(positions.start, positions.stop)
        runs, inside = np.divmod(positions, self.length)
        is_whole = runs < self.size // self.length
        runs[is_whole] = self.shuffle(runs[is_whole])
        rows: Rows = (runs * self.length + inside + self.turn) % self.size
        return rows


def permutation(size: int, block_size: int, seed: int, number: int) -> Permutation:
    """The order of `size` rows in pass `number`."""
    rng = generator(seed, Stream.SHUFFLE, number)
    count = size // block_size
    shuffle: Permutation
    if count <= MOST_STORED:
        shuffle = rng.permutation(count).__getitem__
    else:
        shuffle = Cipher(count, rng)
    if block_size == 1:
        return shuffle
    return Runs(size, block_size, int(rng.integers(size)), shuffle)


class PermutationCache:
    """The permutations of the passes in flight. All views share one, which pickles empty."""

    def __init__(self) -> None:
        self.permutation = functools.lru_cache(maxsize=3)(permutation)

    def __reduce__(self) -> tuple[Any, ...]:
        return PermutationCache, ()
