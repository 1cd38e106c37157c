"""Where the fetched pages of an object are held: in a mirror on disk, or for a while in memory."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Sequence

import numpy as np

from keras_h5seq import machine
from keras_h5seq.cache.block_store import BlockStore
from keras_h5seq.cache.paths import CachePath
from keras_h5seq.rows import Array, Rows

PAGE = 2**13
_MOST_IN_MEMORY = 2**27


class Mirror:
    """A sparse file with the object's bytes where the object has them. All workers share it."""

    def __init__(self, place: CachePath, size: int) -> None:
        self.ledger = BlockStore(place, size, -(-size // PAGE), is_reserved=False)

    def missing(self, pages: Rows) -> Rows:
        return self.ledger.missing(pages, self._content)

    def store(self, pieces: Sequence[tuple[int, bytes]]) -> None:
        """Each piece starts a page, and ends one or the object."""
        self.ledger.write(list(pieces))
        for offset, piece in pieces:
            self.record(offset // PAGE + np.arange(-(-len(piece) // PAGE)))

    def record(self, pages: Rows) -> None:
        self.ledger.record(pages, self._content)

    def _content(self, page: int) -> Array:
        return self.ledger.data[page * PAGE : (page + 1) * PAGE]


class _Recent:
    """The pages last used, of all objects together."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pages: collections.OrderedDict[tuple[object, int], bytes] = collections.OrderedDict()


_recent: dict[int, _Recent] = {}


def recall(owner: object, pages: list[int]) -> dict[int, bytes]:
    recent, found = _own_recent(), {}
    with recent.lock:
        for page in pages:
            if (content := recent.pages.get((owner, page))) is not None:
                recent.pages.move_to_end((owner, page))
                found[page] = content
    return found


def remember(owner: object, pieces: Sequence[tuple[int, bytes]]) -> dict[int, bytes]:
    pages = {
        (offset + at) // PAGE: piece[at : at + PAGE]
        for offset, piece in pieces
        for at in range(0, len(piece), PAGE)
    }
    recent, most = _own_recent(), min(_MOST_IN_MEMORY, machine.memory_limit() / 32) // PAGE
    with recent.lock:
        recent.pages.update(((owner, page), content) for page, content in pages.items())
        while len(recent.pages) > most:
            recent.pages.popitem(last=False)
    return pages


def _own_recent() -> _Recent:
    """A fork starts afresh, since the lock may have been held when it was made."""
    return _recent.get(os.getpid()) or _recent.setdefault(os.getpid(), _Recent())
