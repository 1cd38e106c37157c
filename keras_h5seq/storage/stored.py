"""What h5py says about one dataset, and the refusal of those that no reader can serve."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5t, h5z

from keras_h5seq import machine
from keras_h5seq.storage.files import File, file_of
from keras_h5seq.storage.opening import HDF5_ERRORS


@dataclasses.dataclass(frozen=True)
class Filter:
    number: int
    name: str
    options: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Address:
    """How an object was reached. Behind links, its own `name` may be another object's."""

    file: File
    key: str

    @property
    def label(self) -> str:
        return f"{self.key!r} in {self.file.path}"


@dataclasses.dataclass(frozen=True)
class Stored:
    """A dataset's description. It holds no handle.

    Attributes:
        file: The file with the bytes, which a link may have led to.
        shape: As NumPy sees it: an HDF5 array type adds axes. A scalar has one row.
        rank: How many of those axes are HDF5's own.
        chunks: As long as `shape`.
    """

    address: Address
    file: File
    shape: tuple[int, ...]
    rank: int
    dtype: np.dtype[Any]
    layout: int
    chunks: tuple[int, ...] | None
    filters: tuple[Filter, ...]

    @property
    def label(self) -> str:
        return self.address.label

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize if self.chunks else 0

    @property
    def grid(self) -> tuple[int, ...]:
        """How many chunks lie along each axis."""
        assert self.chunks is not None
        return tuple(-(-size // chunk) for size, chunk in zip(self.shape, self.chunks, strict=True))

    def cost(self, axis: int) -> float:
        """The bytes in all the chunks that one row passes through."""
        if not self.chunks:
            return 0
        return self.chunk_bytes * math.prod(axis_first(self.grid, axis)[1:])


def axis_first(sizes: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (sizes[axis], *sizes[:axis], *sizes[axis + 1 :])


def filters_of(properties: h5py.h5p.PropDCID) -> tuple[Filter, ...]:
    listed = map(properties.get_filter, range(properties.get_nfilters()))
    return tuple(
        Filter(number, name.decode(errors="replace"), options)
        for number, _, options, name in listed
    )


def describe(dataset: h5py.Dataset, address: Address) -> Stored:
    label, extent = address.label, dataset.shape
    if extent is None:
        raise ValueError(
            f"{label} has a null dataspace: it is a placeholder that holds no data. "
            "Name another dataset."
        )
    element = np.empty(0, _dtype_of(dataset, label))
    properties = dataset.id.get_create_plist()
    layout = properties.get_layout()
    is_chunked = layout == h5d.CHUNKED
    stored = Stored(
        address=address,
        file=file_of(dataset, address.file.locking),
        shape=(*(extent or (1,)), *element.shape[1:]),
        rank=len(extent),
        dtype=element.dtype,
        layout=layout,
        chunks=(*properties.get_chunk(), *element.shape[1:]) if is_chunked else None,
        filters=filters_of(properties) if is_chunked else (),
    )
    for needed in stored.filters:
        if not h5z.filter_avail(needed.number):
            raise OSError(
                f"{label} is compressed with HDF5 filter {needed.number} "
                f"({needed.name or 'unnamed'}), which is not installed. Install that plugin and "
                "point HDF5_PLUGIN_PATH at it, or rewrite the file with gzip in the program that "
                "made it."
            )
    if stored.filters:
        machine.require_memory(
            stored.chunk_bytes,
            f"One chunk of {label}, shaped {stored.chunks},",
            "Rewrite the file with smaller chunks, on a larger machine if need be.",
        )
    return stored


def _dtype_of(dataset: h5py.Dataset, label: str) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = dataset.dtype
    except HDF5_ERRORS as error:
        raise TypeError(
            f"{label} has an HDF5 type that NumPy cannot hold ({error}). Save it as a standard "
            "integer or float type in the program that made it."
        ) from error
    if h5py.check_ref_dtype(dtype.base):
        raise TypeError(
            f"{label} holds references to other objects (as a MATLAB cell array does), a type that "
            "NumPy cannot hold as values. Name the datasets they point to, or save the data as "
            "one numeric array."
        )
    return dtype


def bytes_are_values(
    datatype: h5t.TypeID, dtype: np.dtype[Any], fields: Collection[str] | None = None
) -> bool:
    """Whether viewing the stored bytes as `dtype` gives what HDF5's conversion would.

    Padded integers, non-IEEE floats and strings with an end marker do not qualify. Of a record,
    only `fields` need to.
    """
    if dtype.hasobject or datatype.get_size() != dtype.itemsize:
        return False
    kind = datatype.get_class()
    if kind == h5t.ARRAY:
        return dtype.subdtype is not None and bytes_are_values(
            datatype.get_super(), dtype.subdtype[0]
        )
    if kind == h5t.COMPOUND and dtype.names and dtype.fields:
        return all(
            datatype.get_member_offset(i) == dtype.fields[name][1]
            and bytes_are_values(datatype.get_member_type(i), dtype[name])
            for i, name in enumerate(dtype.names)
            if fields is None or name in fields
        )
    if kind == h5t.BITFIELD:  # how PyTables stores booleans
        return dtype.itemsize == 1
    try:
        return bool(datatype.equal(h5t.py_create(dtype, logical=True)))
    except HDF5_ERRORS:
        return False
