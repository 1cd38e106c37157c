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
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger("keras_h5seq")

# Work that ends sooner than this shows no progress bar.
QUIET_SECONDS = 0.3
_REDRAW_SECONDS = 0.1
_on_screen: list[Progress] = []


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in this package or in Keras we are."""
    frame = inspect.currentframe()
    level = 1
    while frame and package_of(frame) in ("keras", "keras_h5seq"):
        frame = frame.f_back
        level += 1
    warnings.warn(message, UserWarning, stacklevel=level)


def package_of(frame: FrameType) -> str:
    """The top-level package whose code runs in `frame`."""
    module: str = frame.f_globals.get("__name__", "")
    return module.partition(".")[0]


@dataclasses.dataclass
class WarnOnce:
    """A function that warns the first time that it is called, and then stays silent."""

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
    """A new bar on the screen. None if another is showing, or if no one would see it."""
    in_notebook = "ipykernel" in sys.modules
    stream = sys.stdout if in_notebook else sys.stderr
    is_watched = in_notebook or (stream is not None and stream.isatty())
    if _on_screen or not is_watched or multiprocessing.current_process().daemon:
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
