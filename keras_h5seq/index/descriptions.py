"""What the scan notes of one HDF5 object, as plain data, and the record that is made from that.

A description has two parts. The *form* is JSON text, and is the same for all datasets that differ
only in where they lie. The *location* says where: for a contiguous dataset in the scanned file it
is just the offset, which keeps the manifest of a million datasets small.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from typing import Any, NamedTuple, TypedDict

from keras_h5seq.index import attributes
from keras_h5seq.index.chunks import PlainChunkIndex
from keras_h5seq.index.dataset import Dataset, Filter, Group, VirtualSource, dtype_of, label_of
from keras_h5seq.io.by_path import file_at
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import HDF5_ERRORS

# JSON turns each named tuple here into a list, so readers make it again: `PlainFile(*value)`.


class PlainFile(NamedTuple):
    """Another local file, which a link or a virtual dataset leads to."""

    path: str
    fingerprint: tuple[int, ...]
    writer: int

    @staticmethod
    def of(file: File) -> PlainFile:
        return PlainFile(file.path, file.fingerprint, file.writer)


class PlainSource(NamedTuple):
    """A `VirtualSource`. Its `rows` are a start and a stop.

    `file` is None in a remote or archived file, whose sources all lie in that file itself.
    """

    mapping: int
    file: PlainFile | None
    key: str
    form: str
    location: Location
    rows: tuple[int, int] | None


class LocationDetails(TypedDict, total=False):
    """Where a dataset lies, if an offset is not enough. `Dataset` explains each part."""

    file: PlainFile
    offset: int
    base: int | None
    index: PlainChunkIndex
    sources: list[PlainSource]
    raw_files: list[PlainFile]


Location = int | LocationDetails


class _ParsedForm(NamedTuple):
    """`kind` is "dataset", "group" or "type". Only a dataset has more than attributes."""

    kind: str
    attrs: dict[str, Any]
    extent: tuple[int, ...] | None = None
    datatype: bytes = b""
    layout: int = 0
    chunks: tuple[int, ...] | None = None
    filters: tuple[Filter, ...] = ()


def other_form(kind: str, attrs: dict[str, Any]) -> str:
    """The form of a group or a named type."""
    return json.dumps([kind, attrs])


@functools.lru_cache(maxsize=4096)
def dataset_form(
    attrs_json: str,
    extent: tuple[int, ...] | None,
    datatype: bytes,
    layout: int,
    chunks: tuple[int, ...] | None = None,
    filters: tuple[Filter, ...] = (),
) -> str:
    attrs = json.loads(attrs_json)
    return json.dumps(["dataset", attrs, extent, datatype.hex(), layout, chunks, filters])


@functools.lru_cache(maxsize=4096)
def _parse(form: str) -> _ParsedForm:
    kind, plain_attrs, *rest = json.loads(form)
    attrs = {name: attributes.value_of(value) for name, value in plain_attrs.items()}
    if kind != "dataset":
        return _ParsedForm(kind, attrs)
    extent, datatype, layout, chunks, filters = rest
    return _ParsedForm(
        kind,
        attrs,
        _as_shape(extent),
        bytes.fromhex(datatype),
        layout,
        _as_shape(chunks),
        tuple(Filter(number, name, tuple(options)) for number, name, options in filters),
    )


def _as_shape(sizes: list[int] | None) -> tuple[int, ...] | None:
    if sizes is None:
        return None
    return tuple(sizes)


def is_self_contained(location: Location) -> bool:
    """True if a dataset's location depends on no other file, so that it may be cached."""
    return isinstance(location, int) or not location.keys() & {"file", "raw_files", "sources"}


def record_of(origin: File, key: str, form: str, location: Location) -> Dataset | Group:
    """The record of the object at `key` in `origin`. Raises if that object can hold no data."""
    parsed = _parse(form)
    if parsed.kind == "group":
        return Group(key, origin, parsed.attrs)
    _require_data(parsed, key, origin)
    assert parsed.extent is not None
    if isinstance(location, int):
        location = {"offset": location}

    # A member of an archive is read from the archive itself, at addresses that are further on.
    holder, file_start = origin.location()
    if "file" in location:
        holder = _linked_file(location["file"], origin)
    dataset = Dataset(
        key=key,
        origin=origin,
        file=holder,
        extent=parsed.extent,
        datatype=parsed.datatype,
        layout=parsed.layout,
        chunks=parsed.chunks,
        filters=parsed.filters,
        attrs=parsed.attrs,
        offset=_shifted(location.get("offset"), file_start),
        base=_shifted(location.get("base"), file_start),
        sources=tuple(_virtual_source(plain, origin) for plain in location.get("sources", ())),
        raw_files=tuple(_linked_file(plain, origin) for plain in location.get("raw_files", ())),
    )
    if "index" not in location:
        return dataset
    index = PlainChunkIndex(*location["index"]).parsed(dataset.grid, file_start)
    return dataclasses.replace(dataset, index=index)


def _require_data(form: _ParsedForm, key: str, origin: File) -> None:
    label = functools.partial(label_of, key, origin.path)
    if form.kind == "type":
        raise TypeError(f"{label()} is a named type, which holds no data. Name a dataset.")
    if form.extent is None:
        raise ValueError(
            f"{label()} has a null dataspace: it is a placeholder that holds no data. Name another "
            "dataset."
        )
    try:
        dtype_of(form.datatype)
    except HDF5_ERRORS as error:
        raise TypeError(
            f"{label()} has an HDF5 type that NumPy cannot hold ({error}). Save it as a standard "
            "integer or float type in the program that made it."
        ) from error


def _shifted(offset: int | None, file_start: int) -> int | None:
    if offset is None:
        return None
    return offset + file_start


def _linked_file(plain: PlainFile, origin: File) -> File:
    path, fingerprint, writer = plain
    return file_at(path, origin.locking, tuple(fingerprint), writer, origin.cache)


def _virtual_source(plain: PlainSource, origin: File) -> VirtualSource:
    source = PlainSource(*plain)
    file = _linked_file(source.file, origin) if source.file else origin
    dataset = record_of(file, source.key, source.form, source.location)
    assert isinstance(dataset, Dataset)
    rows = range(*source.rows) if source.rows else None
    return VirtualSource(source.mapping, dataset, rows)
