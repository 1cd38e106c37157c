"""Variable-length rows and strings, read straight from the file's global heap.

The dataset itself holds a descriptor for each row: its length, the address of a collection, and
its number there. A collection is a header and then its objects, each behind a header of its own.
"""

from __future__ import annotations

import array
import contextlib
import dataclasses
import struct
from collections.abc import Iterable
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5t

from keras_h5seq.index.dataset import DESCRIPTOR, Dataset, is_plain_type
from keras_h5seq.io.h5py_files import damaged
from keras_h5seq.io.page_cache import ColdReadDetector
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.fallback import Fallback, element_of
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Rows, objects, round_up

# A collection's header: a mark, a version and its size. An object's: its number and its size.
_COLLECTION = struct.Struct("<4sB3xQ")
_OBJECT = struct.Struct("<H6xQ")
_OBJECT_ALIGNMENT = 8
_SMALLEST_COLLECTION = 4096
# h5py reads neighbouring rows two to six times as fast as Python, once it has opened the file.
_FEWEST_ROWS_FOR_H5PY = 512


def descriptors_of(dataset: Dataset) -> Dataset | None:
    """The same dataset seen as its descriptors, if its rows can be read directly."""
    is_array_type = dataset.shape != (dataset.extent or (1,))
    if dataset.base is None or dataset.dtype.kind != "O" or is_array_type:
        return None
    element = element_of(dataset.dtype)
    if element is None:
        is_readable = bool(h5py.check_string_dtype(dataset.dtype))
    else:
        element_type = h5t.decode(dataset.datatype).get_super()
        is_readable = element.kind in "iuf" and is_plain_type(element_type, element)
    if not is_readable:
        return None
    return dataclasses.replace(dataset, datatype=h5t.py_create(DESCRIPTOR, logical=True).encode())


class _Collection(NamedTuple):
    """The offset and the size of each object in a collection, by the object's number."""

    offsets: array.array[int]
    sizes: array.array[int]


class Vlen(Source):
    """The rows of a variable-length dataset, given a source of its descriptors."""

    def __init__(self, dataset: Dataset, descriptors: Source, axis: int) -> None:
        self._dataset = dataset
        self._axis = axis
        self._file = dataset.file
        self._descriptors = descriptors
        self.files = (dataset.file,)
        self.inputs = (descriptors,)
        self.shape = descriptors.shape
        self.dtype = dataset.dtype
        self._stored = element_of(dataset.dtype)  # None for text
        if len(self.shape) == 1:
            self.element = self._stored
        self._itemsize = 1 if self._stored is None else self._stored.itemsize
        self._label = dataset.label
        self._base = dataset.base or 0
        self._collections: dict[int, _Collection] = {}  # by address
        self._detector = ColdReadDetector()

    def read(self, selection: Selection) -> Array:
        if self._suits_h5py(selection):
            with contextlib.suppress(OSError):  # `read_rows` then names the row at fault
                return Fallback(self._dataset, self._axis).read(selection)
        return super().read(selection)

    def _suits_h5py(self, selection: Selection) -> bool:
        is_long = selection.is_one_span and len(selection) >= _FEWEST_ROWS_FOR_H5PY
        if not is_long or self._file.is_remote:
            return False
        # HDF5 takes as much memory as a length asks for, even if that length is damaged.
        longest = int(self._descriptors.read(selection)["length"].max(initial=0))
        return longest * self._itemsize < self._file.size

    def read_rows(self, rows: Rows) -> Array:
        descriptors = self._descriptors[rows].ravel()
        if self._detector.cold or self._file.is_remote:
            self._file.expect(*self._collections_under(descriptors))
        offsets = self._offsets_of(descriptors, rows)
        sizes = descriptors["length"].astype(np.int64) * self._itemsize
        self._detector.update()
        buffer, starts = self._file.view(offsets, sizes)
        buffer = buffer.toreadonly()
        spans = zip(starts.tolist(), sizes.tolist(), strict=True)
        pieces = (buffer[start : start + size] for start, size in spans)
        if self._stored is None:
            values = objects(bytes(piece).partition(b"\0")[0] for piece in pieces)
        elif self.is_ragged:  # such rows are copied out of the map later
            values = objects(np.frombuffer(piece, self._stored) for piece in pieces)
        else:
            values = objects(np.frombuffer(piece, self._stored).copy() for piece in pieces)
        return values.reshape(len(rows), *self.shape[1:]).view(self.dtype)

    def shapes(self) -> Rows:
        if not self.is_ragged:
            return super().shapes()
        blocks = self._descriptors.blocks()
        lengths = [self._descriptors[rows]["length"] for rows in blocks]
        return np.concatenate(lengths, dtype=np.int64)[:, None]

    def ranges(self, selection: Selection | None = None) -> Ranges:
        blocks: Iterable[range | Rows]
        if selection is None:
            yield from self._descriptors.ranges(None)
            blocks = self._descriptors.blocks()
        else:
            yield from self._descriptors.ranges(selection.limited(0))
            blocks = [selection.rows]
        for rows in blocks:
            yield self._file, *self._collections_under(self._descriptors[rows].ravel())

    def _collections_under(self, descriptors: Array) -> tuple[Rows, Rows]:
        """The offset and a rough size of each collection, whose true size is in its header."""
        descriptors = descriptors[descriptors["length"] > 0]
        addresses, collection_of = np.unique(descriptors["address"], return_inverse=True)
        object_sizes = descriptors["length"] * float(self._itemsize)
        object_sizes += _OBJECT.size + _OBJECT_ALIGNMENT
        sizes = np.bincount(collection_of, object_sizes).astype(np.int64) + _COLLECTION.size
        sizes = np.maximum(sizes, _SMALLEST_COLLECTION)
        starts = np.clip(addresses + self._base, 0, self._file.size - 1)
        return starts, np.minimum(sizes, self._file.size - starts)

    def _offsets_of(self, descriptors: Array, rows: Rows) -> Rows:
        """Where each descriptor's data lies in the file. `rows` are for the message."""
        offsets = []
        for position, (length, address, number) in enumerate(descriptors.tolist()):
            if not length:
                offsets.append(0)
                continue
            try:
                offsets.append(self._offset(address, number, length * self._itemsize))
            except (ValueError, IndexError, struct.error) as error:
                row = rows[position * len(rows) // len(descriptors)]
                cause = error if isinstance(error, ValueError) else "its data is not in the heap"
                raise damaged(f"Row {row:,} of {self._label}", cause) from None
        return np.array(offsets, np.int64)

    def _offset(self, address: int, number: int, size: int) -> int:
        collection = self._collections.get(address)
        if collection is None:
            collection = self._collections[address] = self._list_objects(address + self._base)
        if collection.sizes[number] != size:
            raise ValueError("its length is not that of its data in the heap")
        return collection.offsets[number]

    def _list_objects(self, start: int) -> _Collection:
        """Go through the collection that lies at `start`."""
        mark, version, size = _COLLECTION.unpack(self._read_bytes(start, _COLLECTION.size))
        if (mark, version) != (b"GCOL", 1):
            raise ValueError("its data is not in the heap")
        content = self._read_bytes(start, size)
        offsets = array.array("q")
        sizes = array.array("q")
        position = _COLLECTION.size
        while position + _OBJECT.size <= size:
            number, length = _OBJECT.unpack_from(content, position)
            position += _OBJECT.size
            if number == 0 or position + length > size:  # the free space, which comes last
                break
            zeros = bytes(offsets.itemsize * max(0, number + 1 - len(offsets)))
            offsets.frombytes(zeros)
            sizes.frombytes(zeros)
            offsets[number] = start + position
            sizes[number] = length
            position += round_up(length, _OBJECT_ALIGNMENT)
        return _Collection(offsets, sizes)

    def _read_bytes(self, start: int, size: int) -> bytes | memoryview:
        if not 0 < start <= self._file.size - size:
            raise ValueError("its data lies outside the file")
        (piece,) = self._file.pieces(np.array([start]), np.array([size]))
        return piece
