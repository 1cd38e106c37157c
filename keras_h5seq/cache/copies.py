"""The source that serves another's values from a copy on disk, and the one life of every copy.

A copy begins when reads have earned it, or at once if a worker or an earlier run has begun it. It
is made again if its file is lost, and given up if there is no room. Results are the same with or
without it, and all workers share it.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from keras_h5seq import machine, notify
from keras_h5seq.io.block_store import BlockStore
from keras_h5seq.io.cache_paths import CachePath, NoRoomError
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, Wrapper

# A copy that would hold less than this share of the rows is not worth its file.
LEAST_SHARE = 1 / 16

# The sources that have opened a store. An array and its pickled copy may have opened the same.
_with_stores: weakref.WeakValueDictionary[int, CachedSource] = weakref.WeakValueDictionary()


class StoreSize(NamedTuple):
    """The blocks of a copy. `least` is the fewest that are worth a file; by default all."""

    block_count: int
    block_bytes: int
    least: int | None = None


class CachedSource(Wrapper):
    """Serves `source` through a block store. A subclass says what a block is, and fills the blocks.

    Attributes:
        path: Where the copy goes; None for `cache=False`.
        label: The source, as messages name it.
        refusal: Why there is no copy on disk, once that is decided.
    """

    def __init__(self, source: Source, path: CachePath | None, label: str) -> None:
        super().__init__(source)
        self.path = path
        self.label = label
        self.refusal = "" if path else "cache=False"
        self._store: BlockStore | None = None
        # Reads a store that was filled in one pass. It is None if blocks are filled on reading.
        self._reader: Source | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_store": None, "_reader": None}

    def store_size(self) -> StoreSize:
        """The blocks wanted. Raises `NoRoomError` if the copy would be too large to help."""
        raise NotImplementedError

    def is_earned_by(self, selection: Selection) -> bool:
        """Count a read that finds no copy, and say whether one is now worth making."""
        raise NotImplementedError

    def fill(self, store: BlockStore) -> Source | None:
        """Fill the store in one pass, and return its reader. By default, reads fill it instead."""
        return None

    def prepare(self, share: float) -> None:
        """Do now, once, what each worker would do in reading this fraction of the rows."""

    def close(self) -> None:
        super().close()
        self._forget_store()
        if self.path:
            self.refusal = ""
            self._remove_copy(self.path)

    def _remove_copy(self, path: CachePath) -> None:
        path.release()
        if path.is_private and path.exists():  # Windows removes no file that is still mapped
            for reference in _with_stores.valuerefs():  # a snapshot, which no thread can change
                if (source := reference()) and source.path == path:
                    source._forget_store()
            path.release()

    def _store_for(self, selection: Selection) -> BlockStore | None:
        """The store to serve this read from, if there is one or the read has earned one."""
        if self._needs_build(selection):
            self._build()
        return self._store

    def _needs_build(self, selection: Selection) -> bool:
        if store := self._store:
            return not store.is_intact()
        if self._has_given_up():
            return False
        return self._was_begun() or self.is_earned_by(selection)

    def _has_given_up(self) -> bool:
        return bool(self.refusal)

    def _was_begun(self) -> bool:
        return self.path is not None and self.path.exists()

    def _build(self) -> None:
        """Open the store or make it, or decide that there will be none."""
        self._forget_store()
        if self.path is None or self.refusal:
            return
        try:
            is_new = not self.path.exists()
            block_count, block_bytes, least = self.store_size()
            store = BlockStore(self.path, block_count, block_bytes, least=least)
            if is_new:
                size = machine.format_size(store.size)
                notify.log.info("Keeping a copy of %s in %s (%s)", self.label, self.path.path, size)
            self._reader = self.fill(store)
            self._store = store
            _with_stores[id(self)] = self
        except NoRoomError as error:
            self._refuse(str(error))

    def _refuse(self, reason: str) -> None:
        notify.log.info("Keeping no copy of %s: %s", self.label, reason)
        self._forget_store()
        self.refusal = reason

    def _forget_store(self) -> None:
        self._store = None
        self._reader = None
