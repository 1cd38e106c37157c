"""Rows stored whole and unencoded in many pieces: chunks of rows, many datasets, many files."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.storage.files import File
from keras_h5seq.storage.prefetch import ColdWatch, announce, announce_mapped
from keras_h5seq.storage.reader import Array, Reader, Rows, grouped
from keras_h5seq.storage.strided import Strided, gather

# Above this many rows from each file, one NumPy call a file beats one slice a row.
_ROWS_WORTH_A_GATHER = 24


class Extents(Reader):
    """Extent `e` holds `counts[e]` consecutive rows at `offsets[e]` in `files[owners[e]]`."""

    def __init__(
        self,
        files: Sequence[File],
        owners: Rows,
        offsets: Rows,
        counts: Rows,
        row_shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self.files, self.dtype = tuple(files), dtype
        self.shape = (int(counts.sum()), *row_shape)
        self._size = self.row_bytes
        self._owners = owners.astype(np.min_scalar_type(len(files)))
        self._stops = np.cumsum(counts)
        # Where row 0 would lie if the extent reached back that far.
        self._origins = offsets - (self._stops - counts) * self._size
        is_regular = (counts[:-1] == counts[0]).all() and counts[-1] <= counts[0]
        self._every = int(counts[0]) if is_regular else 0
        # Leave room for other arrays: maps that push each other out are slower than plain reads.
        self._is_mapped = len(files) <= machine.handle_budget() * 0.8
        self._watch = ColdWatch()

    @staticmethod
    def merged(readers: Sequence[Reader]) -> Extents | None:
        """One reader for all of `readers` end to end, if all are of this kind and one dtype."""
        numbers: dict[File, int] = {}
        owners: list[int] = []
        offsets: list[int] = []
        counts: list[int] = []
        for reader in readers:
            if reader.dtype != readers[0].dtype:
                return None
            own = [numbers.setdefault(file, len(numbers)) for file in reader.files]
            if isinstance(reader, Strided) and reader.is_dense:
                owners += own
                offsets.append(reader.offset)
                counts.append(reader.shape[0])
            elif isinstance(reader, Extents):
                lengths = np.diff(reader._stops, prepend=0)
                owners += np.array(own)[reader._owners].tolist()
                offsets += (reader._origins + (reader._stops - lengths) * reader._size).tolist()
                counts += lengths.tolist()
            else:
                return None
        table = np.array([owners, offsets, counts], dtype=np.int64)
        row_shape, dtype = readers[0].shape[1:], readers[0].dtype
        return Extents(list(numbers), table[0], table[1], table[2], row_shape, dtype)

    def read(self, rows: Rows) -> Array:
        raw = self._read_bytes(self._extents_of(rows), rows, self._size)
        return np.ndarray((len(rows), *self.shape[1:]), self.dtype, raw)

    def read_runs(self, starts: Rows, length: int) -> Array:
        extents = self._extents_of(starts)
        if (starts + length > self._stops[extents]).any():
            return super().read_runs(starts, length)
        raw = self._read_bytes(extents, starts, length * self._size)
        return np.ndarray((len(starts), length, *self.shape[1:]), self.dtype, raw)

    def _extents_of(self, rows: Rows) -> Rows:
        return rows // self._every if self._every else self._stops.searchsorted(rows, side="right")

    def _read_bytes(self, extents: Rows, rows: Rows, size: int) -> Array:
        began = time.perf_counter()
        offsets = self._origins[extents] + rows * self._size
        if len(self.files) == 1:
            buffer = self.files[0].mapped()
            if self._watch.cold:
                announce_mapped(buffer, offsets, size)
            raw = gather(buffer, offsets, size)
        elif self._is_mapped:
            raw = self._from_maps(self._owners[extents], offsets, size)
        else:
            raw = self._from_streams(self._owners[extents], offsets, size)
        self._watch.finished(began)
        return raw

    def _from_maps(self, owners: Array, offsets: Rows, size: int) -> Array:
        if self._watch.cold:
            for owner, where in grouped(owners):
                announce_mapped(self.files[owner].mapped(), offsets[where], size)
        if len(owners) > _ROWS_WORTH_A_GATHER * len(self.files) and size < 2**12:
            items = np.empty(len(owners), f"V{size}")
            for owner, where in grouped(owners):
                raw = gather(self.files[owner].mapped(), offsets[where], size)
                items[where] = raw.view(items.dtype)
            return items.view(np.uint8)
        listed = owners.tolist()
        maps = {owner: self.files[owner].mapped() for owner in set(listed)}
        pieces = [maps[o][at : at + size] for o, at in zip(listed, offsets.tolist(), strict=True)]
        return np.frombuffer(bytearray().join(pieces), np.uint8)

    def _from_streams(self, owners: Array, offsets: Rows, size: int) -> Array:
        wanted: dict[int, list[int]] = {}
        for position, owner in enumerate(owners.tolist()):
            wanted.setdefault(owner, []).append(position)
        if self._watch.cold:
            for owner, positions in wanted.items():
                with self.files[owner].stream() as stream:
                    announce(stream.fileno(), offsets[positions], size)
        raw = np.empty(len(owners) * size, np.uint8)
        target, starts = raw.data, offsets.tolist()
        for owner, positions in wanted.items():
            with self.files[owner].stream() as stream:
                for position in positions:
                    stream.seek(starts[position])
                    rest = target[position * size : (position + 1) * size]
                    while rest:  # one call moves at most 2 GB
                        count = stream.readinto(rest)
                        if not count:
                            raise self.files[owner].change_error()
                        rest = rest[count:]
        return raw
