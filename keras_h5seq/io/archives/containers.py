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

from keras_h5seq.io.file import File
from keras_h5seq.io.file_object import FileObject
from keras_h5seq.io.remote import transport
from keras_h5seq.io.remote.file import RemoteFile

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
        start: Where its bytes lie in the archive, if they are stored as they are.
        info: What the standard library needs to find it again.
    """

    name: str
    size: int | None
    start: int | None = None
    info: Any = None


def entries_of(file: File, kind: str) -> list[ArchiveEntry]:
    """`kind` is "zip", "tar", a key of `CODECS`, or "http" for a Content-Encoding."""
    if kind not in ("zip", "tar"):
        return [ArchiveEntry("", None)]
    with _explained(file, kind), FileObject(file) as stream:
        if kind == "zip":
            members = [each for each in zipfile.ZipFile(stream).infolist() if not each.is_dir()]
            return [
                ArchiveEntry(e.filename, e.file_size, _zip_start(e, stream), e) for e in members
            ]
        try:
            found, is_plain = tarfile.TarFile.open(fileobj=stream, mode="r:").getmembers(), True
        except tarfile.ReadError:
            found, is_plain = tarfile.TarFile.open(fileobj=_buffered(file)).getmembers(), False
        return [
            ArchiveEntry(
                e.name, e.size, e.offset_data if is_plain and not e.issparse() else None, e
            )
            for e in found
            if e.isfile()
        ]


@contextlib.contextmanager
def unpacker(file: File, kind: str) -> Iterator[Callable[[ArchiveEntry, Write], None]]:
    """A function that unpacks one entry. In a compressed tar, only their own order is quick."""
    if kind == "http":
        assert isinstance(file, RemoteFile)
        yield lambda _, write: transport.download(file.url, file.version, write)
        return
    with _explained(file, kind), _buffered(file) as stream:
        archive: Any = zipfile.ZipFile(stream) if kind == "zip" else None
        archive = tarfile.TarFile.open(fileobj=stream) if kind == "tar" else archive

        def opener(info: Any) -> Any:
            if kind in CODECS:
                return CODECS[kind].open(stream)
            return archive.open(info) if kind == "zip" else archive.extractfile(info)

        def unpack(entry: ArchiveEntry, write: Write) -> None:
            with opener(entry.info) as member:
                offset = 0
                while piece := member.read(_PIECE):
                    write(offset, piece)
                    offset += len(piece)

        yield unpack


def _zip_start(info: zipfile.ZipInfo, stream: FileObject) -> int | None:
    if info.compress_type != zipfile.ZIP_STORED or info.flag_bits & 1:  # the flag for encryption
        return None
    stream.seek(info.header_offset)
    lengths: tuple[int, ...] = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size) or b"")
    return info.header_offset + _ZIP_HEADER.size + sum(lengths)


def _buffered(file: File) -> IO[bytes]:
    return io.BufferedReader(FileObject(file.for_one_pass()), _PIECE)


@contextlib.contextmanager
def _explained(file: File, kind: str) -> Iterator[None]:
    try:
        yield
    except (*_ERRORS, struct.error, RuntimeError, OSError) as error:  # zipfile raises RuntimeError
        if isinstance(error, OSError) and file.path in str(error):
            raise
        raise OSError(
            f"{file.path} cannot be read as a {kind.lstrip('.')} archive: {str(error)!r:.200}. If "
            "its download was cut short, download it again; else unpack it with its own tool."
        ) from error
