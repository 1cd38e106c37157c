"""From paths, URLs and names in archives to files, as they are now."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import h5py

from keras_h5seq.index.paths import MemberPath, hdf5_names, is_macos_litter
from keras_h5seq.io.archives.containers import CODECS, ArchiveEntry
from keras_h5seq.io.archives.members import Archive, archive_of
from keras_h5seq.io.by_path import file_at, file_of, inodes_open_in_hdf5
from keras_h5seq.io.cache_paths import CacheSetting
from keras_h5seq.io.file import File
from keras_h5seq.io.local import LocalFile
from keras_h5seq.io.mirrored import background
from keras_h5seq.io.remote.file import RemoteFile, remote_file
from keras_h5seq.io.remote.urls import Url
from keras_h5seq.names import listing, natural_sorted

# A file that cannot be used: its name, and why.
FileFailure = tuple[str, Exception]


def open_files(paths: Sequence[str], locking: bool | None, cache: CacheSetting) -> list[File]:
    """Raises for the first that cannot be opened."""
    outcomes = try_files(paths, locking, cache)
    for _, error in (each for each in outcomes if isinstance(each, tuple)):
        raise error
    return [each for each in outcomes if isinstance(each, File)]


def try_files(
    paths: Sequence[str], locking: bool | None, cache: CacheSetting
) -> list[File | FileFailure]:
    """A pattern over an archive's members gives a file for each."""
    urls = {
        n: background().submit(remote_file, p, cache)
        for n, p in enumerate(paths)
        if isinstance(p, Url)
    }
    written, outcomes = inodes_open_in_hdf5(), list[File | FileFailure]()
    try:
        for number, path in enumerate(paths):
            try:
                for file in _opened(path, locking, cache, urls.get(number)):
                    if written and _inode_of(file) in written:
                        with file.hdf5() as root:
                            file = file_of(root.id, locking, cache)
                    outcomes.append(_decompressed(file, path, cache))
            except OSError as error:
                outcomes.append((str(path), error))
    finally:
        for future in urls.values():
            future.cancel()
    return outcomes


def _opened(
    path: str, locking: bool | None, cache: CacheSetting, asked: Future[RemoteFile] | None = None
) -> list[File]:
    if isinstance(path, MemberPath):
        files = _opened(path.archive, locking, cache)
        return [
            each for file in files for each in _members(archive_of(file, path.kind, cache), path)
        ]
    if not isinstance(path, Url):
        try:
            return [file_at(path, locking, cache=cache)]
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(f"{path} does not exist. Check the path.") from None
    file = asked.result() if asked else remote_file(path, cache)
    return [_unpacked(file, "http", path, cache) if file.version.is_encoded else file]


def _inode_of(file: File) -> int | None:
    return os.stat(file.path).st_ino if isinstance(file, LocalFile) else None


def _is_plain_hdf5(file: File) -> bool:
    return isinstance(file, LocalFile) and file.retried(lambda: h5py.is_hdf5(file.path))


def _decompressed(file: File, path: str, cache: CacheSetting) -> File:
    suffix = os.path.splitext(file.path.partition("::")[0])[1].lower()
    # Browsers, and servers with a Content-Encoding, decompress a file and leave its name.
    if suffix not in CODECS or _is_plain_hdf5(file):
        return file
    if getattr(getattr(file, "archive", None), "kind", "") == "http":
        return file
    return _unpacked(file, suffix, file.path if isinstance(path, MemberPath) else path, cache)


def _unpacked(file: File, kind: str, name: str, cache: CacheSetting) -> File:
    archive = archive_of(file, kind, cache)
    member = archive.member(archive.entries[0], name)
    archive.unpack()
    return member


def _members(archive: Archive, path: MemberPath) -> list[File]:
    entries: dict[str, ArchiveEntry] = {
        re.sub(r"^(\.?/)+", "", each.name): each for each in archive.entries
    }
    wanted, folder = path.member.strip("/"), path.member.strip("/") + "/"
    names = [wanted] if wanted in entries else []
    if not names:
        present = [name for name in entries if not is_macos_litter(name)]
        inside = [name for name in present if name.rpartition("/")[0] + "/" == folder]
        names = hdf5_names(inside) or list(filter(_matcher(wanted), present))
    if not names:
        raise FileNotFoundError(
            f"No member of {archive.file.path} matches {path.member!r}. It holds "
            f"{listing(natural_sorted(entries)) or 'no files'}. Name one, or a glob such as "
            "'**/*.h5'."
        )
    members: list[File] = [
        archive.member(entries[name], path.of(name)) for name in natural_sorted(names)
    ]
    archive.unpack()
    return members


def _matcher(pattern: str) -> Callable[[str], bool]:
    """As `glob` matches: `*` stays within one folder, and `**` stands for any number of them."""
    parts = pattern.split("/")

    def matches(name: str) -> bool:
        places = {0}  # in the pattern, after each step of the name
        for step in name.split("/"):
            for place in range(len(parts)):
                places |= {place + 1} if place in places and parts[place] == "**" else set()
            live = [place for place in places if place < len(parts)]
            places = {place + 1 for place in live if fnmatch.fnmatchcase(step, parts[place])}
            places |= {place for place in live if parts[place] == "**"}
        return len(parts) in places

    return matches
