"""Turning the `files` argument into a list of paths."""

from __future__ import annotations

import contextlib
import gc
import glob
import os
import re
import urllib.request
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import h5py
import numpy as np

from keras_h5seq import system
from keras_h5seq.io.remote import transport
from keras_h5seq.io.remote.urls import Url, is_url, split_query
from keras_h5seq.names import is_pattern, listing, natural_sorted, spellings, suggestion

PathName = str | os.PathLike[str]
Files = PathName | Iterable[PathName]

_UNORDERED_ITERATORS = ("ScandirIterator", "set_iterator")
SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".loom", ".mat", ".nc", ".nc4", ".nxs")
# A folder stands for its files of the first of these kinds that it holds.
_KINDS = (
    SUFFIXES,
    (".nwb", ".fast5"),
    tuple(a + b for a in SUFFIXES for b in (".gz", ".bz2", ".xz")),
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
        path.kind, path.member, path.archive = kind, member, archive
        return path

    def of(self, member: str) -> MemberPath:
        return MemberPath.inside(self.kind, member, self.archive)


def find_files(files: Any, options: Mapping[str, Any] | None = None) -> tuple[list[str], bool]:
    """Absolute paths and `Url`s, and whether they came in an order that the user did not spell out.

    `options` are fsspec's, for URLs.
    """
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"`storage_options` must be a dict, but got a {type(options).__name__}.")
    if isinstance(files, h5py.File):
        files = path_of(files)
    if isinstance(files, str | bytes | os.PathLike):
        return _expand(_text_of(files), options)
    is_unordered, is_listed = _is_unordered(files), not isinstance(files, Iterator)
    entries = _entries(files)
    if not entries:
        raise ValueError("`files` is empty. Pass a path, a folder, a glob or a list of paths.")
    entries = natural_sorted(entries) if is_unordered else entries
    wanted = [entry for entry in entries if "._" not in entry or not is_macos_litter(entry)]
    expanded = [_expand(entry, options, len(entries) > 1) for entry in wanted or entries]
    is_matched = is_unordered or not is_listed or all(was for _, was in expanded)
    return [path for paths, _ in expanded for path in paths], is_matched


def path_of(file: h5py.File) -> str:
    """Where an open file is now. Its name may be relative, or may have come to mean another."""
    if file.driver not in ("sec2", "stdio", "direct", "windows"):
        raise ValueError(
            f"{file.filename} is open with h5py's {file.driver!r} driver, so it cannot be reopened "
            "by path. Pass a file on disk, or the values themselves as dataset[:]."
        )
    # Other drivers have no descriptor to compare with, and Windows lets no one move an open file.
    if file.driver != "sec2" or (system.IS_WINDOWS and os.path.isabs(file.filename)):
        return str(file.filename)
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


def _is_unordered(files: Any, depth: int = 4) -> bool:
    """Whether this is a set, or a listing of a folder, or an iterator that draws from one."""
    if isinstance(files, set | frozenset) or type(files).__name__ in _UNORDERED_ITERATORS:
        return True
    if not isinstance(files, Iterator) or not depth:
        return False
    frame = getattr(files, "gi_frame", None)
    if frame and frame.f_globals.get("__name__", "").split(".")[0] in ("pathlib", "glob", "os"):
        return True
    held = [frame.f_locals.get(".0")] if frame else gc.get_referents(files)
    held += [
        each for several in held if type(several) is tuple and len(several) < 4 for each in several
    ]
    return any(isinstance(each, Iterator) and _is_unordered(each, depth - 1) for each in held)


def _text_of(path: Any) -> str:
    return path if isinstance(path, str) else os.fsdecode(path)


def is_macos_litter(path: str) -> bool:
    return os.path.basename(path).startswith("._")


def _entries(files: Any) -> list[str]:
    if hasattr(files, "read"):
        raise TypeError(
            f"`files` must be a path or a URL, but got an open {type(files).__name__}, which "
            "workers could not reopen. Pass its path, or save its bytes to a file first."
        )
    is_data = hasattr(files, "shape") and not (
        len(files.shape) == 1 and np.dtype(getattr(files.dtype, "type", object)).kind in "UO"
    )
    if isinstance(files, list | tuple) and any(hasattr(each, "shape") for each in files):
        raise TypeError(
            "`files` must be paths, but got a list of arrays. To put them end to end, write "
            "keras_h5seq.concatenate([a, b]); to train on them, H5Sequence(x=..., y=...)."
        )
    if not is_data and not isinstance(files, dict | h5py.HLObject):
        try:
            return [path_of(f) if isinstance(f, h5py.File) else _text_of(f) for f in files]
        except TypeError:
            pass
    raise TypeError(
        f"`files` must be a path, folder, glob or list of paths, but got a {type(files).__name__}. "
        "Arrays and open datasets go by keyword: H5Sequence(x=..., y=...)."
    )


def _expand(
    typed: str, options: Mapping[str, Any] | None, is_one_of_many: bool = False
) -> tuple[list[str], bool]:
    """One of many files that is missing is reported later, with all the other bad ones."""
    if isinstance(typed, Url | MemberPath):
        return [typed], False
    if os.path.isfile(typed):
        return [_absolute(str(typed))], False
    if chain := _CHAIN.fullmatch(typed):
        found, is_matched = _expand(chain[3], options, is_one_of_many)
        is_matched |= is_pattern(chain[2]) or chain[2].endswith("/") or not chain[2]
        return [MemberPath.inside(chain[1], chain[2], each) for each in found], is_matched
    if typed.startswith("file://"):
        typed = typed.removeprefix("file://")
        if not os.path.lexists(typed):  # quoted, as `Path.as_uri` writes it
            typed = urllib.request.url2pathname(typed.removeprefix("localhost"))
    elif is_url(typed):
        return _expand_url(Url.of(typed, options))
    name = typed if os.path.lexists(typed) else os.path.expanduser(typed)
    for spelling in spellings(name):
        if os.path.isdir(spelling):
            return _in_folder(_absolute(spelling)), True
        if os.path.exists(spelling):
            return [_absolute(spelling)], False
    if is_pattern(name):
        for spelling in spellings(name):
            if matches := _matching(spelling):
                return matches, True
        raise FileNotFoundError(
            f"No file matches {name} (looked from {os.getcwd()}). Check the folder and the pattern."
        )
    if is_one_of_many:
        return [_absolute(name)], False
    folder, base = os.path.split(os.path.abspath(name))
    if not os.path.isdir(folder):
        raise FileNotFoundError(
            f"{name} does not exist, nor does its folder {folder}. Check the path."
        )
    present = natural_sorted(hdf5_names(os.listdir(folder)))
    raise FileNotFoundError(
        f"{name} does not exist.{suggestion(base, present)} {folder} holds "
        f"{listing(present) or 'no HDF5 files'}. Check the path."
    )


def _expand_url(url: Url) -> tuple[list[str], bool]:
    # The brackets of an IPv6 address are no glob.
    is_folder, is_glob = url.endswith("/"), is_pattern(url.partition("://")[2].partition("/")[2])
    if not is_folder and (not is_glob or transport.exists(url)):
        return [url], False
    found = transport.matches(url, split_query(url.revealed()[0])[0] + "*" * is_folder)
    names = [each.rpartition("/")[2] for each in found]
    wanted = (
        hdf5_names(found)
        if is_folder
        else [
            each
            for each, name in zip(found, names, strict=True)
            if name and not name.startswith(("._", "?"))
        ]
    )
    if not wanted:
        raise FileNotFoundError(
            f"No file matches {url}. Check the pattern; a web server must list its folders."
        )
    return list(natural_sorted(wanted)), True


def _absolute(path: str) -> str:
    # `abspath` would cancel "link/..", which the system resolves to somewhere else.
    has_dots = ".." in path and ".." in PurePath(path).parts
    return os.path.realpath(path) if has_dots else os.path.abspath(path)


def hdf5_names(names: Sequence[str]) -> list[str]:
    """Those of a folder's files that the folder stands for."""
    shown = [name for name in names if not os.path.basename(name).startswith(".")]
    by_kind = ([name for name in shown if name.lower().endswith(kind)] for kind in _KINDS)
    return next(filter(None, by_kind), [])


def _in_folder(folder: str) -> list[str]:
    paths = hdf5_names([entry.path for entry in os.scandir(folder) if not entry.is_dir()])
    if not paths:
        raise FileNotFoundError(
            f"The folder {folder} holds no file ending in {', '.join(SUFFIXES)}. For other names "
            f"or subfolders pass a glob, such as {os.path.join(folder, '**', '*.h5')!r}."
        )
    return natural_sorted(paths)


def _matching(pattern: str) -> list[str]:
    """Folders that exist are taken literally, so that 'data [v2]/*.h5' works."""
    parts = PurePath(pattern).parts
    literal = max(n for n in range(len(parts)) if n == 0 or os.path.isdir(os.path.join(*parts[:n])))
    escaped = os.path.join(*map(glob.escape, parts[:literal]), *parts[literal:])
    return natural_sorted(
        _absolute(path)
        for path in glob.glob(escaped, recursive=True)
        if not os.path.isdir(path) and not ("._" in path and is_macos_litter(path))
    )
