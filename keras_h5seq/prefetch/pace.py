"""Keeping a loop and the thread that fills its shuffle window in step."""

from __future__ import annotations

import threading
from collections.abc import Callable

# How often a filling thread that waits for its loop asks whether that loop still exists.
_CHECK_SECONDS = 0.1


class Pace:
    """Each side waits for the other, and stopping wakes both.

    The filling thread waits for the loop to free slots. The loop waits for the pass to get on: one
    that raced through all that is held would then stand still for most of a pass.

    Args:
        first: The batch at which the loop starts.
        is_abandoned: Whether the loop has ended without closing its window.
    """

    def __init__(self, first: int, stop: threading.Event, is_abandoned: Callable[[], bool]) -> None:
        self.loop_at = first
        self._allowed_before = first
        self._awaited_by_filler: int | None = None
        self._stop = stop
        self._is_abandoned = is_abandoned
        self._condition = threading.Condition()

    def arrive(self, number: int) -> None:
        """Note that the loop has had all batches before `number`, and wait until it may go on."""
        with self._condition:
            self.loop_at = max(self.loop_at, number)
            if self._awaited_by_filler is not None and number >= self._awaited_by_filler:
                self._condition.notify_all()
            while number >= self._allowed_before and not self._stop.is_set():
                self._condition.wait()

    def allow_before(self, number: int) -> None:
        """Let the loop take the batches before `number`."""
        with self._condition:
            if number > self._allowed_before:
                self._allowed_before = number
                self._condition.notify_all()

    def wait_for_loop(self, number: int) -> bool:
        """Wait until the loop has had the batches before `number`. False if it never will."""
        with self._condition:
            self.allow_before(number)
            self._awaited_by_filler = number
            while self.loop_at < number and not self._stop.is_set():
                was_woken = self._condition.wait(_CHECK_SECONDS)
                if not was_woken and self._is_abandoned():
                    return False
            self._awaited_by_filler = None
        return not self._stop.is_set()

    def stop(self) -> None:
        with self._condition:
            self._stop.set()
            self._condition.notify_all()
