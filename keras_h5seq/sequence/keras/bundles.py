"""Feeding TensorFlow: small batches go several at a time, and a thread of its own fetches them.

TensorFlow calls into Python for each element of a dataset. That costs about 0.3 ms, which is a
quarter of a small model's step. A bundle is several batches of one shape, stacked along a new first
axis. TensorFlow takes it in one call, and splits it into the same batches without Python.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_h5seq import buffers
from keras_h5seq.rows import Array
from keras_h5seq.sequence.batches import Batch

# In bundles, `fit` was a sixth quicker on batches of 128 KiB, and no quicker on 625 KiB.
_LARGEST_BATCH_BYTES = 2**18
# On batches of 64 KiB, `fit` was 5% quicker with 128 in a bundle than with 32.
_MOST_BATCHES = 128
# A user's code may follow what callbacks set, so it is not run far ahead of the model.
_MOST_BATCHES_OF_USER_CODE = 16
_MOST_BYTES = 2**23
# The model waits for the first bundle of each epoch, so batches that are slow to read go singly.
_MOST_SECONDS = 0.01
_AUTOTUNE = -1  # the value of `tf.data.AUTOTUNE`


def bundle_size(batch: Any, *, has_user_code: bool) -> int:
    """The most batches like this one in a bundle. 1 means that they are better left single."""
    leaves = keras.tree.flatten(batch)
    if not all(isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc" for leaf in leaves):
        return 1
    batch_bytes = sum(leaf.nbytes for leaf in leaves)
    if batch_bytes > _LARGEST_BATCH_BYTES:
        return 1
    most = _MOST_BATCHES_OF_USER_CODE if has_user_code else _MOST_BATCHES
    return int(min(most, _MOST_BYTES // max(1, batch_bytes)))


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
    bundle: _Bundle | None = None
    most_batches = size()
    try:
        for batch in batches:
            leaves = keras.tree.flatten(batch)
            if bundle and not bundle.suits(leaves):
                yield bundle.finished()
                bundle = None
            bundle = bundle or _Bundle(batch, leaves, most_batches)
            bundle.add(leaves)
            if bundle.is_due:
                yield bundle.finished()
                bundle = None
                most_batches = size()
    except Exception:
        if bundle:  # the model still gets the batches before the one at fault
            yield bundle.finished()
        raise
    if bundle:
        yield bundle.finished()


class _Bundle:
    """Batches of one form. Each is copied in as it comes, since its maker may reuse its arrays."""

    def __init__(self, batch: Batch, leaves: list[Array], most_batches: int) -> None:
        self._structure = batch
        self._forms = _forms(leaves)
        self._stacks = [buffers.empty((most_batches, *leaf.shape), leaf.dtype) for leaf in leaves]
        self._count = 0
        self._deadline = time.monotonic() + _MOST_SECONDS

    @property
    def is_due(self) -> bool:
        return self._count == len(self._stacks[0]) or time.monotonic() > self._deadline

    def suits(self, leaves: list[Array]) -> bool:
        return _forms(leaves) == self._forms

    def add(self, leaves: list[Array]) -> None:
        for stack, leaf in zip(self._stacks, leaves, strict=True):
            stack[self._count] = leaf
        self._count += 1

    def finished(self) -> Batch:
        stacks = [stack[: self._count] for stack in self._stacks]
        bundle: Batch = keras.tree.pack_sequence_as(self._structure, stacks)
        return bundle


def _forms(leaves: list[Array]) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    return [(leaf.shape, leaf.dtype) for leaf in leaves]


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
