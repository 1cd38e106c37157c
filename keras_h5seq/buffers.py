"""Memory for batches: aligned for the backends, and used again once nothing points into it.

Once TensorFlow has been given a `PyDataset`, each new block of 128 KiB or more comes from the
system page by page. That took over half of an epoch of a small model on images.
"""

from __future__ import annotations

import collections
import contextlib
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from keras_h5seq.rows import Array, round_up

# TensorFlow and JAX copy any array whose address is not a multiple of this, and the model waits.
ALIGNMENT = 64
SMALLEST_REUSED = 2**17
_MOST_FREE_OF_A_SIZE = 16
# Blocks come in so many sizes for each doubling, so that batches of nearly one size share them.
_SIZES_IN_AN_OCTAVE = 4


class Pool:
    """Blocks that no array uses, by their size. They are freed along with the pool."""

    def __init__(self) -> None:
        # These are only appended to and popped, since finalizers run on any thread at any time.
        self.free: dict[int, collections.deque[memoryview]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_MOST_FREE_OF_A_SIZE)
        )

    def take(self, nbytes: int) -> memoryview:
        """A free block of up to twice this size, or else a new one."""
        for size in sorted(self.free.copy()):
            if nbytes <= size <= 2 * nbytes:
                with contextlib.suppress(IndexError):
                    return self.free[size].pop()
        octave = 2 ** (nbytes.bit_length() - 1)
        return _aligned_bytes(round_up(nbytes, octave // _SIZES_IN_AN_OCTAVE)).data


# The process's only pool, if any loop holds it.
_pools: weakref.WeakValueDictionary[None, Pool] = weakref.WeakValueDictionary()


def shared_pool() -> Pool:
    """Memory is reused for as long as anyone holds on to the result."""
    return _pools.setdefault(None, Pool())


def is_reused(nbytes: int) -> bool:
    """Whether `empty` would take an array of this size from the pool."""
    return nbytes >= SMALLEST_REUSED and None in _pools


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """As `np.empty`, for values that are no Python objects."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    pool = _pools.get(None)
    if pool is None or nbytes < SMALLEST_REUSED:
        return np.ndarray(shape, dtype, _aligned_bytes(nbytes))
    block = pool.take(nbytes)
    # Views keep only the root array alive, and so does JAX. Over a memoryview, this is that root.
    root = np.frombuffer(block, np.uint8)
    weakref.finalize(root, _give_back, block).atexit = False
    return np.ndarray(shape, dtype, root)


def converted(values: Array, dtype: np.dtype[Any]) -> Array:
    """`values.astype(dtype, order="C")`, in reused memory where there is some."""
    if dtype.kind not in "biufc" or not is_reused(values.size * dtype.itemsize):
        return values.astype(dtype, order="C")
    result = empty(values.shape, dtype)
    np.copyto(result, values, casting="unsafe")
    return result


def _aligned_bytes(nbytes: int) -> Array:
    padded = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % ALIGNMENT
    return padded[start : start + nbytes]


def _give_back(block: memoryview) -> None:
    if pool := _pools.get(None):
        pool.free[len(block)].append(block)
