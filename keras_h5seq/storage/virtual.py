"""Finding the sources of virtual datasets, since HDF5 reads a missing one as zeros."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator

import h5py
import numpy as np
from h5py import h5s

from keras_h5seq.storage.files import file_of
from keras_h5seq.storage.opening import HDF5_ERRORS, open_hdf5
from keras_h5seq.storage.stored import Address, Stored, describe


@dataclasses.dataclass(frozen=True)
class Source:
    """One source, open only until the next is asked for.

    Attributes:
        rows: The virtual rows that are exactly this whole dataset, if that is how it is mapped.
    """

    dataset: h5py.Dataset
    stored: Stored
    rows: range | None


def sources_of(dataset: h5py.Dataset, virtual: Stored) -> Iterator[Source]:
    properties = dataset.id.get_create_plist()
    for mapping in range(properties.get_virtual_count()):
        target = properties.get_virtual_vspace(mapping)
        if not _is_unlimited(target) and target.get_select_npoints() == 0:
            continue
        names = properties.get_virtual_filename(mapping), properties.get_virtual_dsetname(mapping)
        blocks = _block_count(target, virtual) if "%b" in "".join(names) else 1
        for block in range(blocks):
            name, key = (_expanded(pattern, block) for pattern in names)
            path = _locate(name, virtual)
            with open_hdf5(path, virtual.file.locking) as root:
                try:
                    source = root[key]
                except HDF5_ERRORS:
                    source = None
                if not isinstance(source, h5py.Dataset):
                    raise _missing(virtual, f"{key!r} in {path}")
                label = f"{key!r} in {path} (a source of {virtual.label})"
                stored = describe(source, Address(file_of(root, virtual.file.locking), key))
                rows = None
                if not _is_unlimited(target):
                    picked = properties.get_virtual_srcspace(mapping)
                    _require_filled(target, picked, source, virtual, label)
                    rows = _whole_rows(target, source, virtual)
                yield Source(source, stored, rows)


def _expanded(pattern: str, block: int) -> str:
    return re.sub("%([b%])", lambda match: "%" if match[1] == "%" else str(block), pattern)


def _is_unlimited(space: h5s.SpaceID) -> bool:
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5s.UNLIMITED in (*count, *block)


def _block_count(target: h5s.SpaceID, virtual: Stored) -> int:
    """How many numbered sources (`%b` in a name) lie within the dataset's present extent."""
    if not _is_unlimited(target):
        return 1
    start, stride, count, _ = target.get_regular_hyperslab()
    axis = count.index(h5s.UNLIMITED)
    return len(range(start[axis], virtual.shape[axis], stride[axis]))


def _locate(name: str, virtual: Stored) -> str:
    """Search as HDF5 does."""
    if name == ".":
        return virtual.file.path
    home = os.path.dirname(virtual.file.path)
    candidates = [name] if os.path.isabs(name) else []
    tail = os.path.basename(name) if candidates else name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", home).split(os.pathsep)
    real_home = os.path.dirname(os.path.realpath(virtual.file.path))
    folders = [*filter(None, prefixes), home, os.getcwd(), real_home]
    for path in [*candidates, *(os.path.join(folder, tail) for folder in folders)]:
        if os.path.isfile(path):
            return os.path.abspath(path)
    raise _missing(virtual, f"the file {name}")


def _missing(virtual: Stored, source: str) -> OSError:
    return FileNotFoundError(
        f"{virtual.label} is a virtual dataset, and its source, {source}, is missing. HDF5 would "
        "read zeros in its place. Put the source files beside this one, or set HDF5_VDS_PREFIX to "
        "their folder."
    )


def _require_filled(
    target: h5s.SpaceID, picked: h5s.SpaceID, source: h5py.Dataset, virtual: Stored, label: str
) -> None:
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


def _whole_rows(target: h5s.SpaceID, source: h5py.Dataset, virtual: Stored) -> range | None:
    if virtual.rank == 0 or source.ndim == 0:
        return None
    first, last = target.get_select_bounds()
    rows = range(first[0], last[0] + 1)
    row_shape = virtual.shape[1 : virtual.rank]
    shapes = [(len(rows), *row_shape), *([row_shape] if len(rows) == 1 else [])]
    is_whole = source.shape in shapes and source.size == target.get_select_npoints()
    return rows if is_whole else None
