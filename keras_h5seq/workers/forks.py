"""Putting right what a forked worker inherits, since it lasts for many epochs."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

_HDF5_SIGNATURE, _USER_BLOCKS = b"\x89HDF\r\n\x1a\n", (0, 512, 1024, 2048, 4096)


def let_go_of_locks() -> None:
    """A file stays locked while any fork holds its descriptor, though the parent has closed it.

    So locked files are opened anew, as they were. Only Linux tells which they are.
    """
    with contextlib.suppress(OSError):
        for name in os.listdir("/proc/self/fdinfo"):
            with contextlib.suppress(OSError):
                if "FLOCK" in (info := Path("/proc/self/fdinfo", name).read_text()):
                    _reopen(int(name), int(info.split("flags:")[1].split()[0], 8))


def _reopen(descriptor: int, flags: int) -> None:
    path, mode = f"/proc/self/fd/{descriptor}", flags & (os.O_WRONLY | os.O_RDWR | os.O_APPEND)
    if mode and not mode & os.O_APPEND:
        with open(path, "rb") as stream:
            if not any(os.pread(stream.fileno(), 8, at) == _HDF5_SIGNATURE for at in _USER_BLOCKS):
                return  # writers that did not share one position would overwrite each other
        mode = os.O_RDONLY  # a copy of the parent's HDF5 handle must never write
    unlocked = os.open(path, mode)
    os.lseek(unlocked, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(unlocked, descriptor)
    os.close(unlocked)


def keep_torch_to_one_thread() -> None:
    """With more, torch waits for its parent's threads, which a fork does not have."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
