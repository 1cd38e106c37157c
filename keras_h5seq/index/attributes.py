"""Attributes as plain data, which JSON can hold."""

from __future__ import annotations

import functools
from typing import Any

import h5py
import numpy as np
from h5py import h5a

from keras_h5seq.index.tree import ObjectID, Tree
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.names import decoded, encoded

# The attributes that change what stored values mean. The scan reads them for every object.
CONVENTION_ATTRS = frozenset(
    [
        *(b"scale_factor", b"add_offset", b"_FillValue", b"missing_value", b"_Unsigned", b"units"),
        *(b"CLASS", b"NAME", b"DIMENSION_LIST", b"pandas_type", b"encoding-type"),
        *(b"MATLAB_class", b"MATLAB_empty", b"MATLAB_object_decode", b"MATLAB_sparse"),
        *(b"h5sparse_format", b"keras_h5seq_step_shape"),
    ]
)


def attrs_of(identifier: ObjectID) -> dict[str, Any]:
    """Those of an object's attributes that a convention gives meaning to, as plain data."""
    if not h5a.get_num_attrs(identifier):
        return {}
    names: list[bytes] = []
    h5a.iterate(identifier, names.append)
    return {
        decoded(name): _single_text(_read(identifier, name))
        for name in names
        if name in CONVENTION_ATTRS
    }


def text_of(node: h5py.HLObject, name: str) -> str:
    """The attribute `name` of a dataset or a group; empty unless it is one text."""
    plain = _single_text(_read(node.id, encoded(name)))
    return plain if isinstance(plain, str) else ""


def _single_text(plain: Any) -> Any:
    """An array of one text as that text. netCDF stores any text beyond ASCII in that way."""
    if isinstance(plain, dict) and len(plain.get("texts", ())) == 1:
        return plain["texts"][0]
    return plain


def inherited(tree: Tree, name: str, keys: list[str]) -> list[Any]:
    """For each key, the attribute `name` of its object, or else of the nearest group above it.

    None stands where neither has the attribute.
    """

    def own(key: str) -> Any:
        identifier = tree.open(key or "/")
        if identifier is None or not h5a.exists(identifier, encoded(name)):
            return None
        return _read(identifier, encoded(name))

    of_group = functools.cache(own)

    def nearest(key: str) -> Any:
        value = own(key)
        while value is None and key.strip("/"):
            key = key.rpartition("/")[0]
            value = of_group(key)
        return value

    return [nearest(key) for key in keys]


def _read(identifier: ObjectID, name: bytes) -> Any:
    try:
        if name == b"DIMENSION_LIST":  # references, of which only the presence matters
            return {}
        return _plain(h5py.AttributeManager(h5py.HLObject(identifier))[name])
    except HDF5_ERRORS:
        return {}


def _plain(value: Any) -> str | dict[str, Any]:
    """Text as a `str`, and all else as a dict, which is empty for what is no number and no text."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return decoded(value)
    array = np.asarray(value)
    if array.dtype.kind in "biufc":
        return {"dtype": array.dtype.str, "shape": array.shape, "hex": array.tobytes().hex()}
    if array.ndim and all(isinstance(item, str | bytes) for item in array.flat):
        return {"shape": array.shape, "texts": [_plain(text) for text in array.flat]}
    return {}


def value_of(plain: Any) -> Any:
    """The value of an attribute that was kept as plain data.

    It is a `str`, a NumPy number or array, or None for what is neither text nor numbers.
    """
    if isinstance(plain, str):
        return plain
    if "texts" in plain:
        return np.array(plain["texts"], object).reshape(plain["shape"])
    if "hex" not in plain:
        return None
    values = np.frombuffer(bytes.fromhex(plain["hex"]), plain["dtype"]).reshape(plain["shape"])
    return values.astype(values.dtype.newbyteorder("="))[()]
