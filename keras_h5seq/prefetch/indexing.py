"""Reading ahead for plain `loader[i]`, where no loop says what will be asked for next."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
import time
import weakref
from collections.abc import Hashable
from typing import Any

from keras_h5seq.prefetch.arrays import LoaderArrays
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.prefetch.order import ReadOrder
from keras_h5seq.prefetch.prefetch import Prefetch
from keras_h5seq.prefetch.survey import prefetch_for
from keras_h5seq.prefetch.window import Schedule

# Indexing counts as a loop once this many batches have each followed the one before.
_LEAST_STREAK = 3
# Threads that share a loop's indices among them ask a little out of turn.
_LONGEST_JUMP = 16
# Such a loop ends with its epoch's last batch, or when it has asked for nothing for this long.
IDLE_SECONDS = 30
# Training, validation and a callback's views may be indexed in turns.
_MOST_VIEWS_INDEXED = 4


class IndexedViews(dict[Hashable, "IndexingLoop"]):
    """The loops of the views that were indexed last. A copy in another process starts empty."""

    def __init__(self) -> None:
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedViews, ()

    def loop_of(self, view: Hashable) -> IndexingLoop | None:
        if self._process != os.getpid():  # a thread of the parent may have held a loop's lock
            self._process = os.getpid()
            self.clear()
        return self.get(view)

    def begin_loop(self, view: Hashable, arrays: LoaderArrays, order: ReadOrder) -> IndexingLoop:
        loop = self.setdefault(view, IndexingLoop(arrays, order))
        for oldest in list(self)[:-_MOST_VIEWS_INDEXED]:
            if dropped := self.pop(oldest, None):
                dropped.close()
        return loop


class IndexingLoop:
    """Treats the indexing of one view as a loop. Any thread may call it.

    Batches in any order get their arrays preloaded. Batches in turn get all that a loop gets,
    except groups: a caller may change a file between two indices, and expects to be told at once.
    """

    def __init__(self, arrays: LoaderArrays, order: ReadOrder) -> None:
        self._arrays = arrays
        self._order = order
        self._lock = threading.Lock()
        self._glance_length = arrays.batches_in_a_glance(order)
        self._glanced_at: set[int] = set()
        self._prefetch: Prefetch | None = None
        self._latest = -2
        self._streak = 0
        # The furthest batch of the loop that is under way; None if batches do not come in turn.
        self._loop_at: int | None = None
        self._finished_epoch: int | None = None
        self._asked_at = time.monotonic()

    def __del__(self) -> None:
        self.close()

    def context_for(self, epoch: int, index: int) -> BatchContext:
        number = epoch * self._order.per_epoch + index
        with self._lock:
            self._note_request(number, index)
            if self._should_begin_loop(epoch):
                self._begin(self._order, number)
                self._loop_at = number - 1
            elif self._prefetch is None and self._is_more_than_a_glance():
                self._begin(dataclasses.replace(self._order, is_predictable=False), number)
            prefetch = self._prefetch
            if prefetch is None:
                return BatchContext()
            if self._loop_at is not None and 0 < number - self._loop_at <= _LONGEST_JUMP:
                self._loop_at = number
                prefetch.advance(number, 0)
            context = BatchContext(prefetch.context_for(number).prefetched)
            if self._loop_at == number and index == self._order.per_epoch - 1:
                self._finished_epoch = epoch
                self.close()
            return context

    def close(self) -> None:
        self._loop_at = None
        if self._prefetch:
            self._prefetch.close()

    def is_idle(self) -> bool:
        return time.monotonic() - self._asked_at > IDLE_SECONDS

    def _note_request(self, number: int, index: int) -> None:
        if number == self._latest + 1:
            self._streak += 1
        elif number != self._latest:
            self._streak = 0
        self._latest = number
        self._asked_at = time.monotonic()
        if index == 0:
            self._finished_epoch = None
        if self._prefetch is None:
            self._glanced_at.add(number)

    def _is_more_than_a_glance(self) -> bool:
        return len(self._glanced_at) > self._glance_length

    def _should_begin_loop(self, epoch: int) -> bool:
        # After the last batch, threads that are late may still ask for a few in turn.
        if self._streak < _LEAST_STREAK or epoch == self._finished_epoch:
            return False
        if self._prefetch is None or self._loop_at is None:
            return self._is_more_than_a_glance()
        has_jumped = abs(self._latest - self._loop_at) > _LONGEST_JUMP
        has_new_epoch = epoch != self._loop_at // self._order.per_epoch
        return has_jumped or has_new_epoch or self._prefetch.is_outdated

    def _begin(self, order: ReadOrder, number: int) -> None:
        self.close()
        if order.is_random:
            self._arrays.prepare_copies(order)
        is_abandoned = functools.partial(_is_gone_or_idle, weakref.ref(self))
        schedule = Schedule(order, range(number, order.end_of_epoch(number)), 0, is_abandoned)
        self._prefetch = prefetch_for(self._arrays, schedule, None, may_group=False)
        self._prefetch.start()


def _is_gone_or_idle(reference: weakref.ref[IndexingLoop]) -> bool:
    loop = reference()
    return loop is None or loop.is_idle()
