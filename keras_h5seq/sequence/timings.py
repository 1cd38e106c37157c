"""Where the time of one loop went, and whether the data held its consumer up."""

from __future__ import annotations

import dataclasses
import time

from keras_h5seq.workers.job import Workers

# A consumer that waits for less than this share of a loop would gain too little to notice.
_SMALL_SHARE = 0.1
# Python code on another thread holds the GIL, so the consumer is slow to ask, and seems not to
# wait. In examples/slow_preprocess.py it waits for 5% of an epoch that processes nearly halve.
_SUSPECT_SHARE_ON_THREADS = 0.5


@dataclasses.dataclass(frozen=True)
class Timings:
    """The seconds that one loop took. Print it for a verdict, and for what to try.

    Attributes:
        total: From the start of the loop to its end, or to its latest batch while it runs.
        waiting: The time in which the consumer had asked for a batch and not got it.
        reading: The time to get rows from the arrays, summed over the workers.
        preprocessing: The time in `preprocess` and a subclass's `__getitem__`, summed likewise.
    """

    total: float
    waiting: float
    reading: float
    preprocessing: float
    _workers: Workers = dataclasses.field(repr=False)
    _is_training: bool = dataclasses.field(repr=False)

    def __str__(self) -> str:
        consumer = "training" if self._is_training else "the loop"
        share = self.waiting / self.total if self.total else 0
        wait = f"it waited for {self.waiting:.2f} s of {self.total:.2f} s ({share:.0%})"
        if share >= _SMALL_SHARE:
            return (
                f"Data held {consumer} up: {wait}. With {self._workers}, reading took "
                f"{self.reading:.2f} s and preprocessing {self.preprocessing:.2f} s. "
                f"{self._advice()}"
            )
        is_preprocessing_long = self.preprocessing >= _SUSPECT_SHARE_ON_THREADS * self.total > 0
        if is_preprocessing_long and not self._workers.has_processes:
            return (
                f"Data may have held {consumer} up, though {wait}. Preprocessing took "
                f"{self.preprocessing:.2f} s on other threads, and Python code there slows every "
                "thread down. Try workers=2 or more, with use_multiprocessing=True."
            )
        return f"Data did not hold {consumer} up: {wait}."

    def _advice(self) -> str:
        if self.reading >= self.preprocessing:
            workers = 'workers="auto"' if self._workers.is_alone else "more workers"
            return (
                f"Try {workers}, or cache=FOLDER to keep decoded and fetched data between runs. "
                "`keras-h5seq inspect FILE` says whether repacking would help."
            )
        if self._workers.is_alone:
            return 'Try workers="auto".'
        if self._workers.is_processes:
            return "Try more workers if cores are idle, or move work into layers of the model."
        return "Try use_multiprocessing=True, since threads take turns at running Python code."


class Stopwatch:
    """Adds up the times of a loop as it runs. The loop sets all of its attributes."""

    def __init__(self, workers: Workers, is_training: bool) -> None:
        self.workers = workers
        self.is_training = is_training
        self.began = time.perf_counter()
        self.latest = self.began
        self.waiting = 0.0
        self.reading = 0.0
        self.preprocessing = 0.0

    def timings(self) -> Timings:
        total = self.latest - self.began
        return Timings(
            total, self.waiting, self.reading, self.preprocessing, self.workers, self.is_training
        )
