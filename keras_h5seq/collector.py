"""Keeping Python's garbage collector out of the way."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Collect no garbage meanwhile.

    Opening makes several objects for each file, none of them garbage. Beside Keras, the collections
    that they set off took three quarters of a start-up on 10,000 files from a cache folder.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
