"""Variable-length rows and strings, read straight from the file's global heap.

The dataset itself holds a descriptor for each row: its length, the address of a collection, and
its number there. A collection is a header and then its objects, each behind a header of its own.
"""

from __future__ import annotations

import array
import dataclasses
import struct
from typing import Any

import h5py
import numpy as np
from h5py import h5t

from keras_h5seq.index.dataset import DESCRIPTOR, Dataset, is_plain_type
from keras_h5seq.io.h5py_files import damaged
from keras_h5seq.io.page_cache import ColdReadDetector
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Rows, as_rows, objects

_COLLECTION, _OBJECT = struct.Struct("<4sB3xQ"), struct.Struct("<H6xQ")
_SMALLEST_COLLECTION = 4096


def element_of(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """The dtype of each row of a variable-length dataset; None for text, and for any other."""
    element = h5py.check_vlen_dtype(dtype)
    is_text = element is str or element is bytes  # not `in`: float64 equals None, for one
    return None if element is None or is_text else np.dtype(element).newbyteorder("=")


def descriptors_of(dataset: Dataset) -> Dataset | None:
    """The same dataset seen as its descriptors, if its rows can be read directly."""
    if (
        dataset.base is None
        or dataset.dtype.kind != "O"
        or dataset.shape != (dataset.extent or (1,))
    ):
        return None
    element, datatype = element_of(dataset.dtype), h5t.decode(dataset.datatype)
    if element is None and not h5py.check_string_dtype(dataset.dtype):
        return None
    if element is not None and not (
        element.kind in "iuf" and is_plain_type(datatype.get_super(), element)
    ):
        return None
    return dataclasses.replace(dataset, datatype=h5t.py_create(DESCRIPTOR, logical=True).encode())


class Vlen(Source):
    def __init__(self, dataset: Dataset, descriptors: Source) -> None:
        self.files, self.inputs = (dataset.file,), (descriptors,)
        self.shape, self.dtype = descriptors.shape, dataset.dtype
        self._stored = element_of(dataset.dtype)
        self.element = self._stored if len(self.shape) == 1 else None
        self._label, self._base = dataset.label, dataset.base or 0
        self._width = 1 if self._stored is None else self._stored.itemsize
        # For each collection that has been looked into: each object's offset and size, by number.
        self._heaps: dict[int, array.array[int]] = {}
        self._detector = ColdReadDetector()

    def read_rows(self, rows: Rows) -> Array:
        file, descriptors = self.files[0], self.inputs[0][rows].ravel()
        sizes, offsets = descriptors["length"].astype(np.int64) * self._width, []
        if self._detector.cold or file.is_remote:
            file.expect(*self._collections_under(descriptors))
        for place, (length, address, number) in enumerate(descriptors.tolist()):
            try:
                offsets.append(length and self._offset(address, number, length * self._width))
            except (ValueError, IndexError, struct.error) as error:
                row = rows[place * len(rows) // len(descriptors)]
                cause = error if isinstance(error, ValueError) else "its data is not in the heap"
                raise damaged(f"Row {row:,} of {self._label}", cause) from None
        self._detector.update()
        buffer, starts = file.view(np.array(offsets, np.int64), sizes)
        buffer, spans = buffer.toreadonly(), zip(starts.tolist(), sizes.tolist(), strict=True)
        pieces = (buffer[start : start + size] for start, size in spans)
        if self._stored is None:
            values = objects(bytes(piece).partition(b"\0")[0] for piece in pieces)
        else:
            samples = (np.frombuffer(piece, self._stored) for piece in pieces)
            # Only rows that count as ragged are copied out of the map later.
            values = objects(map(np.copy, samples) if self.element is None else samples)
        return values.reshape(len(rows), *self.shape[1:]).view(self.dtype)

    def shapes(self) -> Rows:
        if self.element is None:
            return super().shapes()
        descriptors = self.inputs[0]
        lengths = [descriptors[as_rows(block)]["length"] for block in descriptors.blocks()]
        return np.concatenate(lengths, dtype=np.int64)[:, None]

    def ranges(self, selection: Selection | None = None) -> Ranges:
        descriptors = self.inputs[0]
        yield from descriptors.ranges(selection and selection.limited(0))
        for rows in [selection.rows] if selection else map(as_rows, descriptors.blocks()):
            yield self.files[0], *self._collections_under(descriptors[rows].ravel())

    def _collections_under(self, descriptors: Array) -> tuple[Rows, Rows]:
        """The offset and a rough size of each collection, whose true size is in its header."""
        descriptors = descriptors[descriptors["length"] > 0]
        addresses, places = np.unique(descriptors["address"], return_inverse=True)
        needs = descriptors["length"] * float(self._width) + _OBJECT.size + 8
        sizes = np.bincount(places, needs).astype(np.int64) + _COLLECTION.size
        starts = np.clip(addresses + self._base, 0, self.files[0].size - 1)
        return starts, np.minimum(
            np.maximum(sizes, _SMALLEST_COLLECTION), self.files[0].size - starts
        )

    def _offset(self, address: int, number: int, size: int) -> int:
        heap = self._heaps.get(address)
        if heap is None:
            heap = self._heaps[address] = self._listed(address + self._base)
        if heap[2 * number + 1] != size:
            raise ValueError("its length is not that of its data in the heap")
        return heap[2 * number]

    def _listed(self, start: int) -> array.array[int]:
        file = self.files[0]

        def piece(size: int) -> Any:
            if not 0 < start <= file.size - size:
                raise ValueError("its data lies outside the file")
            return next(iter(file.pieces(np.array([start]), np.array([size]))))

        mark, version, size = _COLLECTION.unpack(piece(_COLLECTION.size))
        if (mark, version) != (b"GCOL", 1):
            raise ValueError("its data is not in the heap")
        collection, heap, at = piece(size), array.array("q"), _COLLECTION.size
        while at + _OBJECT.size <= size:
            number, length = _OBJECT.unpack_from(collection, at)
            at += _OBJECT.size
            if number == 0 or at + length > size:  # the free space, which comes last
                break
            heap.frombytes(bytes(16 * max(0, number + 1 - len(heap) // 2)))
            heap[2 * number], heap[2 * number + 1] = start + at, length
            at += -(-length // 8) * 8
        return heap
