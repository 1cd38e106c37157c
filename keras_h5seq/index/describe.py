"""What the scan notes of one object, as plain data, and the record that is made from that.

A *form* is JSON text, the same for all datasets that differ only in where they lie. A *place* is
the offset of a contiguous dataset in the scanned file, or a dict for any other case.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import h5py
from h5py import h5d, h5g, h5i

from keras_h5seq.index import attributes, chunks, virtual
from keras_h5seq.index.dataset import DESCRIPTOR, Dataset, Filter, VirtualSource, dtype_of, label_of
from keras_h5seq.index.tree import Tree
from keras_h5seq.io.by_path import file_at, file_of
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import HDF5_ERRORS

_VLEN_CLASSES = (h5py.h5t.VLEN, h5py.h5t.STRING)
_MOST_NESTED_SOURCES = 16


@dataclasses.dataclass(frozen=True)
class Group:
    key: str
    origin: File
    attrs: Mapping[str, Any]

    @property
    def label(self) -> str:
        return label_of(self.key, self.origin.path)


class Describer:
    """Describes the objects of one open file."""

    def __init__(self, tree: Tree, depth: int = 0) -> None:
        self._tree, self._depth = tree, depth
        self._number = h5g.get_objinfo(tree.id).fileno
        self._has_user_block = bool(tree.id.get_create_plist().get_userblock())

    def __call__(self, identifier: Any, key: str) -> tuple[str, Any, Any]:
        """Its form, its place, and what is equal for the same object by any name."""
        status, file = h5g.get_objinfo(identifier), self._tree.file
        if status.fileno != self._number:
            file = file_of(identifier, file.locking, file.cache)
        identity, attrs = (file.path, status.objno), attributes.attrs_of(identifier)
        noted = json.dumps(attrs) if attrs else "{}"
        place: dict[str, Any] = {} if file is self._tree.file else {"file": plain_file(file)}
        if not isinstance(identifier, h5d.DatasetID):
            kind = "group" if isinstance(identifier, h5g.GroupID) else "type"
            return json.dumps([kind, attrs]), place, identity

        datatype, extent, offset = identifier.get_type(), identifier.shape, identifier.get_offset()
        # Behind a user block, a dataset that was never written still reports an offset.
        if (self._has_user_block or place) and not identifier.get_storage_size():
            offset = None
        is_vlen = datatype.get_class() in _VLEN_CLASSES and _is_vlen(datatype)
        if is_vlen:
            properties = h5i.get_file_id(identifier).get_create_plist()
            place["base"] = properties.get_userblock() if properties.get_sizes() == (8, 8) else None
        if offset is not None:
            form = _form(extent, datatype.encode(), h5d.CONTIGUOUS, None, (), noted)
            return form, {**place, "offset": offset} if place else offset, identity

        properties, shape, filters = identifier.get_create_plist(), None, ()
        layout = properties.get_layout()
        if layout == h5d.CHUNKED:
            shape, filters = properties.get_chunk(), filters_of(properties)
            size = math.prod(shape) * (DESCRIPTOR.itemsize if is_vlen else datatype.get_size())
            if _has_dtype(datatype):
                place |= chunks.list_chunks(identifier, file, shape, size, bool(filters))
        elif layout == h5d.VIRTUAL or properties.get_external_count():
            place |= self._elsewhere(h5py.Dataset(identifier), label_of(key, self._tree.path), file)
        return _form(extent, datatype.encode(), layout, shape, filters, noted), place, identity

    def _elsewhere(self, dataset: h5py.Dataset, label: str, file: File) -> dict[str, Any]:
        if file.is_confined:
            raise PermissionError(
                f"{label} keeps its data in other files, and a remote file is never followed to "
                "those, nor is one in an archive. Pass the files that hold the data, or download "
                "and unpack them all."
            )
        if not dataset.is_virtual:
            return {
                "raw": [plain_file(each) for each in virtual.raw_files_of(dataset, label, file)]
            }
        if self._depth >= _MOST_NESTED_SOURCES:
            raise ValueError(
                f"{label} is one of over {_MOST_NESTED_SOURCES} virtual datasets that each lead to "
                "the next, or back to themselves. Build it again from the real sources."
            )
        sources = []
        for mapping, tree, key, rows in virtual.sources_of(dataset, label, file):
            form, place, _ = Describer(tree, self._depth + 1)(tree.open(key), key)
            sources.append([mapping, plain_file(tree.file), key, form, place, rows])
        return {"sources": sources}


def filters_of(properties: Any) -> tuple[Any, ...]:
    listed = map(properties.get_filter, range(properties.get_nfilters()))
    return tuple(
        Filter(number, name.decode(errors="replace"), options)
        for number, _, options, name in listed
    )


def plain_file(file: File) -> list[Any]:
    return [file.path, file.fingerprint, file.writer]


def is_self_contained(place: Any) -> bool:
    """Whether it holds whatever the other files, the working directory and the environment."""
    return not isinstance(place, dict) or not place.keys() & {"file", "raw", "sources"}


def _is_vlen(datatype: Any) -> bool:
    return datatype.get_class() == h5py.h5t.VLEN or bool(datatype.is_variable_str())


def _has_dtype(datatype: Any) -> bool:
    try:
        return datatype.dtype is not None
    except HDF5_ERRORS:
        return False


@functools.lru_cache(maxsize=4096)
def _form(extent: Any, datatype: bytes, layout: int, shape: Any, filters: Any, attrs: str) -> str:
    return json.dumps(
        ["dataset", json.loads(attrs), extent, datatype.hex(), layout, shape, filters]
    )


@functools.lru_cache(maxsize=4096)
def _parsed(form: str) -> tuple[Any, ...]:
    kind, attrs, *rest = json.loads(form)
    attrs = {name: attributes.value_of(value) for name, value in attrs.items()}
    if kind != "dataset":
        return kind, attrs
    extent, datatype, layout, shape, filters = rest
    steps = tuple(Filter(number, name, tuple(options)) for number, name, options in filters)
    extent, shape = (None if each is None else tuple(each) for each in (extent, shape))
    return kind, attrs, extent, bytes.fromhex(datatype), layout, shape, steps


def record_of(origin: File, key: str, form: str, place: Any) -> Dataset | Group:
    """Raises for an object that can hold no data."""
    kind, attrs, *rest = _parsed(form)
    if kind == "group":
        return Group(key, origin, attrs)
    label = functools.partial(label_of, key, origin.path)
    if kind == "type":
        raise TypeError(f"{label()} is a named type, which holds no data. Name a dataset.")
    extent, datatype, layout, shape, filters = rest
    if extent is None:
        raise ValueError(
            f"{label()} has a null dataspace: it is a placeholder that holds no data. Name another "
            "dataset."
        )
    try:
        dtype_of(datatype)
    except HDF5_ERRORS as error:
        raise TypeError(
            f"{label()} has an HDF5 type that NumPy cannot hold ({error}). Save it as a standard "
            "integer or float type in the program that made it."
        ) from error
    # A member of an archive is read from the archive itself, at addresses that are further on.
    holder, start = origin.location()
    if not isinstance(place, dict):
        return Dataset(
            key, origin, holder, extent, datatype, layout, shape, filters, attrs, place + start
        )
    offset, base = (None if place.get(n) is None else place[n] + start for n in ("offset", "base"))

    def file_from(plain: list[Any]) -> File:
        return file_at(plain[0], origin.locking, tuple(plain[1]), plain[2], origin.cache)

    def source_from(
        mapping: int, file: Any, key: str, form: str, place: Any, rows: Any
    ) -> VirtualSource:
        dataset = record_of(file_from(file), key, form, place)
        assert isinstance(dataset, Dataset)
        return VirtualSource(mapping, dataset, rows and range(*rows))

    dataset = Dataset(
        *(key, origin, file_from(place["file"]) if "file" in place else holder),
        *(extent, datatype, layout, shape, filters, attrs, offset),
        base=base,
        sources=tuple(source_from(*each) for each in place.get("sources", ())),
        raw_files=tuple(map(file_from, place.get("raw", ()))),
    )
    if "table" not in place:
        return dataset
    return dataclasses.replace(dataset, index=chunks.index_from(place, dataset.grid, start))
