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
from keras_h5seq.io.remote.urls import Url, is_url

CacheOption = Literal["auto", False] | str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class ArrayRequest:
    """What to read.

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
    fields: Hashable | list[Hashable]
    unpack: bool | None
    ragged: bool
    cache: str | Literal[False]
    locking: bool | None
    on_bad_files: str

    @property
    def place(self) -> str:
        """The files, as messages name them."""
        others = len(self.paths) - 1
        return self.paths[0] + (f" and {others:,} more file{'s' * (others > 1)}" if others else "")

    def repack_command(self) -> str:
        listed = shlex.join(self.paths[:3]) + " ..." * (len(self.paths) > 3)
        files = shlex.quote(self.typed) if self.typed else listed
        options = " --stack" * self.stack + f" --axis={self.axis}" * bool(self.axis)
        keys = f" --keys {shlex.quote(self.keys[0])}" if options and self.keys else ""
        return f"keras-h5seq repack {files} -o repacked.h5{keys}{options}"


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
    stack, axis = arguments.flag("stack", stack), arguments.integer("axis", axis)
    if stack and axis != 0:
        raise ValueError(
            f"stack=True makes each dataset one sample, so no axis counts samples, but got "
            f"axis={axis}. Leave out one of the two."
        )
    paths, is_matched = find_files(files, storage_options)
    typed = os.path.expanduser(files) if isinstance(files, str | os.PathLike) else ""
    return ArrayRequest(
        paths=paths,
        typed="::".join(
            str(Url.of(each, None))
            if is_url(each) and not each.startswith(("zip:", "tar:"))
            else each
            for each in typed.split("::")
        ),
        is_matched=is_matched,
        keys=keys_of(key),
        stack=stack,
        axis=axis,
        select=select,
        fields=_fields(fields),
        unpack=arguments.optional_flag("unpack", unpack),
        ragged=arguments.flag("ragged", ragged),
        cache=cache_option(cache),
        locking=arguments.optional_flag("locking", locking),
        on_bad_files=arguments.choice("on_bad_files", on_bad_files, ("error", "warn")),
    )


def cache_option(cache: Any) -> str | Literal[False]:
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
    keys = tuple(key) if isinstance(key, Iterable) and not isinstance(key, str) else (key,)
    if not keys or not all(isinstance(name, str) and name for name in keys):
        raise TypeError(
            f"`key` must be a dataset name, a glob or a list of names, but got {key!r:.80}."
        )
    return tuple(map(str, keys))


def _fields(fields: Any) -> Hashable | list[Hashable]:
    # A tuple may be one label of a MultiIndex, so only the frame can tell.
    if isinstance(fields, Iterable) and not isinstance(fields, str | tuple):
        fields = [name.item() if isinstance(name, np.generic) else name for name in fields]
    names = fields if isinstance(fields, list | tuple) else [fields]
    if not names or not all(isinstance(name, Hashable) for name in names):
        raise TypeError(f"`fields` must be a column's label or a list of them, but got {fields!r}.")
    checked: Hashable | list[Hashable] = fields
    return checked
