"""One pass's shuffle: stored while that is cheap, computed beyond."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_h5seq.order.streams import Stream, generator
from keras_h5seq.rows import Rows

Permutation = Callable[[Rows], Rows]

MOST_STORED = 2**22
_ROUNDS = 8


class Cipher:
    """A keyed permutation of `range(size)` that takes no memory.

    It is a Feistel network on the two digits of a number in base `ceil(sqrt(size))`. Results of
    `size` or more are encrypted again until they fall in range, which keeps it one to one.
    """

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self._size = np.uint64(size)
        self._base = np.uint64(math.isqrt(size - 1) + 1)
        self._keys = rng.integers(2**64, size=_ROUNDS, dtype=np.uint64)

    def __call__(self, positions: Rows) -> Rows:
        values = self._encrypt(positions.astype(np.uint64))
        while (outside := values >= self._size).any():
            values[outside] = self._encrypt(values[outside])
        return values.astype(np.int64)

    def _encrypt(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        half = np.uint64(32)
        high, low = np.divmod(values, self._base)
        for key in self._keys:
            mixed = (low + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> half
            mixed *= np.uint64(0xD6E8FEB86659FD93)
            high += (mixed >> half) * self._base >> half
            # Unsigned subtraction wraps, so the smaller of the two is the sum modulo the base.
            high, low = low, np.minimum(high, high - self._base)
        encrypted: NDArray[np.uint64] = high * self._base + low
        return encrypted


@dataclasses.dataclass(frozen=True)
class Runs:
    """Shuffles runs of neighbours on a ring that is turned by `turn`; the short run comes last."""

    size: int
    length: int
    turn: int
    shuffle: Permutation

    def __call__(self, positions: Rows) -> Rows:
        runs, inside = np.divmod(positions, self.length)
        whole = runs < self.size // self.length
        runs[whole] = self.shuffle(runs[whole])
        rows: Rows = (runs * self.length + inside + self.turn) % self.size
        return rows


def permutation(size: int, block_size: int, seed: int, number: int) -> Permutation:
    """The order of `size` rows in pass `number`."""
    rng = generator(seed, Stream.SHUFFLE, number)
    count = size // block_size
    shuffle: Permutation = (
        rng.permutation(count).take if count <= MOST_STORED else Cipher(count, rng)
    )
    return shuffle if block_size == 1 else Runs(size, block_size, int(rng.integers(size)), shuffle)


class Recent:
    """`permutation`, remembering the passes in flight. It pickles empty."""

    def __init__(self) -> None:
        self.permutation = functools.lru_cache(maxsize=2)(permutation)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, ()
