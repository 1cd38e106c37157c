"""Putting right what a forked worker inherits, since it lasts for many epochs."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Where the signature may lie: at the start, or behind a user block of a usual size.
_SIGNATURE_OFFSETS = (0, 512, 1024, 2048, 4096)


def let_go_of_locks() -> None:
    """Open each locked file anew, as it was but without the lock. Only Linux tells which they are.

    A file stays locked while any fork holds its descriptor, even after the parent has closed it.
    """
    with contextlib.suppress(OSError):
        for name in os.listdir("/proc/self/fdinfo"):
            with contextlib.suppress(OSError):
                info = Path("/proc/self/fdinfo", name).read_text()
                if "FLOCK" in info:
                    flags = info.split("flags:")[1].split()[0]
                    _reopen(int(name), int(flags, 8))


def _is_hdf5(path: str) -> bool:
    with open(path, "rb") as stream:
        size = len(_HDF5_SIGNATURE)
        heads = [os.pread(stream.fileno(), size, offset) for offset in _SIGNATURE_OFFSETS]
    return _HDF5_SIGNATURE in heads


def _reopen(descriptor: int, flags: int) -> None:
    path = f"/proc/self/fd/{descriptor}"
    mode = flags & (os.O_WRONLY | os.O_RDWR | os.O_APPEND)
    if mode and not mode & os.O_APPEND:
        if not _is_hdf5(path):
            return  # writers that did not share one position would overwrite each other
        mode = os.O_RDONLY  # a copy of the parent's HDF5 handle must never write
    unlocked = os.open(path, mode)
    os.lseek(unlocked, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(unlocked, descriptor)
    os.close(unlocked)


def keep_torch_to_one_thread() -> None:
    """With more threads than one, torch waits for its parent's, which a fork does not have."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
