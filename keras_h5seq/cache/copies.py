"""The base of the sources that serve another's values from a copy."""

from __future__ import annotations

from typing import Any

from keras_h5seq import machine, notify
from keras_h5seq.io.block_store import BlockStore
from keras_h5seq.io.cache_paths import CachePath, NoRoomError
from keras_h5seq.readers.source import Source, Wrapper

# A copy that would hold less than this share of the rows is not worth its file.
LEAST_SHARE = 1 / 16


class Copy(Wrapper):
    """Results are the same with or without the copy, and all workers share it.

    Attributes:
        path: Where the copy goes; None for `cache=False`.
        label: The source, as messages name it.
        refusal: Why there is no copy on disk, once that is decided.
    """

    def __init__(self, source: Source, path: CachePath | None, label: str) -> None:
        super().__init__(source)
        self._store: BlockStore | None = None
        self._copy: Source | None = None  # reads the values from the store
        self.path, self.label, self.refusal = path, label, "" if path else "cache=False"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_store": None, "_copy": None}

    def prepare(self, share: float) -> None:
        """Do now, once, what each worker would do in reading this fraction of the rows."""

    def close(self) -> None:
        super().close()
        self._store = self._copy = None
        if self.path:
            self.refusal = ""
            self.path.release()

    def _opened(self, count: int, block_bytes: int, least: int | None = None) -> BlockStore | None:
        """Open or create the block store; None if there is no room. See `BlockStore`."""
        self._store = self._copy = store = None
        if self.path and not self.refusal:
            try:
                is_new = not self.path.exists()
                self._store = store = BlockStore(self.path, count, block_bytes, least=least)
                if is_new:
                    size = machine.format_size(store.size)
                    notify.log.info(
                        "Keeping a copy of %s in %s (%s)", self.label, self.path.path, size
                    )
            except NoRoomError as error:
                self._refuse(str(error))
        return store

    def _refuse(self, reason: str) -> None:
        notify.log.info("Keeping no copy of %s: %s", self.label, reason)
        self._store, self._copy, self.refusal = None, None, reason
