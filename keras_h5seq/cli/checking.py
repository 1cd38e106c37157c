"""`keras-h5seq check`: from the command line to a loader."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from keras_h5seq import H5Array
from keras_h5seq.array.h5array import lazy_of
from keras_h5seq.array.lazy import View
from keras_h5seq.cli.inspection import like_files, printable
from keras_h5seq.cli.suggest.advice import advise
from keras_h5seq.cli.survey import is_picture

# `check` reads a sample, which is no reason to decode more than this into a copy.
_LARGEST_COPY = 2**29
_OWN_LOADER = re.compile(r"([A-Za-z_][\w.]*):([A-Za-z_][\w.]*)")


def loader_for(options: argparse.Namespace) -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # no model runs, and it logs when on
    own = _OWN_LOADER.fullmatch(options.files[0])
    if own and len(options.files) == 1 and not os.path.exists(own[0]):
        return _imported(own[1], own[2])
    x, y = _named(options) if options.x else _suggested(options)
    from keras_h5seq import H5Sequence

    return H5Sequence(x=x, y=y, batch_size=options.batch_size)


def _imported(module: str, name: str) -> Any:
    """A loader, or what a function or class of no arguments gives."""
    from keras_h5seq import H5Sequence

    sys.path.insert(0, os.getcwd())  # as `python -m` has it
    found = importlib.import_module(module.removesuffix(".py"))
    try:
        loader: Any = functools.reduce(getattr, name.split("."), found)
    except AttributeError:
        raise LookupError(f"The module {module} has no {name!r}. Name a loader in it.") from None
    return loader() if callable(loader) and not isinstance(loader, H5Sequence) else loader


def _suggested(options: argparse.Namespace) -> tuple[H5Array, H5Array | None]:
    sets, errors = like_files(options.files, options.locking, options.storage_options)
    if errors or len(sets) > 1:
        raise ValueError(
            errors[0]
            if errors
            else "The files are of several kinds. Check one kind at a time, or pass -x."
        )
    advice, paths = advise(sets[0]), [each.path for each in sets[0]]
    if advice.snippet is None:
        raise ValueError(f"{advice.suggestion.reason} Name the input with -x.")
    print(f"Checking {printable(advice.snippet)}\n")
    x, *y = (
        _without_large_copy(functools.partial(call.build, paths, locking=options.locking))
        for call in advice.suggestion.arrays
    )
    return x, next(iter(y), None)


def _named(options: argparse.Namespace) -> tuple[H5Array, H5Array | None]:
    def opened(key: str, fields: list[str] | None, axis: int) -> H5Array:
        names = ("stack", "unpack", "locking", "storage_options")
        picked = fields[0] if fields and len(fields) == 1 else fields
        make = functools.partial(
            H5Array,
            options.files,
            key,
            fields=picked,
            axis=axis,
            **{n: getattr(options, n) for n in names},
        )
        try:
            return _as_numbers(_without_large_copy(make))
        except ValueError as error:
            if "ragged=True" not in str(error):
                raise
            return _as_numbers(_without_large_copy(functools.partial(make, ragged=True)))

    x = opened(options.x, options.x_fields, options.axis)
    if not (options.y or options.y_fields):
        return x, None
    y = opened(options.y or options.x, options.y_fields, options.axis)
    if len(y) != len(x) and options.axis:  # labels may be a column beside samples that come last
        with contextlib.suppress(ValueError):
            column = opened(options.y or options.x, options.y_fields, 0)
            y = column if len(column) == len(x) else y
    return x, y


def _as_numbers(array: H5Array) -> H5Array:
    lazy = lazy_of(array)
    is_bytes = array.dtype.kind in "OSV" or (array.dtype.itemsize == 1 and array.ndim == 2)
    if (
        is_bytes
        and not array.dtype.names
        and not isinstance(array[0], str | float)
        and is_picture(array[0])
    ):
        return array.images((224, 224))
    if lazy.element is not None:
        return array.pad()
    return array.encode() if array.dtype.kind in "OS" else array


def _without_large_copy(make: Callable[..., H5Array]) -> H5Array:
    array = make()
    lazy = lazy_of(array)
    is_large = len(array) * lazy.row_bytes > _LARGEST_COPY
    return make(cache=False) if is_large and (lazy.cost or isinstance(lazy, View)) else array
