"""Turning the `files` argument into a list of paths."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

import h5py
import numpy as np

from keras_h5seq.array.names import is_pattern, listing, natural_sorted, spellings, suggestion

Path = str | os.PathLike[str]
Files = Path | Iterable[Path]

SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".mat", ".nc", ".nc4", ".nxs")


def find_files(files: Any) -> tuple[list[str], bool]:
    """Absolute paths, and whether a glob or a folder, not the user, put them in order."""
    if isinstance(files, h5py.File):
        files = path_of(files)
    if isinstance(files, str | bytes | os.PathLike):
        return _expand(os.fsdecode(files))
    entries = _entries(files)
    if not entries:
        raise ValueError("`files` is empty. Pass a path, a folder, a glob or a list of paths.")
    if not isinstance(files, Sequence) and not hasattr(files, "shape"):
        entries = natural_sorted(entries)  # sets and `Path.glob` come in no fixed order
    wanted = [entry for entry in entries if not os.path.basename(entry).startswith("._")]
    expanded = [_expand(entry) for entry in wanted or entries]
    return [path for paths, _ in expanded for path in paths], all(was for _, was in expanded)


def path_of(file: h5py.File) -> str:
    if file.driver not in ("sec2", "stdio", "direct", "windows"):
        raise ValueError(
            f"{file.filename} is open with h5py's {file.driver!r} driver, so it cannot be reopened "
            "by path. Pass a file on disk, or the values themselves as dataset[:]."
        )
    return str(file.filename)


def _entries(files: Any) -> list[str]:
    is_data = hasattr(files, "shape") and not (
        len(files.shape) == 1 and np.dtype(getattr(files.dtype, "type", object)).kind in "UO"
    )
    if not is_data and not isinstance(files, dict | h5py.HLObject):
        try:
            return [path_of(f) if isinstance(f, h5py.File) else os.fsdecode(f) for f in files]
        except TypeError:
            pass
    raise TypeError(
        f"`files` must be a path, folder, glob or list of paths, but got a {type(files).__name__}. "
        "Arrays and open datasets go by keyword: H5Sequence(x=..., y=...)."
    )


def _expand(typed: str) -> tuple[list[str], bool]:
    name = typed if os.path.lexists(typed) else os.path.expanduser(typed)
    for spelling in spellings(name):
        if os.path.isdir(spelling):
            return _in_folder(_absolute(spelling)), True
        if os.path.exists(spelling):
            return [_absolute(spelling)], False
    if "://" in name:
        raise FileNotFoundError(f"{name} is a URL. Download or mount it, and pass the local path.")
    if is_pattern(name):
        for spelling in spellings(name):
            if matches := _matching(spelling):
                return matches, True
        raise FileNotFoundError(
            f"No file matches {name} (looked from {os.getcwd()}). Check the folder and the pattern."
        )
    folder, base = os.path.split(os.path.abspath(name))
    if not os.path.isdir(folder):
        raise FileNotFoundError(
            f"{name} does not exist, nor does its folder {folder}. Check the path."
        )
    present = natural_sorted(filter(_is_hdf5_name, os.listdir(folder)))
    raise FileNotFoundError(
        f"{name} does not exist.{suggestion(base, present)} {folder} holds "
        f"{listing(present) or 'no HDF5 files'}. Check the path."
    )


def _absolute(path: str) -> str:
    # `abspath` would cancel "link/..", which the system resolves to somewhere else.
    return os.path.realpath(path) if ".." in PurePath(path).parts else os.path.abspath(path)


def _is_hdf5_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


def _in_folder(folder: str) -> list[str]:
    paths = [os.path.join(folder, name) for name in os.listdir(folder) if _is_hdf5_name(name)]
    paths = [path for path in paths if not os.path.isdir(path)]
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
        if not os.path.isdir(path) and not os.path.basename(path).startswith("._")
    )
