"""Rows that share their chunks with many others: decoded once, in order, into a copy."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.cache import policy
from keras_h5seq.cache.config import CacheConfig
from keras_h5seq.cache.copies import LEAST_SHARE, CachedSource, StoreSize
from keras_h5seq.io.block_store import BlockStore
from keras_h5seq.io.changes import require_unchanged
from keras_h5seq.io.file import File
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.composed import ArraySource, Joined
from keras_h5seq.readers.contiguous import Contiguous
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads, Wrapper
from keras_h5seq.rows import Array, ceil_div
from keras_h5seq.system import SharedMemory

_LARGEST_BLOCK = 2**20
# A small copy has this many blocks, so that a part of it can be kept where there is little room.
_FEWEST_BLOCKS = 64
_LARGEST_HELD_BAND = 2**23


class DecodedCopy(CachedSource):
    """A copy that is filled in one pass. Without room for all rows, it holds the first.

    Attributes:
        warn_of_slowness: Tells the user that there is no whole copy. A loader gives all its arrays
            the same one, so that they warn once between them.
    """

    def __init__(
        self, source: Source, config: CacheConfig, files: tuple[File, ...], label: str
    ) -> None:
        super().__init__(source, config.path_for(files), label)
        self.nbytes = self.shape[0] * self.row_bytes
        self.warn_of_slowness = notify.WarnOnce()
        self._repack_command = config.repack
        self._memory: SharedMemory | None = None
        self._wasted_bytes = 0.0
        # While there is no copy: the rows of the band that was last looked into, and their values.
        self._held_band: tuple[range, Array] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_held_band": None}

    def store_size(self) -> StoreSize:
        block_bytes = min(_LARGEST_BLOCK, ceil_div(self.nbytes, _FEWEST_BLOCKS))
        count = ceil_div(self.nbytes, block_bytes)
        least_bytes = max(LEAST_SHARE * self.nbytes, self.band * self.row_bytes)
        return StoreSize(count, block_bytes, min(count, math.ceil(least_bytes / block_bytes)))

    def is_earned_by(self, selection: Selection) -> bool:
        """A look at a few rows earns no copy, nor does one pass in order."""
        if self.path and not self.path.is_private:  # the user has asked for a copy that is kept
            return True
        if selection.is_one_span and len(selection) >= self.band:
            return False
        band_count = len(np.unique(selection.starts // self.band))
        decoded_bytes = band_count * self.source.cost
        if decoded_bytes < policy.COSTLY * len(selection) * self.row_bytes:
            return False
        self._wasted_bytes += decoded_bytes
        return policy.has_earned_copy(self.nbytes, self._wasted_bytes)

    def fill(self, store: BlockStore) -> Source:
        row_count = self.shape[0]
        if store.size < self.nbytes:
            row_count = store.size // self.row_bytes
            row_count -= row_count % self.band
        self._write_missing_blocks(store, row_count)
        copy = Contiguous.at(store, 0, (row_count, *self.shape[1:]), self.dtype)
        if row_count == self.shape[0]:
            self.cost = 0
            return copy
        self.cost = self.source.cost
        share = row_count / self.shape[0]
        self._warn(f"there is room for a decoded copy of only {share:.0%} of the rows")
        return Joined([copy, _Rest(self.source, row_count)], self.dtype)

    def prepare(self, share: float) -> None:
        store = self._store
        is_ready = store.is_intact() if store else self._memory is not None
        wasted_bytes = self._wasted_bytes + share * self.shape[0] * self.cost
        if share and not is_ready and policy.has_earned_copy(self.nbytes, wasted_bytes):
            self._build()

    def read(self, selection: Selection) -> Array:
        band = self._band_around(selection)
        held = self._held_band
        goes_on_in_order = band and held and band.start in (held[0].start, held[0].stop)
        if not goes_on_in_order and self._needs_build(selection):
            self._build()
        source = self._quickest_source()
        if band and source is self.source:
            with contextlib.suppress(OSError):  # the read below names the very row at fault
                if held is None or held[0] != band:
                    held = self._held_band = band, source[band]
                return ArraySource(held[1]).read(selection.moved(selection.starts - band.start))
        return source.read(selection)

    def translate(self, selection: Selection) -> SourceReads:
        return [(self._quickest_source(), selection)]

    def ranges(self, selection: Selection | None = None) -> Ranges:
        return self._quickest_source().ranges(selection)

    def hold_in_memory(self) -> None:
        """Decode all rows into memory that worker processes share."""
        with contextlib.suppress(OSError):  # no room, or a fault that the next read reports
            memory = SharedMemory(self.nbytes + 1)
            values = np.ndarray((self.shape[0], self.row_bytes), np.uint8, memory.map)
            for rows in self.source.blocks():
                values[rows.start : rows.stop] = self._decoded(rows).reshape(len(rows), -1)
            # The last byte marks the memory as filled: a copy that outlived its maker is all zeros.
            memory.map[-1] = 1
            self._memory = memory
            self.cost = 0

    def close(self) -> None:
        super().close()
        self._memory = None
        self._held_band = None
        self._wasted_bytes = 0.0
        self.cost = self.source.cost

    def _band_around(self, selection: Selection) -> range | None:
        """The band to decode and hold for a read of a few of its rows, as h5py holds chunks."""
        if len(selection.starts) > 1 or selection.size or self._store or len(self.files) > 1:
            return None
        if self.files[0].writer or self.band * self.row_bytes > _LARGEST_HELD_BAND:
            return None
        start = int(selection.starts[0])
        band = range(self.shape[0])[start - start % self.band :][: self.band]
        is_inside = start + len(selection) <= band.stop and len(selection) < len(band)
        return band if is_inside else None

    def _quickest_source(self) -> Source:
        if reader := self._reader:
            return reader
        memory = self._memory
        if memory and memory.map[-1]:
            return ArraySource(np.ndarray(self.shape, self.dtype, memory.map))
        return self.source

    def _has_given_up(self) -> bool:
        # Even where there can be no copy, reads are counted until they have earned the warning.
        return bool(self.refusal) and self.warn_of_slowness.is_spent

    def _build(self) -> None:
        try:
            super()._build()
        except OSError as error:  # a damaged chunk is for the batches that need it to report
            require_unchanged(self.files)
            self._refuse(str(error))
            self.warn_of_slowness.is_spent = True
        if self.refusal:
            self._warn(f"no decoded copy is kept ({self.refusal})")

    def _warn(self, shortfall: str) -> None:
        self.warn_of_slowness(
            f"Each shuffled row of {self.label} takes about {self.source.waste:,.0f} times its "
            f"size to decode, and {shortfall}. Results are the same, but reading is slower. Pass "
            f"cache=<a folder with room>, or rewrite the data once: {self._repack_command}"
        )

    def _write_missing_blocks(self, store: BlockStore, row_count: int) -> None:
        """Decode the first `row_count` rows into the store. A job that was killed has left some."""
        block_bytes = store.block_bytes
        end = row_count * self.row_bytes
        blocks = np.arange(ceil_div(end, block_bytes))
        if not store.path.is_private:  # its checksums are about to be verified
            store.load(store.recorded(blocks) * block_bytes, block_bytes)
        if len(store.missing(blocks)):
            title = f"Decoding {machine.format_size(end)}"
            with store.path.locked(), notify.progress(title, row_count) as advance:
                for rows in self.source.blocks():
                    rows = range(rows.start, min(rows.stop, row_count))
                    if not rows:
                        break
                    self._write_rows(store, rows, is_last=rows.stop == row_count)
                    advance(len(rows))
        store.seal()

    def _write_rows(self, store: BlockStore, rows: range, is_last: bool) -> None:
        start = rows.start * self.row_bytes
        stop = rows.stop * self.row_bytes
        blocks = np.arange(start // store.block_bytes, ceil_div(stop, store.block_bytes))
        if not len(store.missing(blocks)):
            return
        store.write([(start, self._decoded(rows))])
        if stop % store.block_bytes and not is_last:  # the next rows complete the last block
            blocks = blocks[:-1]
        store.record(blocks)

    def _decoded(self, rows: range) -> Array:
        require_unchanged(self.files)
        values = np.ascontiguousarray(self.source[rows])
        require_unchanged(self.files)
        return values.ravel().view(np.uint8)


class _Rest(Wrapper):
    """The rows of `source` from `first` on."""

    def __init__(self, source: Source, first: int) -> None:
        super().__init__(source)
        self._first = first
        self.shape = (source.shape[0] - first, *source.shape[1:])

    def read(self, selection: Selection) -> Array:
        return self.source.read(selection.moved(selection.starts + self._first))

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.source, selection.moved(selection.starts + self._first))]
