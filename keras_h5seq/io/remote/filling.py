"""Fetching all that an array needs, in large requests, while training goes on."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.io.file import File
from keras_h5seq.io.ranges import merged
from keras_h5seq.io.remote.file import CLAIM_SECONDS, RemoteFile
from keras_h5seq.io.remote.pages import PAGE
from keras_h5seq.rows import Rows, spanned

_THREADS = 8
_LARGEST_REQUEST, _SMALLEST_REQUEST = 2**22, 2**18
# A request may fetch this fraction again, where that joins ranges that would each need their own.
_OVERLAP = 0.04


def start_filling(ranges: Iterable[tuple[File, Rows, Rows]], stop: threading.Event) -> None:
    wanted = [
        (file, file.pages_under(offsets, sizes))
        for file, offsets, sizes in ranges
        if isinstance(file, RemoteFile) and file.mirror()
    ]
    total = PAGE * sum(len(pages) for _, pages in wanted)
    for file, _ in wanted[:1]:
        mirror = file.mirror()
        lacking = total - PAGE * sum(
            mirror.ledger.count() for f, _ in wanted if (mirror := f.mirror())
        )
        if mirror and lacking <= machine.free_space(mirror.ledger.place.folder) / 2:
            threading.Thread(
                target=_fill, args=(wanted, total, stop), name="keras_h5seq fill", daemon=True
            ).start()


def _fill(wanted: list[tuple[RemoteFile, Rows]], total: int, stop: threading.Event) -> None:
    # A batch may have to wait for what is in flight, which must be a small part of the whole.
    step = min(max(total // (32 * _THREADS), _SMALLEST_REQUEST), _LARGEST_REQUEST) // PAGE
    work = (
        (file, pages[at : at + step]) for file, pages in wanted for at in range(0, len(pages), step)
    )
    lock = threading.Lock()

    def taken() -> Iterator[tuple[RemoteFile, Rows]]:
        while not stop.is_set():
            with lock:
                piece = next(work, None)
                advance(PAGE * len(piece[1]) if piece else 0)
            if piece is None:
                return
            yield piece

    def fill() -> None:
        # Whoever needs these pages will meet the same failure, and report it.
        with contextlib.suppress(OSError, RuntimeError):
            for file, pages in taken():
                _fetch_lacking(file, pages)

    with notify.progress(f"Fetching {machine.format_size(total)}", total) as advance:
        threads = [threading.Thread(target=fill, daemon=True) for _ in range(_THREADS)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def _fetch_lacking(file: RemoteFile, pages: Rows) -> None:
    mirror = file.mirror()
    if mirror is None:
        return
    lacking = mirror.missing(pages)
    lacking = lacking[~mirror.ledger.is_claimed(lacking)]
    if not len(lacking):
        return
    mirror.ledger.claim(lacking, CLAIM_SECONDS)
    firsts, stops = merged(lacking, lacking + 1, 0)
    gaps = firsts[1:] - stops[:-1]
    order = gaps.argsort(kind="stable")
    bridged = order[gaps[order].cumsum() <= _OVERLAP * len(pages)]
    file.fetch(np.union1d(lacking, spanned(stops[bridged], gaps[bridged])))
