"""Making HDF5 read a virtual or external dataset from the very files that the scan found.

Left to itself, it looks for them anew by rules of its own, from whatever the working directory is
by then, and reads zeros for a source that it does not find. So it is given a small temporary file
with a dataset of the same mappings, in which every name is absolute.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable

import h5py
from h5py import h5d, h5p

from keras_h5seq.index.dataset import Dataset
from keras_h5seq.io import scratch
from keras_h5seq.io.cache_paths import PREFIX
from keras_h5seq.io.file import File
from keras_h5seq.names import encoded

Opener = Callable[[File], h5py.File]


def needs_resolving(dataset: Dataset) -> bool:
    if dataset.origin.is_confined:  # the scan has found that it names no other file
        return False
    return bool(dataset.sources or dataset.raw_files)


def open_resolved(
    dataset: Dataset, open_file: Opener, open_path: Callable[[str], h5py.File]
) -> h5py.Dataset:
    """Open a stand-in for `dataset`. `open_path` opens the temporary file that holds it."""
    path = os.path.join(tempfile.gettempdir(), scratch.new_name(PREFIX))
    try:
        with h5py.File(path, "x", locking=False) as target:
            name = _add_stand_in(target, dataset, open_file)
        return open_path(path)[name]
    finally:
        scratch.remove(path)


def _add_stand_in(target: h5py.File, dataset: Dataset, open_file: Opener) -> bytes:
    """Add a dataset with the same mappings and absolute names to `target`, and return its name."""
    # Sources that are virtual themselves get stand-ins too.
    stand_ins = {
        source.mapping: _add_stand_in(target, source.dataset, open_file)
        for source in dataset.sources
        if needs_resolving(source.dataset)
    }
    with contextlib.closing(open_file(dataset.origin)) as root:
        original = root[encoded(dataset.key)]
        properties = h5p.create(h5p.DATASET_CREATE)
        space = original.id.get_space()
        if dataset.raw_files:
            _set_raw_files(properties, original, dataset)
            if original.shape:
                space = h5py.h5s.create_simple(original.shape)
        if dataset.sources:
            _set_mappings(properties, original, dataset, stand_ins)
        name = str(len(target)).encode()
        h5d.create(target.id, name, original.id.get_type().copy(), space, properties)
    return name


def _set_raw_files(properties: h5p.PropDCID, original: h5py.Dataset, dataset: Dataset) -> None:
    old = original.id.get_create_plist()
    for number, file in enumerate(dataset.raw_files):
        _, offset, size = old.get_external(number)
        properties.set_external(os.fsencode(file.path), offset, size)
    properties.set_fill_time(h5d.FILL_TIME_NEVER)  # or HDF5 would write to the user's files


def _set_mappings(
    properties: h5p.PropDCID, original: h5py.Dataset, dataset: Dataset, stand_ins: dict[int, bytes]
) -> None:
    old = original.id.get_create_plist()
    properties.set_layout(h5d.VIRTUAL)
    if old.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        properties.set_fill_value(original.dtype.type(original.fillvalue)[...])
    by_mapping = {source.mapping: source.dataset for source in dataset.sources}
    for mapping, source in by_mapping.items():
        old_path = old.get_virtual_filename(mapping)
        old_key = old.get_virtual_dsetname(mapping)
        if "%b" in old_path + old_key:  # numbered sources, all in one folder
            key = encoded(old_key)
            if old_path == ".":
                path = _escaped(dataset.file.path)
            else:
                folder = _escaped(os.path.dirname(source.origin.path))
                path = os.path.join(folder, os.path.basename(old_path))
        elif mapping in stand_ins:
            key = stand_ins[mapping]
            path = "."
        else:
            key = encoded(_escaped(source.key))
            path = _escaped(source.origin.path)
        picked = _with_extent(old.get_virtual_srcspace(mapping), source)
        properties.set_virtual(old.get_virtual_vspace(mapping), os.fsencode(path), key, picked)


def _escaped(name: str) -> str:
    return name.replace("%", "%%")


def _with_extent(space: h5py.h5s.SpaceID, source: Dataset) -> h5py.h5s.SpaceID:
    """`space` with the source's shape, which HDF5 leaves out of a selection of everything."""
    if space.get_select_type() == h5py.h5s.SEL_ALL and source.extent:
        return h5py.h5s.create_simple(source.extent)
    return space
