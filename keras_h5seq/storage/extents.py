"""Rows stored whole and unencoded in many pieces: chunks of rows, many datasets, many files."""

from __future__ import annotations

import itertools
import operator
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.storage.atlas import Atlas
from keras_h5seq.storage.files import File
from keras_h5seq.storage.prefetch import ColdWatch, announce, announce_mapped, is_in_order
from keras_h5seq.storage.reader import Array, Reader, Rows, grouped
from keras_h5seq.storage.strided import Strided, gather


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
        # Inputs and labels, for training and validation, must all fit: maps that push each other
        # out are slower than plain reads.
        self._atlas = Atlas(self.files) if len(files) <= machine.handle_budget() / 4 else None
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
        if len(self.files) == 1 and is_in_order(rows):
            return gather(self.files[0].mapped(random=False), offsets, size)
        if self._watch.cold:
            self._announce(self._owners[extents], offsets, size)
        if len(self.files) == 1:
            raw = gather(self.files[0].mapped(), offsets, size)
        elif self._atlas:
            buffer, starts = self._atlas.open()
            raw = gather(buffer, starts[self._owners[extents]] + offsets, size)
        else:
            raw = self._read_file_by_file(self._owners[extents], offsets, size)
        self._watch.finished(began)
        return raw

    def _announce(self, owners: Array, offsets: Rows, size: int) -> None:
        for owner, where in grouped(owners):
            if self._atlas:
                announce_mapped(self.files[owner].mapped(), offsets[where], size)
            else:
                with open(self.files[owner].path, "rb", buffering=0) as stream:
                    announce(stream.fileno(), offsets[where], size)

    def _read_file_by_file(self, owners: Array, offsets: Rows, size: int) -> Array:
        raw, order = np.empty(len(owners) * size, np.uint8), owners.argsort(kind="stable")
        columns = owners[order].tolist(), offsets[order].tolist(), (order * size).tolist()
        target = raw.data
        for owner, pieces in itertools.groupby(zip(*columns, strict=True), operator.itemgetter(0)):
            file = self.files[owner]
            descriptor = file.open()
            try:
                for _, offset, place in pieces:
                    file.read_into(descriptor, target[place : place + size], offset)
            finally:
                os.close(descriptor)
        return raw
