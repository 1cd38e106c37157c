"""The fetched pages that no mirror on disk holds: the latest are kept in memory for a while."""

from __future__ import annotations

import collections
import threading
import time

from keras_h5seq import machine, system

PAGE = 2**13
# How long others wait for pages that someone has asked for, before they ask too.
CLAIM_SECONDS = 4
_LEAST_HELD_BYTES = 2**20
_MOST_HELD_BYTES = 2**27

_lock = threading.Lock()
# By owner and page number: the pages, least recently used first, and the deadlines of claims.
_recent: collections.OrderedDict[tuple[object, int], bytes] = collections.OrderedDict()
_claims: dict[tuple[object, int], float] = {}


def capacity() -> int:
    """The bytes that each process holds, of all remote files together."""
    return min(max(machine.memory_budget() // 4, _LEAST_HELD_BYTES), _MOST_HELD_BYTES)


def recall(owner: object, pages: list[int]) -> dict[int, bytes]:
    """The contents of those of `pages` that are in memory."""
    with _lock:
        found = {page: _recent[owner, page] for page in pages if (owner, page) in _recent}
        for page in found:
            _recent.move_to_end((owner, page))
    return found


def remember(owner: object, offset: int, content: bytes) -> dict[int, bytes]:
    """Keep `content`, which starts a page at `offset`, and return it cut into pages."""
    pages = {(offset + at) // PAGE: content[at : at + PAGE] for at in range(0, len(content), PAGE)}
    most = capacity() // PAGE
    with _lock:
        for page, page_content in pages.items():
            _recent[owner, page] = page_content
        while len(_recent) > most:
            _recent.popitem(last=False)
    return pages


def claim(owner: object, pages: list[int], seconds: int) -> list[int]:
    """Those of `pages` that no other thread is fetching, which the caller now must."""
    now = time.monotonic()
    with _lock:
        free = [page for page in pages if _claims.get((owner, page), 0) < now]
        _claims.update(((owner, page), now + seconds) for page in free)
    return free


def unclaim(owner: object, pages: list[int]) -> None:
    for page in pages:
        _claims.pop((owner, page), None)


@system.after_fork
def _forget_other_threads() -> None:
    global _lock
    _lock = threading.Lock()
    _claims.clear()
