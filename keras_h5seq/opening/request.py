"""The checked arguments of an `H5Array`."""

from __future__ import annotations

import dataclasses
import os
import shlex
from collections.abc import Hashable, Iterable
from typing import Any, Literal

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.index.paths import find_files
from keras_h5seq.io.cache_paths import CacheSetting
from keras_h5seq.io.remote.urls import Url, is_url

CacheOption = Literal["auto", False] | str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class ArrayRequest:
    """What an `H5Array` is to read. Most fields are its arguments.

    Attributes:
        typed: The path, folder or glob as the user gave it; empty for a list.
        is_matched: Whether a glob or a folder chose the files.
        fields: One label, or a list of them.
        cache: "auto", False or an absolute path.
    """

    paths: list[str]
    typed: str
    is_matched: bool
    keys: tuple[str, ...] | None
    stack: bool
    axis: int
    select: Any
    fields: Any
    unpack: bool
    ragged: bool
    cache: CacheSetting
    locking: bool | None
    on_bad_files: str

    @property
    def has_field_list(self) -> bool:
        return isinstance(self.fields, list | tuple)

    @property
    def place(self) -> str:
        """The files, as messages name them."""
        others = len(self.paths) - 1
        if not others:
            return self.paths[0]
        noun = "file" if others == 1 else "files"
        return f"{self.paths[0]} and {others:,} more {noun}"

    def repack_command(self) -> str:
        """The command that rewrites this array in a layout that is quick to read."""
        if self.typed:
            files = shlex.quote(self.typed)
        else:
            files = shlex.join(self.paths[:3])
            if len(self.paths) > 3:
                files += " ..."
        words = ["keras-h5seq repack", files, "-o repacked.h5"]
        if self.keys and (self.stack or self.axis):
            words.append(f"--keys {shlex.quote(self.keys[0])}")
        if self.stack:
            words.append("--stack")
        if self.axis:
            words.append(f"--axis={self.axis}")
        return " ".join(words)


def make_request(
    files: Any,
    key: Any = None,
    *,
    stack: Any = False,
    axis: Any = 0,
    select: Any = None,
    fields: Any = None,
    unpack: Any = None,
    ragged: Any = False,
    cache: Any = "auto",
    locking: Any = None,
    storage_options: Any = None,
    on_bad_files: Any = "error",
) -> ArrayRequest:
    """Check the arguments of an `H5Array`, and find its files."""
    stack = arguments.flag("stack", stack)
    axis = arguments.integer("axis", axis)
    if stack and axis != 0:
        raise ValueError(
            f"stack=True makes each dataset one sample, so no axis counts samples, but got "
            f"axis={axis}. Leave out one of the two."
        )
    paths, is_matched = find_files(files, storage_options)
    return ArrayRequest(
        paths=paths,
        typed=_without_secrets(files),
        is_matched=is_matched,
        keys=keys_of(key),
        stack=stack,
        axis=axis,
        select=select,
        fields=_fields(fields),
        unpack=arguments.optional_flag("unpack", unpack) is not False,
        ragged=arguments.flag("ragged", ragged),
        cache=cache_option(cache),
        locking=arguments.optional_flag("locking", locking),
        on_bad_files=arguments.choice("on_bad_files", on_bad_files, ("error", "warn")),
    )


def _without_secrets(files: object) -> str:
    """A path, glob or URL as it was typed, fit for a message; empty for anything else."""
    if not isinstance(files, str | os.PathLike):
        return ""
    links = []
    for link in os.path.expanduser(files).split("::"):
        if is_url(link) and not link.startswith(("zip:", "tar:")):
            link = str(Url.of(link, None))
        links.append(link)
    return "::".join(links)


def cache_option(cache: Any) -> CacheSetting:
    if cache is False:
        return False
    if cache is True or (isinstance(cache, str) and cache == "auto"):
        return "auto"
    if not isinstance(cache, str | os.PathLike) or cache == "":
        raise TypeError(f"`cache` must be 'auto', False or a folder, but got {cache!r}.")
    folder: str = os.path.abspath(os.path.expanduser(cache))
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise NotADirectoryError(
            f"`cache` must be a folder, but {folder} is a file. Name a folder."
        )
    return folder


def keys_of(key: Any) -> tuple[str, ...] | None:
    if key is None:
        return None
    keys = (key,)
    if isinstance(key, Iterable) and not isinstance(key, str):
        keys = tuple(key)
    if not keys or not all(isinstance(name, str) and name for name in keys):
        raise TypeError(
            f"`key` must be a dataset name, a glob or a list of names, but got {key!r:.80}."
        )
    return tuple(map(str, keys))


def _fields(fields: Any) -> Hashable | list[Hashable]:
    # A tuple may be one label of a MultiIndex, so only the frame can tell.
    if isinstance(fields, Iterable) and not isinstance(fields, str | tuple):
        fields = list(map(_as_python_value, fields))
    names = fields if isinstance(fields, list | tuple) else [fields]
    if not names or not all(isinstance(name, Hashable) for name in names):
        raise TypeError(f"`fields` must be a column's label or a list of them, but got {fields!r}.")
    checked: Hashable | list[Hashable] = fields
    return checked


def _as_python_value(label: object) -> object:
    if isinstance(label, np.generic):
        return label.item()
    return label
