"""Learning from the system that none of many files has changed, in one call (Linux's inotify).

The notice is queued by the very call that changes a file, so it is as prompt as a `stat`. It is
not sent for changes made by another machine, so only files on local disks are watched.
"""

from __future__ import annotations

import ctypes
import functools
import os
import select
import sys
import weakref

from keras_h5seq import machine
from keras_h5seq.io.file import File

# Modified, attributes changed, closed after writing, deleted, moved.
_EVENTS = 0x2 | 0x4 | 0x8 | 0x400 | 0x800
_LOCAL_KINDS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay")
# Watches are shared by all of a user's programs, and older systems allow 8,192.
_MOST_WATCHES = 4096


class Watcher:
    """Quiet until any watched file changes, and then spent for good."""

    def __init__(self) -> None:
        self._library, self.pid = ctypes.CDLL(None), os.getpid()
        self._descriptor = self._library.inotify_init1(os.O_CLOEXEC)
        self._watched: weakref.WeakSet[File] = weakref.WeakSet()
        self._count = 0
        if self._descriptor >= 0:
            weakref.finalize(self, os.close, self._descriptor).atexit = False

    def is_quiet(self) -> bool:
        if self._descriptor < 0:
            return True
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        return not poll.poll(0)

    def add(self, file: File) -> bool:
        """Whether the file is watched from now on."""
        if file.is_remote or file in self._watched:  # a server's every answer is checked
            return True
        is_possible = self._descriptor >= 0 and self._count < _MOST_WATCHES
        if (
            not is_possible
            or os.path.islink(file.path)
            or not _is_local(os.path.dirname(file.path))
        ):
            return False
        self._count += 1
        if self._library.inotify_add_watch(self._descriptor, os.fsencode(file.path), _EVENTS) < 0:
            return False
        self._watched.add(file)
        return True


_current: list[Watcher] = []


def quiet_watcher() -> Watcher | None:
    """The same object for as long as no file that it watches has changed."""
    if sys.platform != "linux":
        return None
    for watcher in _current:
        if watcher.pid == os.getpid() and watcher.is_quiet():
            return watcher
    _current[:] = [watcher := Watcher()]
    return watcher


@functools.lru_cache(maxsize=1024)
def _is_local(folder: str) -> bool:
    return machine.file_system_of(folder) in _LOCAL_KINDS
