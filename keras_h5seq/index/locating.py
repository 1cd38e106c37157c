"""From paths, URLs and names in archives to files, as they are now."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import h5py

from keras_h5seq import waits
from keras_h5seq.index import globs
from keras_h5seq.index.paths import (
    MemberPath,
    hdf5_names,
    is_macos_litter,
    without_archives_of_others,
)
from keras_h5seq.io.archives.containers import CODECS, with_starts
from keras_h5seq.io.archives.members import Archive, Member, archive_of
from keras_h5seq.io.by_path import file_at, file_of, inodes_open_in_hdf5
from keras_h5seq.io.cache_paths import CacheSetting
from keras_h5seq.io.file import File
from keras_h5seq.io.local import LocalFile
from keras_h5seq.io.mirrored import background
from keras_h5seq.io.remote.file import RemoteFile, remote_file
from keras_h5seq.io.remote.urls import Url
from keras_h5seq.names import listing, name_in_archive, natural_sorted


class FileFailure(NamedTuple):
    """A file that cannot be used, and why."""

    path: str
    error: Exception


def open_files(
    paths: Sequence[str], locking: bool | None, cache: CacheSetting, *, is_matched: bool = False
) -> list[File]:
    """The files at `paths`. Raises for the first that cannot be opened."""
    files = []
    for outcome in try_files(paths, locking, cache, is_matched=is_matched):
        if isinstance(outcome, FileFailure):
            raise outcome.error
        files.append(outcome)
    return files


def try_files(
    paths: Sequence[str], locking: bool | None, cache: CacheSetting, *, is_matched: bool = False
) -> list[File | FileFailure]:
    """The file at each path, or why there is none. A glob in an archive gives several files.

    With `is_matched`, a glob or a folder chose the paths, and second names of a file are left out.
    """
    # All servers are asked at once.
    given_up = threading.Event()
    with waits.cancelled_by(given_up):
        requests = {
            number: background().submit(remote_file, path, cache)
            for number, path in enumerate(paths)
            if isinstance(path, Url)
        }
    being_written = inodes_open_in_hdf5()
    outcomes: list[File | FileFailure] = []
    try:
        for number, path in enumerate(paths):
            try:
                for file in _files_at(path, locking, cache, requests.get(number)):
                    if being_written and _inode_of(file) in being_written:
                        with file.hdf5() as root:
                            file = file_of(root.id, locking, cache)
                    outcomes.append(_decompressed(file, path, cache))
            except OSError as error:
                outcomes.append(FileFailure(str(path), error))
    finally:
        given_up.set()
        for request in requests.values():
            request.cancel()
    if is_matched:
        aliases = _aliases_among([file for file in outcomes if isinstance(file, File)])
        return [file for file in outcomes if isinstance(file, FileFailure) or file not in aliases]
    return outcomes


def _aliases_among(files: list[File]) -> set[File]:
    """The files that are others under a second name, such as a link `latest.h5`.

    Links to a file that is not among these all count, as do hard links in different folders: caches
    such as the Hub's store equal files only once.
    """
    on_disk = [file for file in dict.fromkeys(files) if os.path.isabs(file.path)]
    # On a mount, finding a file's identity takes requests, so only look-alikes are asked.
    fingerprint_counts = collections.Counter(file.fingerprint for file in on_disk)
    by_identity = collections.defaultdict(list)
    for file in on_disk:
        if fingerprint_counts[file.fingerprint] > 1:
            by_identity[file.identity].append(file)
    aliases: set[File] = set()
    for names in by_identity.values():
        if len(names) > 1:
            aliases |= set(names) - _first_names(names)
    return aliases


def _first_names(names: list[File]) -> set[File]:
    """Of the names of one file, those that count: the first in each folder, and real ones first."""
    hard_links = [file for file in names if not os.path.islink(file.path)]
    by_place: dict[str, File] = {}
    for file in sorted(hard_links or names, key=_is_in_linked_folder):
        folder, name = os.path.split(file.path)
        place = os.path.realpath(folder)
        if not hard_links:
            place = os.path.join(place, name)
        by_place.setdefault(place, file)
    return set(by_place.values())


def _is_in_linked_folder(file: File) -> bool:
    return os.path.islink(os.path.dirname(file.path))


def _files_at(
    path: str, locking: bool | None, cache: CacheSetting, request: Future[RemoteFile] | None = None
) -> list[File]:
    if isinstance(path, MemberPath):
        members = []
        for container in _files_at(path.archive, locking, cache):
            members += _members(archive_of(container, path.kind, cache), path)
        return members
    if not isinstance(path, Url):
        try:
            return [file_at(path, locking, cache=cache)]
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(f"{path} does not exist. Check the path.") from None
    file = request.result() if request else remote_file(path, cache)
    if file.version.is_encoded:
        return [_unpacked(file, "http", path, cache)]
    return [file]


def _inode_of(file: File) -> int | None:
    if not isinstance(file, LocalFile):
        return None
    return os.stat(file.path).st_ino


def _is_decompressed_already(file: File) -> bool:
    """Browsers, and servers with a Content-Encoding, decompress a file and leave its name."""
    if isinstance(file, LocalFile):
        return bool(file.retried(lambda: h5py.is_hdf5(file.path)))
    return isinstance(file, Member) and file.archive.kind == "http"


def _decompressed(file: File, path: str, cache: CacheSetting) -> File:
    """The HDF5 file inside `file`, if its name ends in .gz or the like; else `file` itself."""
    own_name = file.path.partition("::")[0]
    suffix = os.path.splitext(own_name)[1].lower()
    if suffix not in CODECS or _is_decompressed_already(file):
        return file
    name = file.path if isinstance(path, MemberPath) else path
    return _unpacked(file, suffix, name, cache)


def _unpacked(file: File, kind: str, name: str, cache: CacheSetting) -> File:
    archive = archive_of(file, kind, cache)
    member = archive.member(archive.entries[0], name)
    archive.unpack()
    return member


def _members(archive: Archive, path: MemberPath) -> list[File]:
    """The members that `path` stands for: one by name, those of a folder, or those of a glob."""
    entries = {name_in_archive(entry.name): entry for entry in archive.entries}
    wanted = name_in_archive(path.member)
    if wanted in entries:
        names = [wanted]
    else:
        present = [name for name in entries if not is_macos_litter(name)]
        in_folder = [name for name in present if name.rpartition("/")[0] == wanted]
        matching = [name for name in present if globs.matches(name, wanted)]
        names = hdf5_names(in_folder) or without_archives_of_others(matching)
        found = set(names)
        # A link to another of these members would serve its rows twice.
        targets = {name: entries[name].own_name for name in names}
        names = [name for name, target in targets.items() if target == name or target not in found]
    if not names:
        raise FileNotFoundError(
            f"No member of {archive.file.path} matches {path.member!r}. It holds "
            f"{listing(natural_sorted(entries)) or 'no files'}. Name one, or a glob such as "
            "'**/*.h5'."
        )
    for name in names:
        if (target := entries[name].broken_link) is not None:
            raise FileNotFoundError(
                f"{name!r} in {archive.file.path} is a link to {target!r:.200}, which is no file "
                "in that archive. Name other members, or pack it again with tar --dereference."
            )
    names = natural_sorted(names)
    chosen = with_starts(archive.file, archive.kind, [entries[name] for name in names])
    members: list[File] = [
        archive.member(entry, path.of(name)) for entry, name in zip(chosen, names, strict=True)
    ]
    archive.unpack()
    return members
