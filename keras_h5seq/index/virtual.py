"""Finding the files behind virtual and external datasets: HDF5 reads a missing one as zeros."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

import h5py
import numpy as np
from h5py import h5p, h5s

from keras_h5seq.index.tree import Tree
from keras_h5seq.io.by_path import file_at, file_of
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import open_hdf5


def sources_of(
    dataset: h5py.Dataset, label: str, file: File, home: Tree
) -> Iterator[tuple[int, Tree, str, tuple[int, int] | None]]:
    """For each source of a virtual dataset: its mapping's number, its file, its key and its rows.

    Each file is open only until the next is asked for. The rows are as in `VirtualSource`. If
    `file` is remote or in an archive, it is open as `home`, and all sources must lie in it.
    """
    properties = dataset.id.get_create_plist()
    for mapping in range(properties.get_virtual_count()):
        target = properties.get_virtual_vspace(mapping)
        is_unlimited = _is_unlimited(target)
        if not is_unlimited and target.get_select_npoints() == 0:
            continue
        file_pattern = properties.get_virtual_filename(mapping)
        key_pattern = properties.get_virtual_dsetname(mapping)
        if file.is_confined:
            key = _expanded(key_pattern, block=0)
            if file_pattern != "." or is_unlimited or home.leads_outside(key):
                raise leads_to_other_files(label)
            yield mapping, home, key, _checked_rows(dataset, properties, mapping, home, key, label)
            continue
        block_count = 1
        if is_unlimited and "%b" in file_pattern + key_pattern:
            block_count = _block_count(target, dataset)
        folders = set()
        for block in range(block_count):
            key = _expanded(key_pattern, block)
            path = _locate(_expanded(file_pattern, block), file, label)
            folders.add(os.path.dirname(path))
            if len(folders) > 1:
                raise ValueError(
                    f"The numbered sources of {label} lie in several folders, such as "
                    f"{' and '.join(sorted(folders))}. Put them in one."
                )
            with open_hdf5(path, file.locking) as root:
                tree = Tree(root, file_of(root.id, file.locking, file.cache))
                rows = _checked_rows(dataset, properties, mapping, tree, key, label)
                yield mapping, tree, key, rows


def leads_to_other_files(label: str) -> PermissionError:
    return PermissionError(
        f"{label} keeps its data in other files, and a remote file is never followed to those, nor "
        "is one in an archive. Pass the files that hold the data, or download and unpack them all."
    )


def _checked_rows(
    dataset: h5py.Dataset, properties: h5p.PropDCID, mapping: int, tree: Tree, key: str, label: str
) -> tuple[int, int] | None:
    """The virtual rows that the source at `key` is. Raises if it is missing, or does not fit."""
    source = tree.get(key)
    if not isinstance(source, h5py.Dataset):
        raise _missing(label, f"{key!r} in {tree.path}")
    target = properties.get_virtual_vspace(mapping)
    if _is_unlimited(target):
        return None
    picked = properties.get_virtual_srcspace(mapping)
    _require_filled(target, picked, source, f"{key!r} in {tree.path} (a source of {label})")
    return _whole_rows(target, source, dataset)


def raw_files_of(dataset: h5py.Dataset, label: str, file: File) -> list[File]:
    """The plain files that hold a dataset with external storage."""
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX", "")
    prefix = prefix.replace("${ORIGIN}", os.path.dirname(file.path))
    files: list[File] = []
    remaining = dataset.size * dataset.id.get_type().get_size()
    for name, offset, size in dataset.external:
        if remaining <= 0:
            break
        path = os.path.abspath(os.path.join(prefix, name))
        # HDF5 reads zeros past the end of such a file.
        if not os.path.isfile(path) or os.path.getsize(path) < offset + min(size, remaining):
            raise FileNotFoundError(
                f"{label} keeps its data in the external file {path}, which is missing or cut "
                "short. Restore it, or set HDF5_EXTFILE_PREFIX to its folder."
            )
        files.append(file_at(path, cache=file.cache))
        remaining -= size
    return files


def _expanded(pattern: str, block: int) -> str:
    """A source's name with `%b` replaced by the block's number, and `%%` by `%`."""
    replacements = {"%%": "%", "%b": str(block)}
    return re.sub("%[b%]", lambda match: replacements[match[0]], pattern)


def _is_unlimited(space: h5s.SpaceID) -> bool:
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5s.UNLIMITED in (*count, *block)


def _block_count(target: h5s.SpaceID, virtual: h5py.Dataset) -> int:
    """How many numbered sources (`%b` in a name) lie within the dataset's present extent."""
    start, stride, count, _ = target.get_regular_hyperslab()
    axis = count.index(h5s.UNLIMITED)
    return len(range(start[axis], virtual.shape[axis], stride[axis]))


def _locate(name: str, virtual: File, label: str) -> str:
    """The path of a source file. It is sought where HDF5 looks, and under HDF5_VDS_PREFIX."""
    if name == ".":
        return virtual.path
    home = os.path.dirname(virtual.path)
    real_home = os.path.dirname(os.path.realpath(virtual.path))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", home).split(os.pathsep)
    folders = [*filter(None, prefixes), home, os.getcwd(), real_home]
    if os.path.isabs(name):
        paths = [name, *(os.path.join(folder, os.path.basename(name)) for folder in folders)]
    else:
        paths = [os.path.join(folder, name) for folder in folders]
    for path in paths:
        if os.path.isfile(path):
            return os.path.abspath(path)
    raise _missing(label, f"the file {name}")


def _missing(label: str, source: str) -> OSError:
    return FileNotFoundError(
        f"{label} is a virtual dataset, and its source, {source}, is missing. HDF5 would read "
        "zeros in its place. Put the source files beside this one, or set HDF5_VDS_PREFIX to "
        "their folder."
    )


def _require_filled(
    target: h5s.SpaceID, picked: h5s.SpaceID, source: h5py.Dataset, label: str
) -> None:
    """Raise unless `source` has all the values that its mapping takes from it."""
    if picked.get_select_type() == h5s.SEL_ALL:
        fits = source.size == target.get_select_npoints()
    else:
        last = picked.get_select_bounds()[1]
        fits = len(last) == source.ndim and bool(np.less(last, source.shape).all())
    if not fits:
        raise ValueError(
            f"{label} has shape {source.shape}, which is not what the virtual dataset was built "
            "from, so its rows would be wrong or missing. Build the virtual dataset again."
        )


def _whole_rows(
    target: h5s.SpaceID, source: h5py.Dataset, virtual: h5py.Dataset
) -> tuple[int, int] | None:
    """The start and stop of the virtual rows that are exactly all of `source`, if some are."""
    if virtual.ndim == 0 or source.ndim == 0:
        return None
    first, last = target.get_select_bounds()
    start = first[0]
    stop = last[0] + 1
    row_shape = virtual.shape[1:]
    is_block_of_rows = source.shape == (stop - start, *row_shape)
    is_one_row = stop - start == 1 and source.shape == row_shape
    if (is_block_of_rows or is_one_row) and source.size == target.get_select_npoints():
        return start, stop
    return None
