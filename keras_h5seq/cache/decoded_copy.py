"""Rows that share their chunks with many others: decoded once, in order, into a copy."""

from __future__ import annotations

import contextlib

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.cache import policy
from keras_h5seq.cache.config import CacheConfig
from keras_h5seq.cache.copies import LEAST_SHARE, Copy
from keras_h5seq.io.block_store import BlockStore
from keras_h5seq.io.cache_paths import NoRoomError
from keras_h5seq.io.changes import require_unchanged
from keras_h5seq.io.file import File
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.composed import ArraySource, Joined
from keras_h5seq.readers.contiguous import Contiguous
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads, Wrapper
from keras_h5seq.rows import Array, as_rows
from keras_h5seq.system import SharedMemory

_LARGEST_BLOCK = 2**20


class DecodedCopy(Copy):
    """Without room for all rows, the copy holds the first.

    Attributes:
        warn_of_slowness: Tells the user that there is no whole copy. A loader gives all its arrays
            the same one, so that they warn once between them.
    """

    def __init__(
        self, source: Source, config: CacheConfig, files: tuple[File, ...], label: str
    ) -> None:
        super().__init__(source, config.path_for(files), label)
        self.nbytes, self._repack = self.shape[0] * self.row_bytes, config.repack
        self.warn_of_slowness = notify.WarnOnce()
        self._memory: SharedMemory | None = None
        self._wasted = 0.0

    def read(self, selection: Selection) -> Array:
        store = self._store
        if not store.is_intact() if store and self._copy else self._is_due(selection):
            self._make()
        return self._reader().read(selection)

    def translate(self, selection: Selection) -> SourceReads:
        return [(self._reader(), selection)]

    def ranges(self, selection: Selection | None = None) -> Ranges:
        return self._reader().ranges(selection)

    def prepare(self, share: float) -> None:
        is_due = policy.has_earned_copy(
            self.nbytes, self._wasted + share * self.shape[0] * self.cost
        )
        if (
            share
            and is_due
            and not (self._store.is_intact() if self._copy and self._store else self._memory)
        ):
            self._make()

    def hold_in_memory(self) -> None:
        """Decode all rows into memory that worker processes share."""
        with contextlib.suppress(OSError):  # no room, or a fault that the next read reports
            memory = SharedMemory(self.nbytes + 1)
            values = np.ndarray((self.shape[0], self.row_bytes), np.uint8, memory.map)
            for rows in self.source.blocks():
                values[rows.start : rows.stop] = self._decoded(rows).reshape(len(rows), -1)
            memory.map[-1], self._memory, self.cost = 1, memory, 0

    def close(self) -> None:
        super().close()
        self._memory, self._wasted, self.cost = None, 0.0, self.source.cost

    def _reader(self) -> Source:
        memory = self._memory
        # A last byte marks the memory as filled: a copy that outlived its maker is all zeros.
        if self._copy is None and memory and memory.map[-1]:
            return ArraySource(np.ndarray(self.shape, self.dtype, memory.map))
        return self._copy or self.source

    def _is_due(self, selection: Selection) -> bool:
        """A look at a few rows of a huge dataset, or one pass in order, is not worth a copy."""
        if self.refusal and self.warn_of_slowness.is_spent:
            return False
        if self.path and (not self.path.is_private or self.path.exists()):
            return True
        decoded = len(np.unique(selection.starts // self.band)) * self.source.cost
        if decoded < policy.COSTLY * len(selection) * self.row_bytes:
            return False
        self._wasted += decoded
        return policy.has_earned_copy(self.nbytes, self._wasted)

    def _make(self) -> None:
        """Get the copy, or wait for whoever is making it, or decide that there will be none."""
        block_bytes = min(_LARGEST_BLOCK, -(-self.nbytes // 64))
        count, held = -(-self.nbytes // block_bytes), 0
        least = max(LEAST_SHARE * self.nbytes, self.band * self.row_bytes)
        if store := self._opened(count, block_bytes, min(count, -int(-least // block_bytes))):
            held = store.size // self.row_bytes
            held = self.shape[0] if store.count == count else held - held % self.band
            try:
                self._fill(store, held)
                copy: Source = Contiguous.at(store, 0, (held, *self.shape[1:]), self.dtype)
                is_whole = held == self.shape[0]
                self._copy = (
                    copy if is_whole else Joined([copy, _Rest(self.source, held)], self.dtype)
                )
                self.cost = 0 if is_whole else self.source.cost
            except NoRoomError as error:
                self._refuse(str(error))
                held = 0
            except OSError as error:  # a damaged chunk is for the batches that need it to report
                require_unchanged(self.files)
                self._refuse(str(error))
                self.warn_of_slowness.is_spent = True
        if held < self.shape[0]:
            kept = (
                f"there is room for a decoded copy of only {held / self.shape[0]:.0%} of the rows"
            )
            kept = kept if held else f"no decoded copy is kept ({self.refusal})"
            self.warn_of_slowness(
                f"Each shuffled row of {self.label} takes about {self.source.waste:,.0f} times its "
                f"size to decode, and {kept}. Results are the same, but reading is slower. Pass "
                f"cache=<a folder with room>, or rewrite the data once: {self._repack}"
            )

    def _fill(self, store: BlockStore, held: int) -> None:
        """Write the blocks that are missing. A job that was killed has left the earlier ones."""
        size, end = store.block_bytes, held * self.row_bytes
        blocks = np.arange(-(-end // size))
        if not store.path.is_private:  # its checksums are about to be verified
            store.load(store.recorded(blocks) * size, size)
        if len(store.missing(blocks)):
            title = f"Decoding {machine.format_size(end)}"
            with store.path.locked(), notify.progress(title, held) as advance:
                for rows in self.source.blocks():
                    if not (rows := rows[: max(0, held - rows.start)]):
                        break
                    start, stop = rows.start * self.row_bytes, rows.stop * self.row_bytes
                    if len(store.missing(blocks[start // size : -(-stop // size)])):
                        store.write([(start, self._decoded(rows))])
                        store.record(blocks[start // size : stop // size + (stop == end)])
                    advance(len(rows))
        store.seal()

    def _decoded(self, rows: range) -> Array:
        require_unchanged(self.files)
        values = np.ascontiguousarray(self.source[as_rows(rows)])
        require_unchanged(self.files)
        return values.ravel().view(np.uint8)


class _Rest(Wrapper):
    """The rows of `source` from `first` on."""

    def __init__(self, source: Source, first: int) -> None:
        super().__init__(source)
        self._first, self.shape = first, (source.shape[0] - first, *source.shape[1:])

    def read(self, selection: Selection) -> Array:
        return self.source.read(selection.moved(selection.starts + self._first))

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.source, selection.moved(selection.starts + self._first))]
