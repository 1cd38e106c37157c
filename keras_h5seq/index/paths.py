"""Turning the `files` argument into a list of paths."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import urllib.request
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import h5py
import numpy as np

from keras_h5seq import collector, notify, system
from keras_h5seq.index import globs
from keras_h5seq.io.archives.containers import CODECS
from keras_h5seq.io.remote import transport
from keras_h5seq.io.remote.urls import Url, is_url, split_query
from keras_h5seq.names import (
    Text,
    is_pattern,
    listing,
    name_in_archive,
    natural_sorted,
    spellings,
    suggestion,
)

PathName = str | os.PathLike[str]
Files = PathName | Iterable[PathName]

_UNORDERED_ITERATORS = ("ScandirIterator", "set_iterator")
SUFFIXES = (
    *(".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".loom"),
    *(".mat", ".nc", ".nc4", ".nxs", ".nwb", ".fast5"),
)
_CHAIN = re.compile(r"(zip|tar)://(.*?)::(.+)", re.DOTALL)


class MemberPath(str):
    """A name or a glob in an archive, as fsspec writes it: `zip://*.h5::data.zip`."""

    kind: str
    member: str
    archive: str

    @staticmethod
    def inside(kind: str, member: str, archive: str) -> MemberPath:
        path = MemberPath(f"{kind}://{member}::{archive}")
        path.kind = kind
        path.member = member
        path.archive = archive
        return path

    def of(self, member: str) -> MemberPath:
        return MemberPath.inside(self.kind, member, self.archive)


class FoundPaths(NamedTuple):
    """Absolute paths and `Url`s.

    Attributes:
        is_matched: Whether a glob, a folder or the like chose their order, and not the user.
    """

    paths: list[str]
    is_matched: bool


@collector.paused()
def find_files(files: Any, options: Mapping[str, Any] | None = None) -> FoundPaths:
    """The paths that the argument `files` stands for. `options` are fsspec's, for URLs."""
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"`storage_options` must be a dict, but got a {type(options).__name__}.")
    if isinstance(files, h5py.File):
        files = path_of(files)
    if isinstance(files, str | bytes | os.PathLike):
        return _expand(_text_of(files), options)
    # Look at an iterator before it is used up.
    is_unordered = _is_unordered(files)
    entries = _entries(files)
    if not entries:
        raise ValueError("`files` is empty. Pass a path, a folder, a glob or a list of paths.")
    if is_unordered:
        entries = natural_sorted(entries)
    wanted = [entry for entry in entries if not is_macos_litter(entry)] or entries
    expanded = [_expand(entry, options, is_one_of_many=len(entries) > 1) for entry in wanted]
    paths = _each_match_once(expanded)
    are_all_globs = all(found.is_matched for found in expanded)
    return FoundPaths(paths, is_unordered or isinstance(files, Iterator) or are_all_globs)


def _each_match_once(expanded: list[FoundPaths]) -> list[str]:
    """All the paths. One that is named counts each time, and one that is only matched, once."""

    def key_of(path: str) -> str:
        return path.key if isinstance(path, Url) else path

    seen = {key_of(path) for found in expanded if not found.is_matched for path in found.paths}
    paths = []
    for found in expanded:
        if found.is_matched:
            paths += [path for path in found.paths if key_of(path) not in seen]
            seen.update(map(key_of, found.paths))
        else:
            paths += found.paths
    return paths


def path_of(file: h5py.File) -> str:
    """Where an open file is now. Its own name may be relative, or may now mean another file."""
    if file.driver not in ("sec2", "stdio", "direct", "windows"):
        raise ValueError(
            f"{file.filename} is open with h5py's {file.driver!r} driver, so it cannot be reopened "
            "by path. Pass a file on disk, or the values themselves as dataset[:]."
        )
    if system.IS_WINDOWS and os.path.isabs(file.filename):  # no one can move an open file there
        return str(file.filename)
    if file.driver == "stdio":  # which has no descriptor to compare with
        if _is_open_as(file, file.filename):
            return str(file.filename)
    else:
        descriptor = file.id.get_vfd_handle()
        for path in (file.filename, os.path.realpath(f"/proc/self/fd/{descriptor}")):
            with contextlib.suppress(OSError):
                if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                    return str(path)
    raise FileNotFoundError(
        f"The file that is open as {file.filename} is no longer at that path: it was replaced, "
        "moved or deleted, or the working directory has changed. Open it again, or pass the values "
        "themselves as dataset[:]."
    )


def _is_open_as(file: h5py.File, path: str) -> bool:
    """Whether `path` leads to `file`. HDF5 gives one number to all handles of a file."""
    with contextlib.suppress(OSError):
        other = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, file.id.get_access_plist())
        return bool(other.fileno == file.id.fileno)
    return False


def _is_unordered(files: Any, depth: int = 4) -> bool:
    """Whether this is a set, or a listing of a folder, or an iterator that draws from one."""
    if isinstance(files, set | frozenset) or type(files).__name__ in _UNORDERED_ITERATORS:
        return True
    if not isinstance(files, Iterator) or not depth:
        return False
    frame = getattr(files, "gi_frame", None)
    if frame and notify.package_of(frame) in ("pathlib", "glob", "os"):
        return True
    if frame:
        held = [frame.f_locals.get(".0")]  # what a generator expression loops over
    else:
        held = gc.get_referents(files)
    for holder in list(held):
        if type(holder) is tuple and len(holder) < 4:  # `map` and `zip` keep their inputs in one
            held += holder
    return any(isinstance(inner, Iterator) and _is_unordered(inner, depth - 1) for inner in held)


def _text_of(path: Any) -> str:
    if isinstance(path, str):
        return path
    if isinstance(path, h5py.File):
        return path_of(path)
    return os.fsdecode(path)


def is_macos_litter(path: str) -> bool:
    """Whether this is one of the files in which macOS keeps another file's metadata."""
    return "._" in path and os.path.basename(path).startswith("._")


def _is_array_of_data(files: Any) -> bool:
    """Whether `files` is an array, and not just a column of paths."""
    if not hasattr(files, "shape"):
        return False
    if len(files.shape) != 1:
        return True
    return np.dtype(getattr(files.dtype, "type", object)).kind not in "UO"


def _entries(files: Any) -> list[str]:
    if hasattr(files, "read"):
        raise TypeError(
            f"`files` must be a path or a URL, but got an open {type(files).__name__}, which "
            "workers could not reopen. Pass its path, or save its bytes to a file first."
        )
    if isinstance(files, list | tuple) and any(hasattr(entry, "shape") for entry in files):
        raise TypeError(
            "`files` must be paths, but got a list of arrays. To put them end to end, write "
            "keras_h5seq.concatenate([a, b]); to train on them, H5Sequence(x, y)."
        )
    if not _is_array_of_data(files) and not isinstance(files, dict | h5py.HLObject):
        with contextlib.suppress(TypeError):
            return [_text_of(entry) for entry in files]
    raise TypeError(
        f"`files` must be a path, folder, glob or list of paths, but got a {type(files).__name__}. "
        "To train on arrays or open datasets, write H5Sequence(x, y)."
    )


def _expand(
    typed: str, options: Mapping[str, Any] | None, is_one_of_many: bool = False
) -> FoundPaths:
    """The paths that one path, folder, glob or URL stands for.

    With `is_one_of_many`, a missing file is reported later, with all the other bad ones.
    """
    if isinstance(typed, Url | MemberPath):
        return FoundPaths([typed], is_matched=False)
    if os.path.isfile(typed):
        return FoundPaths([_absolute(str(typed))], is_matched=False)
    if chain := _CHAIN.fullmatch(typed):
        kind, member, archive = chain.groups()
        archives = _expand(archive, options, is_one_of_many)
        paths: list[str] = [MemberPath.inside(kind, member, path) for path in archives.paths]
        is_folder = member.endswith("/") or not name_in_archive(member)
        return FoundPaths(paths, archives.is_matched or is_pattern(member) or is_folder)
    if typed.startswith("file://"):
        typed = typed.removeprefix("file://")
        if not os.path.lexists(typed):  # quoted, as `Path.as_uri` writes it
            typed = urllib.request.url2pathname(typed.removeprefix("localhost"))
    elif is_url(typed):
        return _expand_url(Url.of(typed, options))
    if not os.path.lexists(typed):
        typed = os.path.expanduser(typed)
    return _expand_local(typed, is_one_of_many)


def _expand_local(name: str, is_one_of_many: bool) -> FoundPaths:
    for spelling in spellings(name):
        if os.path.isdir(spelling):
            return FoundPaths(_in_folder(_absolute(spelling)), is_matched=True)
        if os.path.exists(spelling):
            return FoundPaths([_absolute(spelling)], is_matched=False)
    if is_pattern(name):
        for spelling in spellings(name):
            if matches := _matching(spelling):
                return FoundPaths(matches, is_matched=True)
        raise FileNotFoundError(
            f"No file matches {name} (looked from {os.getcwd()}). Check the folder and the pattern."
        )
    if is_one_of_many:
        return FoundPaths([_absolute(name)], is_matched=False)
    raise _missing(name)


def _missing(name: str) -> FileNotFoundError:
    folder, base = os.path.split(os.path.abspath(name))
    if not os.path.isdir(folder):
        return FileNotFoundError(
            f"{name} does not exist, nor does its folder {folder}. Check the path."
        )
    present = natural_sorted(hdf5_names(os.listdir(folder)))
    return FileNotFoundError(
        f"{name} does not exist.{suggestion(base, present)} {folder} holds "
        f"{listing(present) or 'no HDF5 files'}. Check the path."
    )


def _expand_url(url: Url) -> FoundPaths:
    # Only what follows the host can be a glob: an IPv6 address has brackets too.
    after_host = url.partition("://")[2].partition("/")[2]
    whole, _ = url.revealed()
    address, _ = split_query(whole)
    if url.endswith("/"):
        wanted = hdf5_names(globs.find_on_server(url, address + "*"))
    elif is_pattern(after_host) and not transport.exists(url):
        wanted = without_archives_of_others(globs.find_on_server(url, address))
    else:
        return FoundPaths([url], is_matched=False)
    if not wanted:
        raise FileNotFoundError(
            f"No file matches {url}. Check the pattern; a web server must list its folders."
        )
    return FoundPaths(natural_sorted(wanted), is_matched=True)


def _absolute(path: str) -> str:
    # `abspath` would cancel "link/..", which the system resolves to somewhere else.
    if ".." in path and ".." in PurePath(path).parts:
        return os.path.realpath(path)
    return os.path.abspath(path)


def hdf5_names(names: Sequence[Text]) -> list[Text]:
    """Those of a folder's files that the folder stands for."""
    visible = [name for name in names if not os.path.basename(name).startswith(".")]
    wanted = [name for name in visible if _unpacked_name(name).lower().endswith(SUFFIXES)]
    return without_archives_of_others(wanted)


def without_archives_of_others(names: Sequence[Text]) -> list[Text]:
    """The names without 'a.h5.gz', if 'a.h5' or another archive of it is among them."""
    by_unpacked_name: dict[str, Text] = {}
    for name in sorted(names):
        by_unpacked_name.setdefault(_unpacked_name(name), name)
    return list(by_unpacked_name.values())


def _unpacked_name(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in CODECS else name


def _in_folder(folder: str) -> list[str]:
    paths = hdf5_names([entry.path for entry in os.scandir(folder) if not entry.is_dir()])
    if not paths:
        raise FileNotFoundError(
            f"The folder {folder} holds no file ending in {', '.join(SUFFIXES)}. For other names "
            f"or subfolders pass a glob, such as {os.path.join(folder, '**', '*.h5')!r}."
        )
    return natural_sorted(paths)


def _matching(pattern: str) -> list[str]:
    """The files that match a glob. Folders that exist are taken literally: 'data [v2]/*.h5'."""
    parts = PurePath(pattern).parts
    literal_count = 0
    for count in range(1, len(parts)):
        if os.path.isdir(os.path.join(*parts[:count])):
            literal_count = count
    folder = os.path.join(os.curdir, *parts[:literal_count])
    found = globs.find_on_disk(folder, "/".join(parts[literal_count:]))
    paths = [_absolute(path) for path in found if not is_macos_litter(path)]
    return natural_sorted(without_archives_of_others(paths))
