"""What differs between Linux, macOS and Windows. Other modules do not ask which one they are on."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import multiprocessing
import operator
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    import msvcrt
else:
    import resource

IS_WINDOWS = sys.platform == "win32"
BINARY = getattr(os, "O_BINARY", 0)
CAN_MAP_AT_ADDRESS = not IS_WINDOWS and sys.maxsize > 2**32
# From mman.h, glibc's malloc.h and winioctl.h.
_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22
_MFD_CLOEXEC = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_FSCTL_SET_SPARSE = 0x900C4

_STREAMED_AT_ONCE = 2**22

# A file's inode, size, modification time and change time. Windows has no change time: its
# `st_ctime` is the time of creation, and from Python 3.12 differs between `stat` and `fstat`.
fingerprint_of: Callable[[os.stat_result], tuple[int, ...]] = operator.attrgetter(
    "st_ino", "st_size", "st_mtime_ns", "st_mtime_ns" if IS_WINDOWS else "st_ctime_ns"
)


# Processes


def after_fork(function: Callable[[], None]) -> Callable[[], None]:
    """Decorator: call `function` in the child of every fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
    return function


def is_worker() -> bool:
    """Whether this is a worker process, of this package or of another loader."""
    return multiprocessing.current_process().daemon


def soft_limit(name: str) -> float:
    """A `ulimit` setting such as "RLIMIT_AS"; infinite if there is none."""
    if sys.platform == "win32":
        return math.inf
    limit = resource.getrlimit(getattr(resource, name))[0]
    if limit == resource.RLIM_INFINITY:
        return math.inf
    return limit


def disk_reads() -> int:
    """A count that rises whenever this thread (on macOS, process) reads from a disk.

    On Windows it is always 0.
    """
    if sys.platform == "win32":
        return 0
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_majflt + usage.ru_inblock


def keep_freed_memory() -> None:
    """Stop glibc from returning large arrays to the system, only to fault each page in again."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 2**25)
            mallopt(_M_TRIM_THRESHOLD, 2**27)


def umask() -> int:
    """The umask, found without setting it, which other threads would feel."""
    with contextlib.suppress(OSError, IndexError):
        status = Path("/proc/self/status").read_text()
        digits = status.split("Umask:")[1].split()[0]
        return int(digits, 8)
    return 0o022


# Files

_position_locks: dict[int, threading.Lock] = {}


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """As `os.pread`, which Windows lacks. Threads may share the descriptor."""
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, offset)
    with _position_locks.setdefault(descriptor, threading.Lock()):
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


def advise_file(descriptor: int, advice: str, offset: int = 0, size: int = 0) -> None:
    """`posix_fadvise` by name, such as "POSIX_FADV_RANDOM"; nothing where the system lacks it."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size, getattr(os, advice))


def read_into_page_cache(descriptor: int, start: int, stop: int) -> None:
    """Read a range and discard it. On Linux it goes to /dev/null, without being copied."""
    with open(os.devnull, "wb", buffering=0) as nowhere:
        for offset in range(start, stop, _STREAMED_AT_ONCE):
            size = min(_STREAMED_AT_ONCE, stop - offset)
            if sys.platform == "linux":
                os.sendfile(nowhere.fileno(), descriptor, offset, size)
            else:
                read_at(descriptor, size, offset)


def make_sparse(descriptor: int) -> None:
    """Mark a file as sparse on Windows, where a write would else fill the gap before it."""
    if sys.platform == "win32":
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        count = ctypes.c_ulong()
        control = ctypes.windll.kernel32.DeviceIoControl
        control(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(count), None)


def allocated_bytes(path: str) -> int:
    """The room that a file takes, without its holes; 0 if it is missing."""
    if sys.platform == "win32":
        high = ctypes.c_ulong()
        low = ctypes.windll.kernel32.GetCompressedFileSizeW(path, ctypes.byref(high))
        if low == -1:
            return 0
        return high.value * 2**32 + low % 2**32
    try:
        return os.stat(path).st_blocks * 512
    except OSError:
        return 0


def reserve(descriptor: int, start: int, stop: int) -> None:
    """Take the room for a range now: on a full disk, a write to a map is a bus error."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, start, stop - start)
        return
    os.lseek(descriptor, start, os.SEEK_SET)
    while start < stop:
        start += os.write(descriptor, bytes(min(_STREAMED_AT_ONCE, stop - start)))


def is_owned_by_another(status: os.stat_result) -> bool:
    return sys.platform != "win32" and status.st_uid != os.geteuid()


# From the C library, since conda's builds of Python lack `os.memfd_create`.
_memfd_create = None
if sys.platform == "linux":
    _memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)


def nameless_file(name: str = "keras_h5seq") -> int:
    """The descriptor of a file that vanishes with its last user. On Linux it is in memory."""
    if _memfd_create and (descriptor := _memfd_create(name.encode(), _MFD_CLOEXEC)) >= 0:
        return int(descriptor)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


# Memory maps


def advise(mapping: Any, advice: str, *span: int) -> None:
    """`madvise` by name, such as "MADV_RANDOM"; nothing where the system lacks it."""
    if hasattr(mmap, advice):
        mapping.madvise(getattr(mmap, advice), *span)


def populate(address: int, size: int) -> None:
    """Map a range's pages in one call, so that reading them causes no page faults.

    `address` is that of a page in a map. Only Linux 5.14 and later does anything. A failure is
    ignored, since only speed depends on this. A file that has shrunk does not end the process.
    """
    if sys.platform == "linux":
        _madvise(address, size, _MADV_POPULATE_READ)


# From the C library, since `mmap.madvise` would keep the GIL for the whole call.
if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def map_at(address: int, descriptor: int, size: int) -> None:
    """Map a file read-only at an address. Unlike Python's maps, it keeps no descriptor open."""
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if _mmap(address, size, mmap.PROT_READ, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), "mmap failed")


if CAN_MAP_AT_ADDRESS:
    _mmap = ctypes.CDLL(None, use_errno=True).mmap
    _mmap.restype = ctypes.c_void_p
    _mmap.argtypes = (
        ctypes.c_void_p,  # address
        ctypes.c_size_t,  # length
        ctypes.c_int,  # protection
        ctypes.c_int,  # flags
        ctypes.c_int,  # descriptor
        ctypes.c_int64,  # offset
    )


class SharedMemory:
    """Zeroed memory that is shared with every unpickled copy, in any process. Raises `OSError`.

    If the original is gone, a copy gets memory of its own. The memory is not in /dev/shm, which
    containers keep small.
    """

    def __init__(self, size: int, address: tuple[str, str] | None = None) -> None:
        name, path = address or (f"keras_h5seq-rows-{os.urandom(8).hex()}", "")
        if sys.platform == "win32":
            self.map = mmap.mmap(-1, size, name)
        else:
            descriptor, path = self._open_file(name, path)
            weakref.finalize(self, os.close, descriptor).atexit = False
            if not os.fstat(descriptor).st_size:
                os.ftruncate(descriptor, size)
            self.map = mmap.mmap(descriptor, size)
        self._address = (name, path)

    def _open_file(self, name: str, path: str) -> tuple[int, str]:
        """A descriptor of the file behind the memory, and a path by which others can open it."""
        # The process id and the descriptor in a path may have been used again since.
        if os.path.exists(path) and name in os.path.realpath(path):
            return os.open(path, os.O_RDWR), path
        if _memfd_create and os.path.isdir("/proc/self/fd"):
            descriptor = nameless_file(name)
            return descriptor, f"/proc/{os.getpid()}/fd/{descriptor}"
        descriptor, path = tempfile.mkstemp(prefix=name)
        weakref.finalize(self, _unlink_if_owner, os.getpid(), path)
        return descriptor, path

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, (len(self.map), self._address)

    def discard(self, start: int) -> None:
        """Give back the pages from `start` on, though other processes may still map them."""
        with contextlib.suppress(OSError, ValueError):
            advise(self.map, "MADV_REMOVE", start)


def _unlink_if_owner(owner: int, path: str) -> None:
    if os.getpid() == owner:
        Path(path).unlink(missing_ok=True)
