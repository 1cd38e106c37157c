"""Reading zip and tar archives and compressed files, which may themselves be remote.

A member's name is only ever compared and shown. It never becomes a path on disk.
"""

from __future__ import annotations

import bz2
import contextlib
import dataclasses
import gzip
import io
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from keras_h5seq.io.archives import tar
from keras_h5seq.io.file import File
from keras_h5seq.io.file_object import FileObject
from keras_h5seq.io.remote import transport
from keras_h5seq.io.remote.file import RemoteFile
from keras_h5seq.names import name_in_archive

CODECS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
# Takes a member's bytes, as (offset, piece). A download that is tried again starts anew at 0.
Write = Callable[[int, bytes], None]

_PIECE = 2**22
_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    gzip.BadGzipFile,
)
# The lengths of the name and the extra field, in the 30 bytes before those and a zip member's data.
_ZIP_HEADER = struct.Struct("<26xHH")


@dataclasses.dataclass(frozen=True)
class ArchiveEntry:
    """A member of an archive.

    Attributes:
        size: None if it shows only in unpacking.
        start: Where its bytes lie in the archive, if they are stored as they are. For a member of a
            zip, `with_starts` finds that out.
        info: What the standard library needs to find it again. Links share their target's.
        broken_link: The target of a link that leads to no file in the archive.
    """

    name: str
    size: int | None
    start: int | None = None
    info: Any = None
    broken_link: str | None = None

    @property
    def own_name(self) -> str:
        """The name of the member that holds the bytes: for a link in a tar, that of its target."""
        return name_in_archive(getattr(self.info, "name", self.name))


UnpackEntry = Callable[[ArchiveEntry, Write], None]


def entries_of(file: File, kind: str) -> list[ArchiveEntry]:
    """The members of `file`. `kind` is "zip", "tar", a key of `CODECS`, or "http".

    The last is for a file that a server sends with a Content-Encoding. Like a compressed file, it
    counts as an archive with one member that has no name.
    """
    if kind not in ("zip", "tar"):
        return [ArchiveEntry(name="", size=None)]
    with _explained(file, kind), FileObject(file) as stream:
        if kind == "zip":
            return _zip_entries(stream)
        return _tar_entries(file, stream)


def _zip_entries(stream: FileObject) -> list[ArchiveEntry]:
    return [
        ArchiveEntry(info.filename, info.file_size, info=info)
        for info in zipfile.ZipFile(stream).infolist()
        if not info.is_dir()
    ]


def _tar_entries(file: File, stream: FileObject) -> list[ArchiveEntry]:
    try:
        members = tar.members_of(stream, "r:")
        is_compressed = False
    except tarfile.ReadError:
        members = tar.members_of(_buffered(file), "r:*")
        is_compressed = True
    entries = []
    for name, info in members.items():
        if info.isfile():
            start = None if is_compressed or info.issparse() else info.offset_data
            entries.append(ArchiveEntry(name, info.size, start, info))
        else:
            entries.append(ArchiveEntry(name, size=0, broken_link=info.linkname))
    return entries


@contextlib.contextmanager
def unpacker(file: File, kind: str) -> Iterator[UnpackEntry]:
    """Yield a function that unpacks one entry. Unpack a compressed tar's entries in their order."""
    if kind == "http":
        assert isinstance(file, RemoteFile)
        yield lambda _, write: transport.download(file.url, file.version, write)
        return
    with _explained(file, kind), _buffered(file) as stream:
        open_member = _member_opener(stream, kind)

        def unpack(entry: ArchiveEntry, write: Write) -> None:
            with open_member(entry.info) as member:
                copy_out(member, write)

        yield unpack


def copy_out(stream: Any, write: Write) -> None:
    """Give all the bytes of a Python file to `write`, a piece at a time."""
    offset = 0
    while piece := stream.read(_PIECE):
        write(offset, piece)
        offset += len(piece)


def _member_opener(stream: IO[bytes], kind: str) -> Callable[[Any], Any]:
    """A function that opens a member as a Python file, given its `ArchiveEntry.info`."""
    if kind == "zip":
        return zipfile.ZipFile(stream).open
    if kind == "tar":
        return tarfile.TarFile.open(fileobj=stream).extractfile
    return lambda _: CODECS[kind].open(stream)


def with_starts(file: File, kind: str, entries: list[ArchiveEntry]) -> list[ArchiveEntry]:
    """The entries, with the start of each. In a zip, that takes a read of the member's header."""
    if kind != "zip":
        return entries
    plain = [entry for entry in entries if _is_stored_plain(entry.info)]
    offsets = np.array([entry.info.header_offset for entry in plain], np.int64)
    if file.is_remote:
        file.expect(offsets, _ZIP_HEADER.size)
    starts = {}
    with _explained(file, kind), FileObject(file) as stream:
        for entry in plain:
            stream.seek(entry.info.header_offset)
            lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size) or b"")
            starts[entry.name] = stream.tell() + sum(lengths)
    return [dataclasses.replace(entry, start=starts.get(entry.name)) for entry in entries]


def _is_stored_plain(info: zipfile.ZipInfo) -> bool:
    is_encrypted = info.flag_bits & 1
    return info.compress_type == zipfile.ZIP_STORED and not is_encrypted


def _buffered(file: File) -> IO[bytes]:
    return io.BufferedReader(FileObject(file.for_one_pass()), _PIECE)


@contextlib.contextmanager
def _explained(file: File, kind: str) -> Iterator[None]:
    """Turn the errors of the standard library's readers into an `OSError` that names `file`."""
    try:
        yield
    except (*_ERRORS, struct.error, RuntimeError, OSError) as error:  # zipfile raises RuntimeError
        if isinstance(error, OSError) and file.path in str(error):
            raise
        raise OSError(
            f"{file.path} cannot be read as a {kind.lstrip('.')} archive: {str(error)!r:.200}. If "
            "its download was cut short, download it again; else unpack it with its own tool."
        ) from error
