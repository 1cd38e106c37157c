"""The memory that all the shuffle windows of one process share."""

from __future__ import annotations

import weakref
from typing import Protocol

from keras_h5seq import machine, system

# Windows over rows in stored order have a small part of the budget to themselves, so that
# validation takes nothing away from the window of the training that it interrupts.
_ORDERED_PART = 1 / 8
_MOST_ORDERED_BYTES = 2**28


class BudgetedWindow(Protocol):
    nbytes: int
    is_in_order: bool

    def close(self) -> None: ...


_open_windows: weakref.WeakSet[BudgetedWindow] = weakref.WeakSet()
system.after_fork(_open_windows.clear)


def total_bytes(processes: int, free_memory: float) -> int:
    """The budget of this process, which is one of so many that divide each epoch among them."""
    given = machine.given_budget()
    if given is not None:
        return given
    quarter = machine.memory_limit() / 4
    free = free_memory + sum(window.nbytes for window in list(_open_windows))
    # The other half of what is free is left to the program and the page cache.
    return int(min(quarter, free / 2) / processes)


def bytes_for_new_window(total: int, *, is_in_order: bool) -> int:
    """What the open windows leave, or an equal share if that is more."""
    allowed = _part_of(total, is_in_order)
    others = _windows_like(is_in_order)
    unused = allowed - sum(window.nbytes for window in others)
    return max(unused, allowed // (1 + len(others)))


def admit(window: BudgetedWindow, total: int) -> None:
    """Count a new window, and close the largest others until it fits. Their loops open new ones."""
    allowed = _part_of(total, window.is_in_order)
    others = sorted(_windows_like(window.is_in_order), key=lambda other: other.nbytes)
    while others and window.nbytes + sum(other.nbytes for other in others) > allowed:
        others.pop().close()
    _open_windows.add(window)


def release(window: BudgetedWindow) -> None:
    _open_windows.discard(window)


def _windows_like(is_in_order: bool) -> list[BudgetedWindow]:
    return [window for window in list(_open_windows) if window.is_in_order == is_in_order]


def _part_of(total: int, is_in_order: bool) -> int:
    ordered_bytes = min(int(total * _ORDERED_PART), _MOST_ORDERED_BYTES)
    return ordered_bytes if is_in_order else total - ordered_bytes
