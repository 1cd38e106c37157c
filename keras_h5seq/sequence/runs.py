"""The owner of a loader's reading ahead, for as long as one call goes through its epochs."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

from keras_h5seq.prefetch.choose import prefetch_for
from keras_h5seq.prefetch.order import ReadOrder
from keras_h5seq.prefetch.prefetch import ENDLESS, Prefetch, RowPrefetch
from keras_h5seq.prefetch.window import Course
from keras_h5seq.sequence.sources import Sources
from keras_h5seq.workers.job import Setting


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
        sources.join_arrays()
        self.is_closed = False
        self._arrays = sources.arrays
        self._registry = sources.registry
        self._loops_left = loops
        self._is_abandoned = is_abandoned
        self._prefetch: Prefetch | None = None
        self._setting: Setting | None = None
        self._lock = threading.RLock()

    def next_loop(self, order: ReadOrder, first: int, setting: Setting) -> Prefetch | None:
        """Count one more loop. Returns the prefetch of the loop before, if that can go on."""
        self._loops_left -= 1
        prefetch = self._prefetch
        if prefetch is None or (prefetch.order, self._setting) != (order, setting):
            return None
        return prefetch if prefetch.leads_to(first) else None

    def hold_off(self, order: ReadOrder) -> Prefetch:
        """A prefetch that does nothing, for a loop that may be a mere glance."""
        return self._replace_with(RowPrefetch(order))

    def new_prefetch(
        self, order: ReadOrder, batches: range, setting: Setting, *, is_bucketed: bool
    ) -> Prefetch:
        """For a loop that has `batches` yet to take. The caller starts it."""
        self.hold_off(order)  # which frees the memory of the one before
        end = batches.stop
        if order.is_random:  # only a shuffled order is sure to be followed into the next epoch
            end = int(min(ENDLESS, end + max(0, self._loops_left) * order.per_epoch))
        depth = 0 if setting.is_alone else setting.depth
        course = Course(order, range(batches.start, end), depth, self._is_abandoned)
        # Each bucket's batches have a padding of their own.
        may_group = not is_bucketed and not setting.has_processes
        may_fork = setting.count == "auto"
        prefetch = prefetch_for(self._arrays, course, may_group=may_group, may_fork=may_fork)
        self._setting = setting
        return self._replace_with(prefetch)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._drop_prefetch()

    def _replace_with(self, prefetch: Prefetch) -> Prefetch:
        with self._lock:
            self._drop_prefetch()
            if self.is_closed:  # by another thread, while this one was choosing
                prefetch.close()
            else:
                self._prefetch = prefetch
                self._registry.add(prefetch)
        return prefetch

    def _drop_prefetch(self) -> None:
        prefetch = self._prefetch
        self._prefetch = None
        if prefetch:
            self._registry.remove(prefetch)
            prefetch.close()
