"""Serving one epoch: its batches, and the loop that hands them out and reads ahead."""

from __future__ import annotations

import math
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_h5seq import buffers
from keras_h5seq.order.span import Span
from keras_h5seq.prefetch.order import ReadOrder
from keras_h5seq.prefetch.prefetch import ENDLESS, Prefetch, RowPrefetch
from keras_h5seq.prefetch.survey import prefetch_for
from keras_h5seq.prefetch.window import Schedule
from keras_h5seq.sequence import batches, nests
from keras_h5seq.sequence.core import (
    Loader,
    core_of,
    floatx_on_reading,
    frozen_view,
    has_hooks,
    overrides,
    workers_of,
)
from keras_h5seq.sequence.sources import Sources, read_order_of
from keras_h5seq.sequence.timings import Stopwatch
from keras_h5seq.workers.ahead import ReadAhead
from keras_h5seq.workers.failures import add_note
from keras_h5seq.workers.job import Workers

_ROWS_NAMED = 256
_RNGS_AT_ONCE = 32


class Run:
    """The loops of one `fit`, one `epochs()` or one pass. They hand one `Prefetch` on.

    Args:
        loops: How many loops there will be, if that is known.
        is_abandoned: Whether the call has ended without closing its run, as an error can make it.
    """

    def __init__(
        self,
        sources: Sources,
        loops: float = math.inf,
        is_abandoned: Callable[[], bool] = lambda: False,
    ) -> None:
        self.is_closed = False
        self._arrays = sources.arrays
        self._loops_left = loops
        self._is_abandoned = is_abandoned
        self._prefetch: Prefetch | None = None
        self._settings: tuple[ReadOrder, Workers, str | None] | None = None
        self._pool: buffers.Pool | None = None
        self._lock = threading.RLock()

    def reuse_memory(self) -> None:
        """Until the run is closed, have batches take the memory of those that were dropped."""
        self._pool = buffers.shared_pool()

    def next_loop(
        self, order: ReadOrder, first: int, workers: Workers, floatx: str | None
    ) -> Prefetch | None:
        """Count one more loop. Returns the prefetch of the loop before, if that can go on."""
        self._loops_left -= 1
        prefetch = self._prefetch
        if prefetch is None or self._settings != (order, workers, floatx):
            return None
        return prefetch if prefetch.leads_to(first) else None

    def hold_off(self, order: ReadOrder) -> Prefetch:
        """A prefetch that does nothing, for a loop that may be a mere glance."""
        self._settings = None
        return self._replace_with(RowPrefetch(order))

    def new_prefetch(
        self,
        order: ReadOrder,
        batches: range,
        workers: Workers,
        floatx: str | None,
        *,
        is_bucketed: bool,
    ) -> Prefetch:
        """For a loop that has `batches` yet to take. The caller starts it."""
        self.hold_off(order)  # which frees the memory of the one before
        end = batches.stop
        if order.is_random:  # only a shuffled order is sure to be followed into the next epoch
            end = int(min(ENDLESS, end + max(0, self._loops_left) * order.per_epoch))
        depth = 0 if workers.is_alone else workers.depth
        schedule = Schedule(order, range(batches.start, end), depth, self._is_abandoned)
        # Each bucket's batches have a padding of their own.
        may_group = not is_bucketed and not workers.has_processes
        may_fork = workers.count == "auto"
        prefetch = prefetch_for(
            self._arrays, schedule, floatx, may_group=may_group, may_fork=may_fork
        )
        self._settings = (order, workers, floatx)
        return self._replace_with(prefetch)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._pool = None
            self._drop_prefetch()

    def _replace_with(self, prefetch: Prefetch) -> Prefetch:
        with self._lock:
            self._drop_prefetch()
            if self.is_closed:  # by another thread, while this one was choosing
                prefetch.close()
            else:
                self._prefetch = prefetch
        return prefetch

    def _drop_prefetch(self) -> None:
        prefetch = self._prefetch
        self._prefetch = None
        if prefetch:
            prefetch.close()


class EpochBatches:
    """The workers' job: the batch for each step of a span, from a frozen view of the loader.

    Nothing is read ahead until a loop gives it a prefetch.
    """

    def __init__(self, loader: Loader, span: Span, *, is_for_keras: bool = False) -> None:
        self.loader = loader
        self.span = span
        self.is_for_keras = is_for_keras
        core_of(loader).sources.join_arrays()
        self.read_through(RowPrefetch(read_order_of(span.row_order, span)))

    def read_through(self, prefetch: Prefetch) -> None:
        """Have the batches from now on use this prefetch."""
        span = self.span
        self._prefetch = prefetch
        # Under `fit(steps_per_epoch=)`, a span may run on into the loader's next epoch.
        last_epoch, _ = span.place(max(0, span.length - 1))
        self._views = {
            epoch: frozen_view(self.loader, epoch, span.row_order, prefetch)
            for epoch in range(span.start.epoch, last_epoch + 1)
        }

    def __len__(self) -> int:
        return self.span.length

    def __call__(self, step: int) -> tuple[Any, float, float]:
        """The batch for one step, the seconds of reading it, and the seconds of all the rest."""
        epoch, index = self.span.place(step)
        view = self._views[epoch]
        core = core_of(view)
        began = time.perf_counter()
        try:
            batch = view[index]
            if self.is_for_keras and overrides(view, "__getitem__"):
                batches.require_numbers(batch, core.sources.label)
        except Exception as error:
            add_note(error, f"Raised in making {self.describe(step)}.")
            raise
        seconds = time.perf_counter() - began
        reading = min(seconds, core.read_seconds.pop(index, 0))
        return batch, reading, seconds - reading

    def make_rngs(self, first_step: int) -> None:
        """Make the generators for the `preprocess` of the next batches.

        One takes 9 us right after another, and 37 us after a step of the model, by which time its
        code has left the processor's cache.
        """
        for view in self._views.values():
            core_of(view).rngs.clear()
        for step in range(first_step, min(first_step + _RNGS_AT_ONCE, len(self))):
            epoch, index = self.span.place(step)
            core = core_of(self._views[epoch])
            core.rngs[index] = core.row_order.preprocess_rng(epoch, index)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_views": None, "floatx": keras.config.floatx()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        keras.config.set_floatx(state.pop("floatx"))  # a new process starts with Keras's default
        vars(self).update(state)
        self.read_through(self._prefetch)

    def describe(self, step: int) -> str:
        """A step's batch and its rows, for a message."""
        epoch, index = self.span.place(step)
        text = f"batch {index} of epoch {epoch}"
        if index >= len(self.span.row_order):  # a subclass with a `__len__` of its own
            return text
        rows = self.span.row_order.rows(epoch, index).tolist()
        named = str(rows[:_ROWS_NAMED])
        if len(rows) > _ROWS_NAMED:
            named += f" and {len(rows) - _ROWS_NAMED:,} more"
        return f"{text}: rows {named} of {core_of(self.loader).sources.label('x')}"

    def bytes_in(self, batch: Any) -> int:
        leaves = nests.leaves(batch, "batch")
        return sum(leaf.nbytes for _, leaf in leaves if isinstance(leaf, np.ndarray))

    def runs_user_code(self) -> bool:
        return has_hooks(self.loader) or core_of(self.loader).sources.runs_user_code

    def start_method(self) -> str | None:
        """How worker processes must start; None for the default.

        As Keras does, it spawns them where torch has CUDA or a process group, since neither
        survives a fork.
        """
        torch = sys.modules.get("torch")
        if torch is None or keras.config.backend() != "torch":
            return None
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if torch.cuda.is_available() or is_distributed:
            return "spawn"
        return None


class Loop:
    """Hands out the batches of `job`. It starts its workers, then its prefetch, and closes both.

    Args:
        is_whole: Whether the loop is sure to go on for long, so that reading ahead starts at once.
        run: Keeps the prefetch for the next epoch's loop. Only training has one. By default the
            prefetch ends with this loop.
        waits_since: For a consumer that is fed from another thread. It gives the time since which
            the consumer has been waiting for a step, or infinity if it has not yet asked for it.
    """

    def __init__(
        self,
        job: EpochBatches,
        is_whole: bool,
        run: Run | None = None,
        waits_since: Callable[[int], float] | None = None,
    ) -> None:
        core = core_of(job.loader)
        span = job.span
        self._job = job
        self._sources = core.sources
        self._workers = workers_of(job.loader)
        self.stopwatch = Stopwatch(self._workers, is_training=run is not None)
        self._waits_since = waits_since
        self._floatx = floatx_on_reading(job.loader)
        self._has_hooks = has_hooks(job.loader)
        self._order = read_order_of(span.row_order, span)
        steps_taken = span.start.batches // span.share.count
        self._first = span.start.epoch * self._order.per_epoch + steps_taken
        self._is_closed = False
        self._own_run = Run(core.sources, loops=0)
        self._finalizer = weakref.finalize(self, self._own_run.close)
        self._run = self._own_run if run is None or run.is_closed else run
        # The step at which a loop that might have been a glance starts to read ahead.
        self._first_step_ahead: int | None = None

        if job.is_for_keras:
            self._run.reuse_memory()
        prefetch = self._run.next_loop(self._order, self._first, self._workers, self._floatx)
        is_new = prefetch is None
        if prefetch is None and is_whole and span.length > 0:
            prefetch = self._new_prefetch(0)
        elif prefetch is None:
            prefetch = self._run.hold_off(self._order)
            self._first_step_ahead = core.sources.arrays.batches_in_a_glance(self._order)
        self._prefetch = prefetch
        job.read_through(prefetch)
        try:
            self._ahead = ReadAhead(core.manager, job, self._workers, core.is_training)
        except BaseException:
            self._run.close()
            raise
        self._depth = self._workers.depth if self._ahead.has_workers else 0
        self._has_processes = self._ahead.has_processes
        is_alone = not self._ahead.has_workers
        self._needs_no_loader = is_alone and core.sources.is_numeric and not job.runs_user_code()
        self._makes_rngs = is_alone and job.is_for_keras and overrides(job.loader, "preprocess")
        if is_new:
            prefetch.start()
        # The consumer has waited for the workers to start, and for `workers="auto"` to choose.
        self.stopwatch.latest = time.perf_counter()
        self.stopwatch.waiting = self.stopwatch.latest - self.stopwatch.began
        self.stopwatch.workers = self._ahead.workers

    def take(self, step: int) -> Any:
        """The batch for one step."""
        began = time.perf_counter()
        if step == self._first_step_ahead or self._prefetch.is_outdated:
            self._renew_prefetch(step)
        number = self._first + step
        end = self._prefetch.advance(number, self._depth, has_processes=self._has_processes)
        # All that `loader[index]` would do with such a batch is to cast it. Going round the loader
        # makes a loop over batches of 25 KB half as fast again.
        if self._needs_no_loader and (ready := self._prefetch.take_batch(number)):
            rows, lazy_values = ready
            batch = batches.cast(self._sources.as_parts(lazy_values, rows), keras.config.floatx())
            self._note_time(step, began, time.perf_counter() - began)
            return batch
        prefetching = time.perf_counter() - began
        if self._makes_rngs and step % _RNGS_AT_ONCE == 0:
            self._job.make_rngs(step)
        batch, reading, rest = self._ahead.take(step, end - self._first)
        if self._has_hooks:
            self.stopwatch.preprocessing += rest
        else:
            reading += rest
        self._note_time(step, began, prefetching + reading)
        return batch

    def close(self) -> None:
        # At exit, Python runs the finalizers first. It closes an unfinished loop much later, when
        # this module's names may be gone.
        if not self._finalizer.alive:
            return
        if not self._is_closed:
            self.stopwatch.latest = time.perf_counter()
            self.stopwatch.workers = self._ahead.workers
        self._is_closed = True
        self._ahead.close()
        self._finalizer()

    def _note_time(self, step: int, began: float, reading: float) -> None:
        """Count a request for a batch that came at the time `began`, and is answered now."""
        stopwatch = self.stopwatch
        now = stopwatch.latest = time.perf_counter()
        stopwatch.reading += reading
        if self._waits_since:
            began = max(began, self._waits_since(step))
        if began < now:
            stopwatch.waiting += now - began

    def _new_prefetch(self, step: int) -> Prefetch:
        span = self._job.span
        numbers = range(self._first + step, self._first + span.length)
        is_bucketed = span.row_order.bucketing is not None
        return self._run.new_prefetch(
            self._order, numbers, self._workers, self._floatx, is_bucketed=is_bucketed
        )

    def _renew_prefetch(self, step: int) -> None:
        if self._is_closed:
            return
        if step == self._first_step_ahead and self._order.is_random:
            self._sources.arrays.prepare_copies(self._order)
        self._first_step_ahead = None
        if self._run.is_closed:  # `epochs()` was dropped, but not the batches that it gave
            self._run = self._own_run
        self._prefetch = self._new_prefetch(step)
        self._job.read_through(self._prefetch)
        self._ahead.resend_job()
        self._prefetch.start()


def prepare(loader: Loader) -> None:
    """Before an epoch: notice changed files, and make the copies that it needs."""
    core = core_of(loader)
    core.sources.prepare(core.row_order)
