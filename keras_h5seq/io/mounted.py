"""Files on a network mount, such as NFS, SMB, gcsfuse or Google Drive: slow servers with a path.

They are never mapped, since a failed read of a mapped page ends the process. Their bytes are
fetched as those of remote files are. In all else they are local files.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import h5py

from keras_h5seq import machine, system, waits
from keras_h5seq.io import faults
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
_THREADS = 32
# The kernel cuts a read into requests of about this size, and each takes a round trip.
_KERNEL_REQUEST = 2**17

_retrier = faults.Retrier()


@functools.cache
def _readers() -> waits.DaemonPool:
    return waits.DaemonPool(_THREADS, "keras_h5seq mount")


@functools.cache
def _checkers() -> waits.DaemonPool:
    """The threads that look for changes. They may need to read, and so cannot be the readers."""
    return waits.DaemonPool(_THREADS, "keras_h5seq mount check")


system.after_fork(_readers.cache_clear)
system.after_fork(_checkers.cache_clear)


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
        self._checked_at = time.monotonic()
        self._has_changed = not self.retried(self._is_same_version)
        return self.seems_unchanged()

    def seems_unchanged(self) -> bool:
        if self.writer and self.ask_if_changed():
            return False
        return super().seems_unchanged()

    def ask_if_changed(self) -> bool:
        self._checked_at = time.monotonic()
        wait = waits.Wait()
        return not self.retried(lambda: wait.result_of(_checkers().submit(self._is_same_version)))

    def _is_same_version(self) -> bool:
        return LocalFile.is_unchanged(self)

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
        def attempt() -> T:
            try:
                return action()
            except HDF5_ERRORS as error:
                if faults.is_passing(error):
                    self._handles.pop("descriptor", None)  # a mount that reconnects may forget it
                raise

        try:
            return _retrier.run(attempt)
        except faults.KeepsFailing as error:
            if error.args:  # an inner call has given up, and has said why
                raise
            number = faults.passing_errno_in(error)
            cause = os.strerror(number) if number else error.__cause__
        raise faults.KeepsFailing(
            f"{self.path} could not be read in {faults.ATTEMPTS} attempts: {cause}. Check the "
            "mount and the network, or copy the file to a local disk."
        )

    def has_our_inode(self, fingerprint: tuple[int, ...]) -> bool:
        return True

    def read_sample(self, spans: list[ByteSpan]) -> list[bytes]:
        self._handles.pop("descriptor", None)  # the path may lead to another file by now
        return self._read_side_by_side(spans)

    def _read_side_by_side(self, spans: list[ByteSpan]) -> list[bytes]:
        contents: dict[ByteSpan, bytes] = {}
        wait = waits.Wait()

        def read_the_rest() -> None:
            wanted = [span for span in spans if span not in contents]
            if len(wanted) > 1 and "descriptor" not in self._handles:
                # Otherwise each thread would open the file.
                wait.result_of(_readers().submit(self._descriptor))
            reads = [_readers().submit(self._read_span, span) for span in wanted]
            errors = []
            for span, read in zip(wanted, reads, strict=True):
                try:
                    contents[span] = wait.result_of(read)
                except OSError as error:
                    errors.append(error)
            if errors:
                raise errors[0]

        self.retried(read_the_rest)
        return [contents[span] for span in spans]

    def _read_span(self, span: ByteSpan) -> bytes:
        start, stop = span
        descriptor = self._descriptor()
        content = self.read_exactly(descriptor.number, stop - start, start)
        if self.cache_path:
            # The mirror keeps these bytes. Stray pages in the kernel's cache would also cut a
            # later, larger read into many small requests.
            system.advise_file(descriptor.number, "POSIX_FADV_DONTNEED", start, stop - start)
        return content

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
