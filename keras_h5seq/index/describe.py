"""Looking at the objects of an open file, and describing each as plain data."""

from __future__ import annotations

import json
import math
from collections.abc import Hashable
from typing import NamedTuple

import h5py
from h5py import h5d, h5g, h5i, h5p, h5t

from keras_h5seq.index import attributes, chunks, virtual
from keras_h5seq.index.dataset import DESCRIPTOR, Filter, label_of
from keras_h5seq.index.descriptions import (
    Location,
    LocationDetails,
    PlainFile,
    PlainSource,
    dataset_form,
    other_form,
)
from keras_h5seq.index.tree import ObjectID, Tree
from keras_h5seq.io.by_path import file_of
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.names import decoded

_MOST_NESTED_SOURCES = 16


class Description(NamedTuple):
    """`identity` is equal for the same object under any of its names."""

    form: str
    location: Location
    identity: Hashable


class Describer:
    """Describes the objects of one open file. `depth` counts the virtual datasets that led here."""

    def __init__(self, tree: Tree, depth: int = 0) -> None:
        self._tree = tree
        self._depth = depth
        self._file_number = h5g.get_objinfo(tree.id).fileno
        self._has_user_block = bool(tree.id.get_create_plist().get_userblock())

    def describe(self, identifier: ObjectID, key: str) -> Description:
        status = h5g.get_objinfo(identifier)
        file = self._tree.file
        if status.fileno != self._file_number:  # an external link led to another file
            file = file_of(identifier, file.locking, file.cache)
        identity = (file.path, status.objno)
        details: LocationDetails = {}
        if file is not self._tree.file:
            details["file"] = PlainFile.of(file)
        attrs = attributes.attrs_of(identifier)
        if isinstance(identifier, h5g.GroupID):
            return Description(other_form("group", attrs), details, identity)
        if not isinstance(identifier, h5d.DatasetID):
            return Description(other_form("type", attrs), details, identity)
        attrs_json = json.dumps(attrs) if attrs else "{}"
        form, location = self._describe_dataset(identifier, key, file, attrs_json, details)
        return Description(form, location, identity)

    def _describe_dataset(
        self, dataset: h5d.DatasetID, key: str, file: File, attrs: str, details: LocationDetails
    ) -> tuple[str, Location]:
        datatype = dataset.get_type()
        offset = dataset.get_offset()
        # Behind a user block, a dataset that was never written still reports an offset.
        may_have_user_block = self._has_user_block or "file" in details
        if may_have_user_block and not dataset.get_storage_size():
            offset = None
        is_vlen = _is_vlen(datatype)
        if is_vlen:
            details["base"] = _heap_base(dataset)
        if offset is not None:
            form = dataset_form(attrs, dataset.shape, datatype.encode(), h5d.CONTIGUOUS)
            if not details:
                return form, offset
            details["offset"] = offset
            return form, details

        properties = dataset.get_create_plist()
        layout = properties.get_layout()
        chunk = None
        filters: tuple[Filter, ...] = ()
        if layout == h5d.CHUNKED:
            chunk = properties.get_chunk()
            filters = filters_of(properties)
            item_bytes = DESCRIPTOR.itemsize if is_vlen else datatype.get_size()
            if _has_dtype(datatype):
                chunk_bytes = math.prod(chunk) * item_bytes
                if index := chunks.list_chunks(dataset, file, chunk, chunk_bytes, bool(filters)):
                    details["index"] = index
        elif layout == h5d.VIRTUAL or properties.get_external_count():
            label = label_of(key, self._tree.path)
            details.update(self._other_files(h5py.Dataset(dataset), label, file))
        form = dataset_form(attrs, dataset.shape, datatype.encode(), layout, chunk, filters)
        return form, details

    def _other_files(self, dataset: h5py.Dataset, label: str, file: File) -> LocationDetails:
        """Where a virtual dataset, or one with external storage, keeps its data."""
        if not dataset.is_virtual:
            if file.is_confined:
                raise virtual.leads_to_other_files(label)
            raw_files = virtual.raw_files_of(dataset, label, file)
            return {"raw_files": list(map(PlainFile.of, raw_files))}
        if self._depth >= _MOST_NESTED_SOURCES:
            raise ValueError(
                f"{label} is one of over {_MOST_NESTED_SOURCES} virtual datasets that each lead to "
                "the next, or back to themselves. Build it again from the real sources."
            )
        sources = []
        for mapping, tree, key, rows in virtual.sources_of(dataset, label, file, self._tree):
            form, location, _ = Describer(tree, self._depth + 1).describe(tree.open(key), key)
            source_file = None if file.is_confined else PlainFile.of(tree.file)
            sources.append(PlainSource(mapping, source_file, key, form, location, rows))
        return {"sources": sources}


def filters_of(properties: h5p.PropDCID) -> tuple[Filter, ...]:
    filters = []
    for position in range(properties.get_nfilters()):
        number, _, options, name = properties.get_filter(position)
        filters.append(Filter(number, decoded(name), options))
    return tuple(filters)


def _is_vlen(datatype: h5t.TypeID) -> bool:
    kind = datatype.get_class()
    return bool(kind == h5t.VLEN or (kind == h5t.STRING and datatype.is_variable_str()))


def _heap_base(dataset: h5d.DatasetID) -> int | None:
    """What the addresses of variable-length rows count from; None if they are not 8 bytes wide."""
    properties = h5i.get_file_id(dataset).get_create_plist()
    if properties.get_sizes() != (8, 8):
        return None
    return int(properties.get_userblock())


def _has_dtype(datatype: h5t.TypeID) -> bool:
    try:
        return datatype.dtype is not None
    except HDF5_ERRORS:
        return False
