"""Knowing when a model on TensorFlow is waiting for a batch.

TensorFlow fetches batches on a thread of its own, ahead of the model. So a request that takes long
holds nothing up, unless the model has already begun the step that needs its answer.
"""

from __future__ import annotations

import math
import time


class Demand:
    """What the model has asked for in the present epoch."""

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
