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

    A position is a batch's number, with a fraction if the loop takes the batch in parts.

    Args:
        first: The batch at which the loop starts.
        is_abandoned: Whether the loop has ended without closing its window.
    """

    def __init__(self, first: int, stop: threading.Event, is_abandoned: Callable[[], bool]) -> None:
        self.loop_at = first
        self._allowed_before: float = first
        self._awaited_by_filler: int | None = None
        self._stop = stop
        self._is_abandoned = is_abandoned
        self._condition = threading.Condition()

    def arrive(self, position: float) -> None:
        """Note that the loop has had everything before `position`, and wait until it may go on."""
        with self._condition:
            self.loop_at = max(self.loop_at, int(position))
            if self._awaited_by_filler is not None and position >= self._awaited_by_filler:
                self._condition.notify_all()
            while position >= self._allowed_before and not self._stop.is_set():
                self._condition.wait()

    def allow_before(self, position: float) -> None:
        """Let the loop take everything before `position`."""
        with self._condition:
            if position > self._allowed_before:
                self._allowed_before = position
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
