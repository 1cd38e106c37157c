"""Reading bitfields, which is how PyTables, and so pandas, stores booleans.

From version 3.12, PyTables declares that only one bit of each byte counts. h5py has no conversion
for such a type. HDF5 can widen it to a bitfield of a whole byte, so these functions ask for that.
"""

from __future__ import annotations

from types import EllipsisType
from typing import Any

import h5py
import numpy as np
from h5py import h5s, h5t

from keras_h5seq.rows import Box


def has_bitfields(datatype: h5t.TypeID) -> bool:
    return bool(datatype.detect_class(h5t.BITFIELD))


def read_box(dataset: h5py.Dataset, box: Box | EllipsisType = ()) -> Any:
    """`dataset[box]`, for a dataset of any type. The slices of `box` have no step."""
    datatype = dataset.id.get_type()
    if not has_bitfields(datatype):
        return dataset[box]

    if isinstance(box, EllipsisType):
        box = ()
    other_axes = (slice(None),) * (dataset.ndim - len(box))
    cuts = zip(box + other_axes, dataset.shape, strict=True)
    spans = [range(length)[cut] for cut, length in cuts]
    size = tuple(map(len, spans))
    file_space = dataset.id.get_space()
    if spans:  # a scalar has no axes to select along
        file_space.select_hyperslab(tuple(span.start for span in spans), size)
    values = np.zeros(size, dataset.dtype)
    dataset.id.read(h5s.create_simple(size), file_space, values, mtype=_memory_type(datatype))
    return values[()]


def read_attribute(node: h5py.HLObject, name: str) -> Any:
    """`node.attrs.get(name)`, for an attribute of any type."""
    if name not in node.attrs:
        return None
    attribute = node.attrs.get_id(name)
    datatype = attribute.get_type()
    if not has_bitfields(datatype):
        return node.attrs[name]
    values = np.zeros(attribute.shape, attribute.dtype)
    attribute.read(values, mtype=_memory_type(datatype))
    return values[()]


def _memory_type(datatype: h5t.TypeID) -> h5t.TypeID:
    """The type that h5py would read `datatype` as, but with its bytes of bits left as bitfields."""
    dtype = datatype.dtype
    kind = datatype.get_class()
    if kind == h5t.BITFIELD and dtype.itemsize == 1:
        return h5t.STD_B8LE
    if kind == h5t.ARRAY:
        return h5t.array_create(_memory_type(datatype.get_super()), dtype.shape)
    if kind == h5t.COMPOUND and dtype.names:
        record = h5t.create(h5t.COMPOUND, dtype.itemsize)
        for number, name in enumerate(dtype.names):
            member = _memory_type(datatype.get_member_type(number))
            offset = dtype.fields[name][1]
            record.insert(datatype.get_member_name(number), offset, member)
        return record
    return h5t.py_create(dtype)
