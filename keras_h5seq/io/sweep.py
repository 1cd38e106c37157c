"""Reading cold files once in order, in the background, while the first batches go by row.

A disk streams many times faster than it serves scattered rows, and what was swept stays in the
system's cache.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.io.file import File
from keras_h5seq.io.ranges import merged
from keras_h5seq.rows import Rows

_STEP = 2**22
# Reading through a gap of this size is quicker than seeking over it.
_GAP = 2**16
_PROBES = 16


def start_sweep(ranges: Iterable[tuple[File, Rows, Rows]], stop: threading.Event) -> bool:
    """Sweep these ranges if they fit in memory and are not there yet. Says whether they fit."""
    spans = [
        (file, start, end)
        for file, offsets, sizes in ranges
        for start, end in np.transpose(merged(offsets, offsets + sizes, _GAP)).tolist()
    ]
    total = sum(end - start for _, start, end in spans)
    if total > machine.free_memory() / 2:
        return False
    if total > _STEP and _is_cold(spans, total):
        notify.log.info("Reading %s into the system's cache", machine.format_size(total))
        threading.Thread(
            target=_sweep, args=(spans, stop), name="keras_h5seq sweep", daemon=True
        ).start()
    return True


def _is_cold(spans: list[tuple[File, int, int]], total: int) -> bool:
    """Whether any of a few bytes, evenly spread, would have to come from the disk."""
    if not hasattr(os, "RWF_NOWAIT"):
        return False
    due, passed = total // (2 * _PROBES), 0
    for file, start, end in spans:
        while due < passed + end - start:
            descriptor = file.open()
            try:
                os.preadv(descriptor, [bytearray(1)], start + due - passed, os.RWF_NOWAIT)
            except OSError:  # or the file system cannot say
                return True
            finally:
                os.close(descriptor)
            due += total // _PROBES
        passed += end - start
    return False


def _sweep(spans: list[tuple[File, int, int]], stop: threading.Event) -> None:
    # Readers report whatever is wrong with a file. Sent to nowhere, the bytes are not even copied.
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        for file, start, end in spans:
            with open(file.open(), "rb", buffering=0) as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
                for offset in range(start, end, _STEP):
                    if stop.is_set():
                        return
                    os.sendfile(nowhere.fileno(), stream.fileno(), offset, min(_STEP, end - offset))
