"""Looking at call stacks, for libraries that do not tell a dataset who is reading it."""

from __future__ import annotations

import gc
import inspect
import operator
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from keras_h5seq.workers import child


def stack() -> Iterator[FrameType]:
    """The frames that led to the caller, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        # A forked worker's stack goes on into the call that started it, which may be long over.
        if frame.f_globals is vars(child):
            return
        yield frame


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame, and those that led to it."""
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def owner_of(frame: FrameType) -> Any:
    """The object whose method runs in `frame`; None for a plain function."""
    if frame.f_code.co_varnames[:1] != ("self",):
        return None  # without a look at the locals, which would keep them alive for longer
    return frame.f_locals.get("self")


def other_threads() -> dict[int, FrameType]:
    """By the id of each other thread, the frame that it is running.

    On Python 3.11, garbage that is collected during `sys._current_frames` can freeze the whole
    process (CPython's gh-106883). So the collector is off for that call.
    """
    frames: dict[int, FrameType]
    if gc.isenabled():
        # `map` makes the three calls with no bytecode between them. So no other thread can run,
        # or fork, while the collector is off.
        steps = (gc.disable, sys._current_frames, gc.enable)
        _, frames, _ = map(operator.methodcaller("__call__"), steps)
    else:
        frames = sys._current_frames()
    del frames[threading.get_ident()]  # a frame that held itself would keep every call alive
    return frames
