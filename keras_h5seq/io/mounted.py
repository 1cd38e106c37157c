"""Files on a network mount, such as NFS, SMB, gcsfuse or Google Drive: slow servers with a path.

They are never mapped, since a failed read of a mapped page ends the process. Their bytes are
fetched as those of remote files are. In all else they are local files.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import tempfile
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import h5py

from keras_h5seq import machine, system
from keras_h5seq.io.cache_paths import CachePath, CacheSetting, cache_path_for
from keras_h5seq.io.file import File
from keras_h5seq.io.file_object import FileObject, open_as_hdf5
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.io.local import LocalFile
from keras_h5seq.io.mirrored import MirroredFile
from keras_h5seq.io.ranges import ByteSpan

T = TypeVar("T")

# What a mounted file's fingerprint has in place of its inode, which some mounts make up anew.
ANY_INODE = -1
ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.2
_THREADS = 32
# The kernel cuts a read into requests of about this size, and each takes a round trip.
_KERNEL_REQUEST = 2**17
_PASSING_ERRORS = {
    errno.EIO,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
}


@functools.cache
def _readers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "keras_h5seq mount")


system.after_fork(_readers.cache_clear)


class _Descriptor:
    """A file descriptor that is closed when the last thread that reads from it has let go."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, _close, number)
        # Threads read at unrelated places, which misleads the kernel's own reading ahead.
        system.advise_file(number, "POSIX_FADV_RANDOM")


def _close(descriptor: int) -> None:
    # Closing reports an error once the mount has gone, but frees the descriptor all the same.
    with contextlib.suppress(OSError):
        os.close(descriptor)


class MountedFile(MirroredFile, LocalFile):
    """A file on a network mount. Get one from `file_at`."""

    def __init__(
        self, path: str, locking: bool | None, fingerprint: tuple[int, ...], cache: CacheSetting
    ) -> None:
        LocalFile.__init__(self, path, locking, fingerprint, cache)
        MirroredFile.__init__(self, self._place_for_mirror())

    def __reduce__(self) -> tuple[Any, ...]:
        make, arguments, state = super().__reduce__()
        return make, arguments, {**state, "cache_path": self.cache_path}

    @property
    def longest_request(self) -> int:
        return 8 * _KERNEL_REQUEST

    @property
    def widest_gap(self) -> int:
        return _KERNEL_REQUEST

    def is_unchanged(self) -> bool:
        self._has_changed = self.ask_if_changed()
        return self.seems_unchanged()

    def seems_unchanged(self) -> bool:
        if self.writer and self.ask_if_changed():
            return False
        return super().seems_unchanged()

    def ask_if_changed(self) -> bool:
        self._checked_at = time.monotonic()
        return not self.retried(lambda: LocalFile.is_unchanged(self))

    def read_spans(self, spans: list[ByteSpan]) -> dict[ByteSpan, bytes]:
        contents = self._read_side_by_side(spans)
        if self.ask_if_changed():
            self._has_changed = True
            raise self.change_error()
        return dict(zip(spans, contents, strict=True))

    def hdf5_for_rows(self) -> h5py.File:
        return open_as_hdf5(self, FileObject(self))

    def for_one_pass(self) -> File:
        return MountedFile.shared(
            self.path, self.locking, self.fingerprint, self.writer, cache=False
        )

    def retried(self, action: Callable[[], T]) -> T:
        for attempt in range(ATTEMPTS):
            if attempt:
                time.sleep(FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
            try:
                return action()
            except HDF5_ERRORS as error:
                number = _passing_error_in(error)
                if number is None:
                    raise
                self._handles.pop("descriptor", None)  # a mount that reconnects may forget it
        assert number is not None
        raise OSError(
            f"{self.path} could not be read in {ATTEMPTS} attempts: {os.strerror(number)}. Check "
            "the mount and the network, or copy the file to a local disk."
        )

    def has_our_inode(self, fingerprint: tuple[int, ...]) -> bool:
        return True

    def read_sample(self, spans: list[ByteSpan]) -> list[bytes]:
        self._handles.pop("descriptor", None)  # the path may lead to another file by now
        return self._read_side_by_side(spans)

    def _read_side_by_side(self, spans: list[ByteSpan]) -> list[bytes]:
        if len(spans) == 1:
            return [self._read_span(spans[0])]
        self.retried(self._descriptor)  # so that the threads do not each open the file
        return list(_readers().map(self._read_span, spans))

    def _read_span(self, span: ByteSpan) -> bytes:
        start, stop = span
        size = stop - start

        def read() -> bytes:
            descriptor = self._descriptor()
            content = self.read_exactly(descriptor.number, size, start)
            if self.cache_path:
                # The mirror keeps these bytes. Stray pages in the kernel's cache would also cut a
                # later, larger read into many small requests.
                system.advise_file(descriptor.number, "POSIX_FADV_DONTNEED", start, size)
            return content

        return self.retried(read)

    def _descriptor(self) -> _Descriptor:
        """The one descriptor for all reads. On FUSE, each `open` drops the file's cached pages."""
        return self.handle("descriptor", lambda: _Descriptor(LocalFile.open(self)))

    def _place_for_mirror(self) -> CachePath | None:
        """The mirror's path, if any. A mirror is mapped, so it must not lie on a mount itself."""
        cache = self.cache
        if not cache or not self.size:
            return None
        if cache != "auto" and (machine.is_mounted(cache) or not self.is_settled()):
            cache = "auto"
        if cache == "auto" and machine.is_mounted(tempfile.gettempdir()):
            return None
        return cache_path_for(cache, ("mirror", self.path), self.fingerprint, is_secret=True)


def _passing_error_in(error: BaseException | None) -> int | None:
    """The number of a system error that may pass, in this exception or in one that caused it."""
    while error is not None:
        # For a failed read, h5py raises various types, with the number only in the message.
        in_message = re.search(r"\berrno = (\d+)", str(error))
        number: int | None = getattr(error, "errno", None)
        if in_message:
            number = int(in_message[1])
        if number in _PASSING_ERRORS:
            return number
        error = error.__cause__
    return None
