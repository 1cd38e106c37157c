"""Telling the user: progress bars, warnings and the log."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import logging
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger("keras_h5seq")

QUIET_SECONDS = 0.3
_REDRAW_SECONDS = 0.1
_on_screen: list[Progress] = []


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in this package or in Keras we are."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("keras", "keras_h5seq"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


@dataclasses.dataclass
class WarnOnce:
    """Calling it warns, but only the first time."""

    is_spent: bool = False

    def __call__(self, message: str) -> None:
        if not self.is_spent:
            self.is_spent = True
            warn(message)


@contextlib.contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield `advance(n)`, which draws a bar once the work proves long and someone is watching."""
    bar: Progress | None = None
    done = 0
    due = time.monotonic() + QUIET_SECONDS

    def advance(steps: int) -> None:
        nonlocal bar, done, due
        done += steps
        if time.monotonic() < due:
            return
        bar = bar or _start_bar(title, total)
        if bar:
            bar.update(bar.task_ids[0], completed=done, refresh=True)
        due = time.monotonic() + _REDRAW_SECONDS

    try:
        yield advance
    finally:
        if bar:
            bar.update(bar.task_ids[0], completed=done)
            bar.stop()
            _on_screen.remove(bar)


def _start_bar(title: str, total: int | None) -> Progress | None:
    in_notebook = "ipykernel" in sys.modules
    stream = sys.stdout if in_notebook else sys.stderr
    watched = in_notebook or (stream is not None and stream.isatty())
    if _on_screen or not watched or multiprocessing.current_process().daemon:
        return None

    from rich import progress as widgets
    from rich.console import Console

    bar = widgets.Progress(
        widgets.TextColumn("{task.description}", markup=False),
        widgets.BarColumn(),
        widgets.TaskProgressColumn() if total else widgets.MofNCompleteColumn(),
        widgets.TimeRemainingColumn(elapsed_when_finished=True),
        # Notebooks are drawn to as terminals: rich's own notebook mode needs ipywidgets.
        console=Console(file=stream, force_terminal=True, force_jupyter=False),
        auto_refresh=False,  # no thread, since workers may be forked at any time
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(title, total=total)
    bar.start()
    _on_screen.append(bar)
    return bar
