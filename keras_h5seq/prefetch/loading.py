"""Loading many byte ranges in file order: into the page cache, or from a server into the mirror.

A disk or a server streams many times faster than it serves scattered rows.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from keras_h5seq import machine, notify, system
from keras_h5seq.io import page_cache
from keras_h5seq.io.file import ByteSource
from keras_h5seq.io.ranges import merged
from keras_h5seq.io.remote.file import background
from keras_h5seq.rows import Rows, grouped, spanned

FileRanges = tuple[ByteSource, Rows, Rows]

_PROBES = 16
_REMOTE_THREADS = 8
_SMALLEST_STEP, _LARGEST_STEP = 2**18, 2**22


def load_ranges(ranges: Iterable[FileRanges]) -> None:
    """Load them all and wait. Remote files are asked together."""
    futures = []
    for file, offsets, sizes in ranges:
        if file.is_remote:
            futures.append(background().submit(file.load, offsets, sizes))
        elif len(offsets):
            file.load(offsets, sizes)
    for future in futures:
        future.result()


def start_loading(ranges: Sequence[FileRanges], stop: threading.Event) -> threading.Thread:
    """Load them in the background while training goes on, until `stop` is set."""
    total, lock = sum(int(sizes.sum()) for _, _, sizes in ranges), threading.Lock()
    count = _REMOTE_THREADS if any(file.is_remote for file, _, _ in ranges) else 1
    # A batch may have to wait for what is in flight, which must be a small part of the whole.
    work = _in_steps(ranges, min(max(total // (32 * count), _SMALLEST_STEP), _LARGEST_STEP))

    def run() -> None:
        title = f"Fetching {machine.format_size(total)}"
        with notify.progress(title, total) as advance:

            def load() -> None:
                with contextlib.suppress(OSError, RuntimeError):  # the next read reports it
                    while not stop.is_set():
                        with lock:
                            if (step := next(work, None)) is None:
                                return
                            if step[0].is_remote:
                                advance(int(step[2].sum()))
                        step[0].load(*step[1:])

            threads = [threading.Thread(target=load, daemon=True) for _ in range(count)]
            for each in threads:
                each.start()
            for each in threads:
                each.join()

    thread = threading.Thread(target=run, name="keras_h5seq preload", daemon=True)
    thread.start()
    return thread


def is_in_page_cache(ranges: Sequence[FileRanges]) -> bool:
    """Whether a few ranges, evenly spread, can all be read without a disk or a server."""
    if any(file.is_remote for file, _, _ in ranges):
        return False
    for fraction in ((np.arange(_PROBES) + 0.5) / _PROBES).tolist() if ranges else ():
        number, fraction = divmod(fraction * len(ranges), 1)
        file, offsets, sizes = ranges[int(number)]
        place, fraction = divmod(fraction * len(offsets), 1)
        offset = offsets[int(place)] + fraction * sizes[int(place)]
        with page_cache.opened(file) as descriptor:
            if not system.is_in_page_cache(descriptor, int(offset)):
                return False
    return True


def _in_steps(ranges: Sequence[FileRanges], step: int) -> Iterator[FileRanges]:
    """The same bytes, merged and then cut into about `step` at a time."""
    for file, offsets, sizes in ranges:
        starts, stops = merged(offsets, offsets + sizes, page_cache.REQUEST_BYTES)
        counts = -(-(stops - starts) // step)
        starts = starts.repeat(counts) + spanned(0 * counts, counts) * step
        lengths = np.minimum(step, stops.repeat(counts) - starts)
        for _, where in grouped((lengths.cumsum() - lengths) // step):
            yield file, starts[where], lengths[where]
