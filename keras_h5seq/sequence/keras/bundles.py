"""Feeding TensorFlow: small batches go several at a time, and a thread of its own fetches them.

TensorFlow calls into Python for each element of a dataset. That costs about 0.3 ms, which is a
quarter of a small model's step. A bundle is several batches of one shape, stacked along a new first
axis. TensorFlow takes it in one call, and splits it into the same batches without Python.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_h5seq.rows import Array, aligned_empty
from keras_h5seq.sequence.batches import Batch

# In bundles, `fit` was a sixth quicker on batches of 128 KiB, and no quicker on 625 KiB.
_LARGEST_BATCH_BYTES = 2**18
# On batches of 64 KiB, `fit` was 5% quicker with 128 in a bundle than with 32.
_MOST_BATCHES = 128
_MOST_BYTES = 2**23
# The model waits for the first bundle of each epoch, so batches that are slow to read go singly.
_MOST_SECONDS = 0.01
_AUTOTUNE = -1  # the value of `tf.data.AUTOTUNE`


def bundle_size(batch_bytes: int) -> int:
    """The most batches of this size in a bundle. 1 means that bundles would gain nothing."""
    if batch_bytes > _LARGEST_BATCH_BYTES:
        return 1
    return min(_MOST_BATCHES, _MOST_BYTES // max(1, batch_bytes))


def fed_in_bundles(
    dataset: Any, batches: Callable[[], Iterator[Batch]], size: Callable[[], int]
) -> Any:
    """A `tf.data.Dataset` with the same elements as `dataset`, which crosses into Python less.

    Args:
        dataset: The dataset that Keras has made from `batches`.
        batches: Returns the batches of one epoch.
        size: Returns the most batches that the next bundle may hold.
    """
    bundles = dataset.from_generator(
        lambda: bundled(batches(), size),
        output_signature=dataset.batch(1).element_spec,
    )
    return bundles.prefetch(1).unbatch().prefetch(_AUTOTUNE)


def bundled(batches: Iterator[Batch], size: Callable[[], int]) -> Iterator[Batch]:
    """All of `batches`, in their order, in bundles of up to `size()`."""
    for _, batches_of_one_shape in itertools.groupby(batches, key=_shapes):
        while bundle := _take(batches_of_one_shape, size()):
            yield keras.tree.map_structure(_stacked, *bundle)


def _stacked(*arrays: Array) -> Array:
    """The arrays along a new first axis, in memory that TensorFlow need not copy."""
    first = arrays[0]
    return np.stack(arrays, out=aligned_empty((len(arrays), *first.shape), first.dtype))


def _take(batches: Iterator[Batch], count: int) -> list[Batch]:
    """The next `count` batches, or fewer if time runs out."""
    deadline = time.monotonic() + _MOST_SECONDS
    taken = []
    for batch in itertools.islice(batches, count):
        taken.append(batch)
        if time.monotonic() > deadline:
            break
    return taken


def _shapes(batch: Batch) -> list[tuple[int, ...]]:
    return [array.shape for array in keras.tree.flatten(batch)]


class Demand:
    """What the model has asked for in the present epoch.

    TensorFlow fetches batches ahead of the model. So a request that takes long holds nothing up,
    unless the model has already begun the step that needs its answer.
    """

    def __init__(self) -> None:
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._steps_begun = 0
        self._latest_step_time = math.inf
        self._is_bundled = False
        self._first_of_bundle: int | None = None

    def begin_steps(self, steps_begun: int) -> None:
        """Note that the model begins a step, or several under `steps_per_execution`."""
        self._latest_step_time = time.perf_counter()
        self._steps_begun = steps_begun

    def begin_bundle(self) -> None:
        """Note that the next batches will reach TensorFlow together."""
        self._is_bundled = True
        self._first_of_bundle = None

    def waits_since(self, step: int) -> float:
        """The time since which the model has waited for this batch; infinity if it has not."""
        if self._is_bundled:
            if self._first_of_bundle is None:
                self._first_of_bundle = step
            step = self._first_of_bundle
        if step < self._steps_begun:
            return self._latest_step_time
        return math.inf
