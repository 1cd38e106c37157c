"""The records of datasets and groups, and what can be told from a dataset's HDF5 type."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import h5py
import numpy as np
from h5py import h5t, h5z

from keras_h5seq import machine
from keras_h5seq.index.chunk_index import ChunkIndex
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.names import shortened
from keras_h5seq.properties import cached_property
from keras_h5seq.rows import ceil_div

T = TypeVar("T")

# How a variable-length row is stored: its length, and where it lies in the global heap.
DESCRIPTOR = np.dtype([("length", "<u4"), ("address", "<i8"), ("number", "<u4")])


class Filter(NamedTuple):
    number: int
    name: str
    options: tuple[int, ...]


class VirtualSource(NamedTuple):
    """What one mapping of a virtual dataset leads to.

    Attributes:
        rows: The virtual rows that are exactly this whole dataset, if that is how it is mapped.
    """

    mapping: int
    dataset: Dataset
    rows: range | None


@dataclasses.dataclass(frozen=True)
class Group:
    """An HDF5 group, with those of its attributes that a convention gives meaning to."""

    key: str
    origin: File
    attrs: Mapping[str, Any]

    @property
    def label(self) -> str:
        return label_of(self.key, self.origin.path)


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """All that a reader needs to know of an HDF5 dataset. It holds no handle.

    Attributes:
        origin: The file in which `key` leads to the dataset, perhaps through links.
        file: The file with the bytes, which a link may have led to.
        extent: Its shape as HDF5 has it.
        datatype: Its type, as HDF5 encodes that.
        attrs: Those of its attributes that a convention gives meaning to.
        offset: Where a contiguous dataset starts, if it was written.
        index: Where the chunks lie, if HDF5's account of that can be trusted.
        base: What the addresses of variable-length rows count from; None if they are unusual.
        raw_files: The plain files that hold a dataset with external storage.
    """

    key: str
    origin: File
    file: File
    extent: tuple[int, ...]
    datatype: bytes
    layout: int
    chunks: tuple[int, ...] | None
    filters: tuple[Filter, ...]
    attrs: Mapping[str, Any]
    offset: int | None = None
    index: ChunkIndex | None = None
    base: int | None = None
    sources: tuple[VirtualSource, ...] = ()
    raw_files: tuple[File, ...] = ()

    @property
    def label(self) -> str:
        return label_of(self.key, self.origin.path)

    @property
    def files(self) -> list[File]:
        """The files that hold its values, through links and virtual mappings too."""
        mapped = [file for source in self.sources for file in source.dataset.files]
        return [self.file, *self.raw_files, *mapped]

    @property
    def rank(self) -> int:
        return len(self.extent)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.datatype).base

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """As NumPy sees it: an HDF5 array type adds axes. A scalar has one row."""
        return (*(self.extent or (1,)), *dtype_of(self.datatype).shape)

    @property
    def chunk(self) -> tuple[int, ...]:
        """The shape of a chunk, as long as `shape`."""
        assert self.chunks is not None
        return (*self.chunks, *self.shape[self.rank :])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def chunk_bytes(self) -> int:
        if not self.chunks:
            return 0
        return math.prod(self.chunk) * self.dtype.itemsize

    @property
    def grid(self) -> tuple[int, ...]:
        """How many chunks lie along each axis."""
        return tuple(map(ceil_div, self.shape, self.chunk))

    @property
    def used_filters(self) -> list[Filter]:
        """The filters that some chunk went through. All may have skipped an optional one."""
        skipped = 0
        if self.index and self.filters:
            skipped = int(np.bitwise_and.reduce(self.index.masks))
        return [step for bit, step in enumerate(self.filters) if not (skipped >> bit) & 1]

    def cost(self, axis: int) -> float:
        """The bytes in all the chunks that one row along `axis` passes through."""
        if not self.chunks:
            return 0
        chunks_under_row = math.prod(axis_first(self.grid, axis)[1:])
        return self.chunk_bytes * chunks_under_row

    def require_readable(self) -> None:
        """Raise if a filter is not installed, or if one chunk would not fit in memory."""
        for needed in self.used_filters:
            if not h5z.filter_avail(needed.number):
                raise OSError(
                    f"{self.label} is compressed with HDF5 filter {needed.number} "
                    f"({needed.name or 'unnamed'}), which is not installed. Install that plugin "
                    "and point HDF5_PLUGIN_PATH at it, or rewrite the file with gzip in the "
                    "program that made it."
                )
        if self.filters:
            machine.require_memory(
                self.chunk_bytes,
                f"One chunk of {self.label}, shaped {self.chunk},",
                "Rewrite the file with smaller chunks, on a larger machine if need be.",
            )


def label_of(key: str, path: str) -> str:
    return f"{shortened(key)!r} in {path}"


def axis_first(sizes: tuple[T, ...], axis: int) -> tuple[T, ...]:
    return (sizes[axis], *sizes[:axis], *sizes[axis + 1 :])


@functools.lru_cache(maxsize=256)
def dtype_of(datatype: bytes) -> np.dtype[Any]:
    dtype: np.dtype[Any] = h5t.decode(datatype).dtype
    return dtype


def bytes_are_values(datatype: bytes, fields: Collection[str] | None = None) -> bool:
    """Whether viewing the stored bytes as the dtype gives what HDF5's conversion would.

    Padded integers, non-IEEE floats and strings with an end marker do not qualify. Of a record,
    only `fields` need to.
    """
    if fields is not None:
        fields = frozenset(fields)
    return _is_plain(datatype, fields)


@functools.lru_cache(maxsize=256)
def _is_plain(datatype: bytes, fields: frozenset[str] | None) -> bool:
    return is_plain_type(h5t.decode(datatype), dtype_of(datatype), fields)


def is_plain_type(
    datatype: h5t.TypeID, dtype: np.dtype[Any], fields: Collection[str] | None = None
) -> bool:
    """As `bytes_are_values`, for a type that is already decoded."""
    if dtype.hasobject or datatype.get_size() != dtype.itemsize:
        return False
    kind = datatype.get_class()
    if kind == h5t.ARRAY:
        return dtype.subdtype is not None and is_plain_type(datatype.get_super(), dtype.base)
    if kind == h5t.COMPOUND and dtype.names and dtype.fields:
        return all(
            datatype.get_member_offset(i) == dtype.fields[name][1]
            and is_plain_type(datatype.get_member_type(i), dtype[name])
            for i, name in enumerate(dtype.names)
            if fields is None or name in fields
        )
    if kind == h5t.BITFIELD:  # how PyTables stores booleans
        return dtype.itemsize == 1
    try:
        return bool(datatype.equal(h5t.py_create(dtype, logical=True)))
    except HDF5_ERRORS:
        return False


def holds_references(dtype: np.dtype[Any]) -> bool:
    return h5py.check_ref_dtype(dtype.base) is not None
