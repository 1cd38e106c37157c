"""Looking at the call stack of another thread."""

from __future__ import annotations

import gc
import operator
import sys
from types import FrameType


def innermost_frame(thread: int) -> FrameType | None:
    """The frame that the thread with this id is running; None if the thread has ended.

    On Python 3.11, garbage that is collected during `sys._current_frames` can freeze the whole
    process (CPython's gh-106883). So the collector is off for that call.
    """
    if not gc.isenabled():
        return sys._current_frames().get(thread)
    # `map` makes the three calls with no bytecode between them. So no other thread can run, or
    # fork, while the collector is off.
    steps = (gc.disable, sys._current_frames, gc.enable)
    _, frames, _ = map(operator.methodcaller("__call__"), steps)
    frame: FrameType | None = frames.get(thread)
    # `frames` includes this function's own frame. That cycle would keep every thread's call alive.
    frames.clear()
    return frame
