"""Listing a file's datasets, and what a shuffled read of each would cost."""

from __future__ import annotations

import collections
import dataclasses
import fnmatch
import glob
import hashlib
import os
import re
from typing import Any

import h5py

from keras_h5seq import H5Array
from keras_h5seq.array import packing
from keras_h5seq.array.frames import describe_frame
from keras_h5seq.array.keys import refuse_keras_model, walk
from keras_h5seq.array.pairing import marks_of
from keras_h5seq.storage.cache import COSTLY, waste_of
from keras_h5seq.storage.opening import HDF5_ERRORS, open_hdf5
from keras_h5seq.storage.stored import filters_of

# So many names that differ only in their numbers become one row; so many of any kind, likewise.
_NUMBERED, _CROWD = 8, 100


@dataclasses.dataclass
class Entry:
    """A dataset or pandas frame; or `count` like-named ones, described by the first.

    Attributes:
        name: A glob if `count` is more than 1.
        family: Equal for entries whose datasets pair up by name.
        shape: None where there is none, or none that can be read.
        is_uniform: Whether all `count` have that shape.
        fields: The numeric columns of a record or a frame.
        decode_ratio: How many times its size one shuffled row takes to decode; 0 if read in place.
        problem: Why it cannot be read.
    """

    name: str
    count: int = 1
    family: str = ""
    shape: tuple[int, ...] | None = None
    is_uniform: bool = True
    dtype: str = ""
    is_numeric: bool = False
    chunks: tuple[int, ...] | None = None
    filters: list[str] = dataclasses.field(default_factory=list)
    fields: list[Any] = dataclasses.field(default_factory=list)
    is_packed: bool = False
    is_coordinate: bool = False
    decode_ratio: float | None = None
    problem: str | None = None

    @property
    def is_costly(self) -> bool:
        return (self.decode_ratio or 0) >= COSTLY


@dataclasses.dataclass
class Survey:
    path: str
    size: int
    is_matlab: bool
    datasets: list[Entry]
    problem: str | None = None


def message_of(error: BaseException) -> str:
    """`str` would put a KeyError's message in quotes."""
    return str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)


def survey(path: str, locking: bool | None) -> Survey:
    """Raises only if the file cannot be opened."""
    problem = None
    with open_hdf5(path, locking) as root:
        try:
            refuse_keras_model(root, path)
        except ValueError as error:
            problem = str(error)
        forms = {name: _form_of(node) for name, node in walk(root)}
        entries = []
        for pattern, names in _folded(forms).items():
            entry = Entry(pattern, len(names), _family_of(names))
            entry.is_uniform = len({forms[name] for name in names}) == 1
            _fill_in(entry, root, path, names[0], locking, is_data=problem is None)
            entries.append(entry)
    with open(path, "rb") as stream:
        is_matlab = stream.read(6) == b"MATLAB"
    return Survey(path, os.path.getsize(path), is_matlab, entries, problem)


def _family_of(names: list[str]) -> str:
    marks = ascii([sorted(mark) for mark in marks_of(names)])
    return hashlib.sha256(marks.encode()).hexdigest()[:8]


def _form_of(node: Any) -> tuple[int, ...] | None:
    return node.shape if isinstance(node, h5py.Dataset) else None


def _folded(forms: dict[str, Any]) -> dict[str, list[str]]:
    """Each row's name or glob, and the names it stands for."""
    children = collections.defaultdict(set)
    for name in forms:
        parts = name.split("/")
        for depth, part in enumerate(parts):
            children["/".join(parts[:depth])].add(part)

    globs = {}
    for parent, names in children.items():
        kinds = {name: re.sub(r"\d+", "*", glob.escape(name)) for name in names}
        counts = collections.Counter(kinds.values())
        for kind in [kind for kind, count in counts.items() if count >= _NUMBERED]:
            if len(fnmatch.filter(names, kind)) > counts[kind]:  # 'x*' would take in 'x_mean' too
                exact = kind.replace("[*]", "\0").replace("*", "[0-9]*").replace("\0", "[*]")
                kinds = {name: exact if each == kind else each for name, each in kinds.items()}
        counts = collections.Counter(kinds.values())
        for name, kind in kinds.items():
            if len(counts) >= _CROWD:
                globs[parent, name] = "*"
            elif counts[kind] >= _NUMBERED:
                globs[parent, name] = kind

    rows = collections.defaultdict(list)
    for name in forms:
        parts = name.split("/")
        places = [("/".join(parts[:depth]), part) for depth, part in enumerate(parts)]
        rows["/".join(globs.get(place, glob.escape(place[1])) for place in places)].append(name)
    return {(names[0] if len(names) == 1 else pattern): names for pattern, names in rows.items()}


def _fill_in(
    entry: Entry, root: h5py.File, path: str, key: str, locking: bool | None, is_data: bool
) -> None:
    try:
        node = root.get(key.encode(errors="surrogateescape"))
        if isinstance(node, h5py.Dataset):
            _describe_dataset(entry, node)
        elif node is not None:
            _describe_frame(entry, node, f"{key!r} in {path}")
    except HDF5_ERRORS:
        pass  # opening it, next, gives the reason in plain words
    if not is_data:
        return
    try:
        fields = entry.fields or None
        stack = entry.shape == ()
        array = H5Array(
            path, key, fields=fields, stack=stack, unpack=False, cache=False, locking=locking
        )
    except HDF5_ERRORS as error:
        entry.problem = message_of(error)
        return
    entry.is_numeric = array.dtype.kind in "biufc" and 0 not in array.shape
    entry.decode_ratio = round(waste_of(array._store.contents.reader), 1)


def _describe_dataset(entry: Entry, dataset: h5py.Dataset) -> None:
    entry.shape, entry.chunks = dataset.shape, dataset.chunks
    listed = filters_of(dataset.id.get_create_plist())
    names = [re.split(r"[;:,]", each.name)[0] or str(each.number) for each in listed]
    entry.filters = ["gzip" if name == "deflate" else name for name in names]
    entry.filters += ["virtual"] * dataset.is_virtual
    dtype = dataset.dtype
    if dtype.names:
        entry.dtype = f"record of {len(dtype.names)}"
        entry.fields = [name for name in dtype.names if dtype[name].base.kind in "biuf"]
    elif h5py.check_string_dtype(dtype):
        entry.dtype = "string"
    else:
        element = h5py.check_vlen_dtype(dtype)
        entry.dtype = str(dtype) if element is None else f"ragged {element}"
    entry.is_packed, entry.is_coordinate = packing.is_packed(dataset), dataset.is_scale


def _describe_frame(entry: Entry, group: h5py.Group, label: str) -> None:
    frame = describe_frame(group, label)
    stored = [group[block.dataset] for _, block, _ in frame.columns if not block.is_pickled]
    if stored:
        _describe_dataset(entry, stored[0])
    entry.shape, entry.dtype = (frame.num_rows, len(frame.columns)), "pandas frame"
    entry.fields = [
        name
        for name, block, _ in frame.columns
        if not block.is_pickled and block.dtype_from(group[block.dataset].dtype).kind in "biuf"
    ]
