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
    return bool(dataset.sources or dataset.raw_files)


def open_resolved(
    dataset: Dataset, opener: Opener, reopen: Callable[[str], h5py.File]
) -> h5py.Dataset:
    path = os.path.join(tempfile.gettempdir(), scratch.new_name(PREFIX))
    try:
        with h5py.File(path, "x", locking=False) as target:
            name = _add(target, dataset, opener)
        return reopen(path)[name]
    finally:
        scratch.remove(path)


def _add(target: h5py.File, dataset: Dataset, opener: Opener) -> bytes:
    inner = {
        source.mapping: _add(target, source.dataset, opener)
        for source in dataset.sources
        if needs_resolving(source.dataset)
    }
    with contextlib.closing(opener(dataset.origin)) as root:
        original = root[encoded(dataset.key)]
        old, new = original.id.get_create_plist(), h5p.create(h5p.DATASET_CREATE)
        for number, file in enumerate(dataset.raw_files):
            new.set_external(os.fsencode(file.path), *old.get_external(number)[1:])
            new.set_fill_time(h5d.FILL_TIME_NEVER)
        if dataset.sources:
            new.set_layout(h5d.VIRTUAL)
            if old.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
                new.set_fill_value(original.dtype.type(original.fillvalue)[...])
        for mapping, source in {each.mapping: each.dataset for each in dataset.sources}.items():
            path, key = os.fsencode(source.origin.path), encoded(source.key)
            path, key = (b".", inner[mapping]) if mapping in inner else (path, key)
            path, key = path.replace(b"%", b"%%"), key.replace(b"%", b"%%")
            names = old.get_virtual_filename(mapping), old.get_virtual_dsetname(mapping)
            if "%b" in "".join(names):  # numbered sources, all in one folder
                folder = os.path.dirname(source.origin.path).replace("%", "%%")
                own = dataset.file.path.replace("%", "%%")
                pattern = (
                    own if names[0] == "." else os.path.join(folder, os.path.basename(names[0]))
                )
                path, key = os.fsencode(pattern), encoded(names[1])
            spaces = old.get_virtual_vspace(mapping), old.get_virtual_srcspace(mapping)
            new.set_virtual(spaces[0], path, key, _with_extent(spaces[1], source))
        name, space = str(len(target)).encode(), original.id.get_space()
        if dataset.raw_files:
            space = h5py.h5s.create_simple(original.shape) if original.shape else space
        h5d.create(target.id, name, original.id.get_type().copy(), space, new)
    return name


def _with_extent(space: h5py.h5s.SpaceID, source: Dataset) -> h5py.h5s.SpaceID:
    """A selection of everything is stored without its shape."""
    is_all = space.get_select_type() == h5py.h5s.SEL_ALL
    return h5py.h5s.create_simple(source.extent) if is_all and source.extent else space
