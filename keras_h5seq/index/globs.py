"""Globs over files, which mean the same on a disk, on a server and in an archive.

`*` stays within one folder, and `**` stands for any number of folders. No wildcard finds a name
that starts with a dot. Python's `glob` and fsspec's both take a folder that they fail to list for
an empty one, so the folders are walked here.
"""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Callable, Iterable
from typing import Any

from keras_h5seq.io.mirrored import background
from keras_h5seq.io.remote import transport
from keras_h5seq.io.remote.urls import Url, split_query
from keras_h5seq.names import is_pattern

# The names in a folder. Those of subfolders end in a slash.
Names = list[str]
# Gives the names in a folder, or at least those that fit one of the pattern's parts.
FolderLister = Callable[[str, list[str]], Names]

# File systems make these folders for themselves, and let no user list them.
_SYSTEM_FOLDERS = ("lost+found", "System Volume Information", "$RECYCLE.BIN")


class _Pattern:
    """A glob, and the positions among its parts that the steps of a name may have led to."""

    def __init__(self, text: str, normcase: Callable[[str], str] = str) -> None:
        self.parts = [normcase(part) for part in text.split("/")]
        self.end = len(self.parts)
        self._normcase = normcase

    def next_parts(self, positions: set[int]) -> dict[int, str]:
        """The parts that the next step of a name may match, by their positions."""
        parts: dict[int, str] = {}
        for position, part in enumerate(self.parts):
            follows_any_folders = parts.get(position - 1) == "**"  # which may stand for none
            if position in positions or follows_any_folders:
                parts[position] = part
        return parts

    def advance(self, positions: set[int], name: str) -> set[int]:
        for step in name.split("/"):
            parts = self.next_parts(positions)
            positions = set()
            for position, part in parts.items():
                if _matches_step(self._normcase(step), part):
                    positions.add(position + 1)
                    if part == "**":
                        positions.add(position)  # it may stand for more folders than this one
        return positions


def matches(name: str, pattern: str) -> bool:
    parsed = _Pattern(pattern)
    return parsed.end in parsed.advance({0}, name)


def find_on_disk(folder: str, pattern: str) -> list[str]:
    """The paths of the files under `folder` that match. Raises if a folder cannot be listed."""

    def list_folder(subfolder: str, parts: list[str]) -> Names:
        path = os.path.join(folder, subfolder)
        try:
            return _list_on_disk(path, parts)
        except OSError as error:
            raise type(error)(
                f"The folder {path} cannot be listed ({error.strerror}), so files that match "
                f"{pattern!r} may be missing. Mend that, or pass a glob that leaves the folder out."
            ) from error

    names = _walk(_Pattern(pattern, os.path.normcase), list_folder, map)
    return [os.path.join(folder, name) for name in names]


def find_on_server(url: Url, pattern: str) -> list[Url]:
    """The files that `pattern`, a glob on the server of `url`, stands for."""
    whole, options = url.revealed()
    _, query = split_query(whole)
    steps = pattern.split("/")
    # Only what follows the host can be a glob: an IPv6 address has brackets too.
    first_wildcard = next(n for n, step in enumerate(steps) if n > 2 and is_pattern(step))
    folder = "/".join(steps[:first_wildcard]) + "/"

    def list_folder(subfolder: str, parts: list[str]) -> Names:
        try:
            return transport.names_in(Url.of(folder + subfolder, options), is_deep="**" in parts)
        except FileNotFoundError:
            if subfolder:  # which its parent has just listed
                raise
            return []

    names = _walk(_Pattern("/".join(steps[first_wildcard:])), list_folder, background().map)
    suffix = f"?{query}" if query else ""
    return [Url.of(folder + name + suffix, options) for name in names]


def _walk(
    pattern: _Pattern, list_folder: FolderLister, map_folders: Callable[..., Iterable[Any]]
) -> Names:
    """The files that match, a level at a time. Only folders that may lead to one are listed."""
    files = []
    level = {"": {0}}
    while level:
        wanted = [list(pattern.next_parts(positions).values()) for positions in level.values()]
        listings = map_folders(list_folder, level, wanted)
        next_level = {}
        for (folder, positions), names in zip(level.items(), listings, strict=True):
            for name in names:
                reached = pattern.advance(positions, name.removesuffix("/"))
                if not name.endswith("/"):
                    if pattern.end in reached:
                        files.append(folder + name)
                elif reached - {pattern.end}:
                    next_level[folder + name] = reached
        level = next_level
    return files


def _list_on_disk(folder: str, parts: list[str]) -> Names:
    if not any(map(is_pattern, parts)):
        # Asking for a name spares listing a large folder, and finds "." and ".." too.
        return [name for part in parts for name in _entry_called(folder, part)]
    names = []
    with os.scandir(folder) as entries:
        for entry in entries:
            is_link = entry.is_symlink()
            is_folder = os.path.isdir(entry) if is_link else entry.is_dir()
            if not is_folder:
                names.append(entry.name)
            elif entry.name not in _SYSTEM_FOLDERS and not (is_link and _leads_back(entry)):
                names.append(f"{entry.name}/")
    return names


def _entry_called(folder: str, name: str) -> Names:
    path = os.path.join(folder, name)
    try:
        os.lstat(path)
    except FileNotFoundError:
        return []
    if os.path.isdir(path):
        return [f"{name}/"]
    return [name]


def _leads_back(link: os.DirEntry[str]) -> bool:
    """Whether a link leads to a folder on the way to that link, and so round in a circle."""
    target = os.path.realpath(link)
    folder = os.path.dirname(link)
    while os.path.realpath(folder) != target:
        parent = os.path.dirname(folder)
        if parent == folder:
            return False
        folder = parent
    return True


def _matches_step(step: str, part: str) -> bool:
    if step.startswith(".") and not part.startswith("."):
        return False
    return step == part or fnmatch.fnmatchcase(step, part)
