"""HDF5 files inside archives: read in place if they are not compressed, else unpacked once."""

from __future__ import annotations

import contextlib
import io
import os
import re
import struct
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import h5py

from keras_h5seq import machine, notify, system
from keras_h5seq.io.archives import containers
from keras_h5seq.io.archives.containers import ArchiveEntry
from keras_h5seq.io.cache_paths import (
    CachePath,
    CacheSetting,
    NoRoomError,
    cache_path_for,
    digest_of,
    mapped_by,
)
from keras_h5seq.io.file import File, Located, can_tell_changes
from keras_h5seq.io.file_object import FileObject, open_as_hdf5
from keras_h5seq.io.h5py_files import HDF5_ERRORS, explain
from keras_h5seq.io.local import LocalFile
from keras_h5seq.properties import cached_property
from keras_h5seq.rows import Rows

# An unpacked copy ends with its own modification time, so that an edit shows.
_TRAILER = struct.Struct("<q")

_archives: weakref.WeakValueDictionary[Any, Archive] = weakref.WeakValueDictionary()


class Archive:
    """An archive or a compressed file. Arrays over one archive share its listing and its members.

    Get one from `archive_of`.
    """

    def __init__(self, file: File, kind: str, cache: CacheSetting) -> None:
        self.file = file
        self.kind = kind
        self.cache = cache
        self._members: weakref.WeakValueDictionary[str, Member] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return archive_of, (self.file, self.kind, self.cache)

    @cached_property
    def entries(self) -> list[ArchiveEntry]:
        return containers.entries_of(self.file, self.kind)

    def member(self, entry: ArchiveEntry, name: str, copy: CachePath | None = None) -> Member:
        """The member as a `File`. `name` is for messages, and `copy` an earlier unpacking."""
        member = self._members.get(entry.name)
        if member is None:
            if entry.start is None:
                member = UnpackedMember(self, entry, name, copy)
            else:
                member = Member(self, entry, name)
            self._members[entry.name] = member
        return member

    def unpack(self) -> None:
        """Unpack the members in use that have no copy yet, in one pass."""
        members = list(self._members.values())
        due = [member for member in members if isinstance(member, UnpackedMember)]
        due = [member for member in due if not member.local()]
        if not due:
            return
        due.sort(key=lambda member: getattr(member.entry.info, "offset", 0))
        total = sum(member.entry.size or 0 for member in due)
        try:
            _require_room(due[0].copy, total)
            with (
                notify.progress("Unpacking", total or None) as advance,
                containers.unpacker(self.file, self.kind) as unpack,
            ):
                for previous, member in zip([None, *due], due, strict=False):
                    source = unpack
                    if previous and previous.entry.info is member.entry.info:
                        source = previous.read_copy  # going back in the archive would take a pass
                    with member.copy.locked():
                        if not member.local():  # whoever held the lock may have unpacked it
                            member.write_copy(source, advance)
        except BaseException as error:
            for member in due:
                member.close()
            if not isinstance(error, NoRoomError):
                raise
            raise OSError(
                f"{self.file.path} cannot be unpacked: {error}. Pass cache=<another folder>."
            ) from None


def archive_of(file: File, kind: str, cache: CacheSetting) -> Archive:
    """The `Archive` of `file` that all arrays share.

    Compressed rows can only be read from a copy, so even `cache=False` gets a temporary one.
    """
    setting: CacheSetting = "auto"
    if cache and cache != "auto" and can_tell_changes([file]):
        setting = cache
    key = (file.key, file.fingerprint, kind, setting)
    return _archives.get(key) or _archives.setdefault(key, Archive(file, kind, setting))


class Member(File):
    """A member whose bytes lie in the archive as they are."""

    is_confined = True

    def __init__(self, archive: Archive, entry: ArchiveEntry, name: str) -> None:
        super().__init__()
        self.archive = archive
        self.entry = entry
        self.path = name
        self.size = entry.size or 0
        self.key = digest_of((archive.file.key, entry.name))
        self.fingerprint = archive.file.fingerprint

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self.entry, self.path, getattr(self, "copy", None))
        return self.archive.member, arguments, {"size": self.size}

    @property
    def identity(self) -> Hashable:
        return self.archive.file.identity, self.entry.own_name

    def is_unchanged(self) -> bool:
        return self.archive.file.is_unchanged()

    def seems_unchanged(self) -> bool:
        return self.archive.file.seems_unchanged()

    def change_error(self) -> OSError:
        return self.archive.file.change_error()

    def is_settled(self) -> bool:
        return self.archive.file.is_settled()

    def location(self) -> tuple[File, int]:
        file, start = self.archive.file.location()
        return file, start + (self.entry.start or 0)

    def hdf5(self, *, despite_writers: bool = False) -> h5py.File:
        return open_as_hdf5(self, FileObject(self))

    def open(self) -> int:
        raise io.UnsupportedOperation(f"{self.path} is only a part of a file")

    def mapped(self, *, random: bool = True) -> memoryview | None:
        return None

    def view(self, offsets: Rows, sizes: Rows | int) -> Located:
        file, start = self._bytes()
        return file.view(offsets + start, sizes)

    def pieces(self, offsets: Rows, sizes: Rows) -> Iterator[bytes | memoryview]:
        file, start = self._bytes()
        return file.pieces(offsets + start, sizes)

    def expect(self, offsets: Rows, sizes: Rows | int) -> None:
        file, start = self._bytes()
        file.expect(offsets + start, sizes)

    def load(self, offsets: Rows, sizes: Rows | int) -> None:
        file, start = self._bytes()
        file.load(offsets + start, sizes)

    def _bytes(self) -> tuple[File, int]:
        """The file to read from, and where the member starts in it."""
        return self.location()


class UnpackedMember(Member):
    """A member that is read from a copy in the cache, which is made again if it is lost."""

    has_copy = True

    def __init__(
        self, archive: Archive, entry: ArchiveEntry, name: str, copy: CachePath | None
    ) -> None:
        super().__init__(archive, entry, name)
        self._local: File | None = None
        copy = copy or cache_path_for(
            archive.cache, self.key, self.fingerprint, is_secret=True, is_mapped=False
        )
        assert copy is not None
        self.copy = copy

    def is_unchanged(self) -> bool:
        self._forget_copy_if_lost()
        return super().is_unchanged()

    def seems_unchanged(self) -> bool:
        self._forget_copy_if_lost()
        return super().seems_unchanged()

    def location(self) -> tuple[File, int]:
        return self, 0

    def open(self) -> int:
        return self._bytes()[0].open()

    def mapped(self, *, random: bool = True) -> memoryview | None:
        return self._bytes()[0].mapped(random=random)

    def close(self) -> None:
        local = self._local
        self._local = None
        super().close()
        if local:
            local.close()
        self.copy.release()

    def local(self) -> File | None:
        """The copy, if there is a whole one."""
        if self._local is None:
            with contextlib.suppress(OSError, struct.error), open(self.copy.path, "rb") as stream:
                status = os.fstat(stream.fileno())
                size = stream.seek(-_TRAILER.size, os.SEEK_END)
                (written_at,) = _TRAILER.unpack(stream.read())
                if written_at == status.st_mtime_ns and not self.copy.is_foreign(status):
                    fingerprint = system.fingerprint_of(status)
                    self._local = LocalFile.shared(
                        self.copy.path,
                        locking=False,
                        fingerprint=fingerprint,
                        writer=0,
                        cache="auto",
                    )
                    self.size = size
                    mapped_by[self._local] = self.copy.path
        return self._local

    def write_copy(self, unpack: containers.UnpackEntry, advance: Callable[[int], None]) -> None:
        copy = self.copy
        with (
            copy.draft() as (descriptor, draft),
            open(descriptor, "r+b", 0, closefd=False) as stream,
        ):

            def write(offset: int, piece: bytes) -> None:
                needed = len(piece)
                if not offset and not self.entry.size:
                    needed = _declared_size(self.path, piece)
                _require_room(copy, needed)
                with copy.writing():
                    stream.seek(offset)
                    stream.truncate()
                    rest = memoryview(piece)
                    while rest:
                        rest = rest[stream.write(rest) :]
                advance(len(piece))

            unpack(self.entry, write)
            # This time is before any later edit, and exact on disks that count in steps of 2 s.
            modified = (int(time.time()) // 2 - 1) * 2 * 10**9
            with copy.writing():
                stream.write(_TRAILER.pack(modified))
                if not copy.is_private:
                    os.fsync(descriptor)
                os.utime(draft, ns=(modified, modified))
            copy.publish(draft)
        if not self.local():  # which also finds its size
            raise NoRoomError(f"{copy.folder} does not keep a file's time of modification")
        notify.log.info("Unpacked %s into %s", self.path, copy.path)

    def read_copy(self, _: ArchiveEntry, write: containers.Write) -> None:
        """Give this member's bytes to `write`, in place of unpacking a link to it."""
        with FileObject(self) as stream:
            containers.copy_out(stream, write)

    def _forget_copy_if_lost(self) -> None:
        local = self._local
        if local and not local.is_unchanged():
            self._local = None
            File.generation += 1

    def _bytes(self) -> tuple[File, int]:
        if self._local is None:
            self.archive.unpack()
        if (local := self.local()) is None:
            raise OSError(f"The unpacked copy of {self.path} did not stay in {self.copy.folder}.")
        return local, 0


def _declared_size(name: str, head: bytes) -> int:
    """The size that an HDF5 file gives in its first bytes, which a compressed stream does not."""
    try:
        h5py.File(io.BytesIO(head), "r").close()
    except HDF5_ERRORS as error:
        if declared := re.search(r"stored_eof = (\d+)", str(error)):
            return int(declared[1])
        # Refuse now, before unpacking what may be gigabytes of something other than HDF5.
        if len(head) >= 2**20 and "signature not found" in str(error):
            raise explain(name, error, head, len(head)) from None
    return len(head)


def _require_room(path: CachePath, size: int) -> None:
    with path.writing():
        os.makedirs(path.folder, exist_ok=True)
        free = machine.free_space(path.folder)
    if size > free:
        raise NoRoomError(
            f"it needs {machine.format_size(size)} more, and {path.folder} has "
            f"{machine.format_size(free)} free"
        )
