"""The one `File` that all readers of a path share."""

from __future__ import annotations

import contextlib
import os

import h5py

from keras_h5seq import machine, system
from keras_h5seq.io.cache_paths import CacheSetting
from keras_h5seq.io.local import LocalFile
from keras_h5seq.io.mounted import ANY_INODE, MountedFile

# By the number of a device: whether it is a network mount.
_is_mounted: dict[int, bool] = {}


def file_at(
    path: str,
    locking: bool | None = None,
    fingerprint: tuple[int, ...] | None = None,
    writer: int = 0,
    cache: CacheSetting = "auto",
) -> LocalFile:
    """The file at `path`, as it is now or as `fingerprint` says it was.

    `cache` says where the mirror goes, if the file is on a network mount.
    """
    fingerprint = fingerprint or _fingerprint_at(path)
    if fingerprint[0] == ANY_INODE:
        return MountedFile.shared(path, locking, fingerprint, writer, cache)
    return LocalFile.shared(path, locking, fingerprint, writer, "auto")


def file_of(identifier: h5py.h5d.DatasetID, locking: bool | None, cache: CacheSetting) -> LocalFile:
    """The file that really holds an open object: a link may have led elsewhere."""
    holder = h5py.h5i.get_file_id(identifier)
    writer = 0
    if holder.get_intent() & h5py.h5f.ACC_RDWR:
        # The user has it open for writing, and the direct readers see only what is on disk.
        h5py.h5f.flush(holder)
        writer = os.getpid()
    path = os.path.abspath(os.fsdecode(holder.name))
    return file_at(path, locking, writer=writer, cache=cache)


def inodes_open_in_hdf5() -> set[int]:
    """The inodes of the files that this process is writing through h5py.

    What is on disk may lag behind what h5py shows of them.
    """
    inodes = set()
    for identifier in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        with contextlib.suppress(Exception):  # other drivers have no descriptor
            if identifier.get_intent() & h5py.h5f.ACC_RDWR:
                inodes.add(os.fstat(identifier.get_vfd_handle()).st_ino)
    return inodes


def _fingerprint_at(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    if status.st_dev not in _is_mounted:
        _is_mounted[status.st_dev] = machine.is_mounted(path)
    fingerprint = system.fingerprint_of(status)
    if _is_mounted[status.st_dev]:
        return (ANY_INODE, *fingerprint[1:])
    return fingerprint
