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
_PICTURE_SIZE = (224, 224)


def loader_for(options: argparse.Namespace) -> Any:
    """The user's own loader, given as module:name, or else one over the files."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # no model runs, and it logs when on
    own = _OWN_LOADER.fullmatch(options.files[0])
    if own and len(options.files) == 1 and not os.path.exists(own[0]):
        return _imported(*own.groups())
    if options.x:
        x, y = _named(options)
    else:
        x, y = _suggested(options)
    from keras_h5seq import H5Sequence  # only now, since importing Keras takes seconds

    return H5Sequence(x=x, y=y, batch_size=options.batch_size)


def _imported(module: str, name: str) -> Any:
    """The loader of that name in a module, or what a function or class of that name gives."""
    from keras_h5seq import H5Sequence

    sys.path.insert(0, os.getcwd())  # as `python -m` has it
    found = importlib.import_module(module.removesuffix(".py"))
    try:
        loader: Any = functools.reduce(getattr, name.split("."), found)
    except AttributeError:
        raise LookupError(f"The module {module} has no {name!r}. Name a loader in it.") from None
    if callable(loader) and not isinstance(loader, H5Sequence):
        return loader()
    return loader


def _suggested(options: argparse.Namespace) -> tuple[H5Array, H5Array | None]:
    """The `x` and `y` that `inspect` would suggest."""
    sets, errors = like_files(options.files, options.locking, options.storage_options)
    if errors:
        raise ValueError(errors[0])
    if len(sets) > 1:
        raise ValueError("The files are of several kinds. Check one kind at a time, or pass -x.")
    advice = advise(sets[0])
    if advice.snippet is None:
        raise ValueError(f"{advice.suggestion.reason} Name the input with -x.")
    print(f"Checking {printable(advice.snippet)}\n")
    paths = [survey.path for survey in sets[0]]
    x, *others = (
        _without_large_copy(functools.partial(call.build, paths, locking=options.locking))
        for call in advice.suggestion.arrays
    )
    return x, next(iter(others), None)


def _named(options: argparse.Namespace) -> tuple[H5Array, H5Array | None]:
    """The `x` and `y` that the options name."""
    x = _open(options, options.x, options.x_fields, options.axis)
    if not (options.y or options.y_fields):
        return x, None
    y_key = options.y or options.x
    y = _open(options, y_key, options.y_fields, options.axis)
    if len(y) != len(x) and options.axis:  # labels may be a column beside samples that come last
        with contextlib.suppress(ValueError):
            column = _open(options, y_key, options.y_fields, axis=0)
            if len(column) == len(x):
                return x, column
    return x, y


def _open(options: argparse.Namespace, key: str, fields: list[str] | None, axis: int) -> H5Array:
    """An array of numbers from the dataset `key`. Samples that differ in shape are padded."""
    make = functools.partial(
        H5Array,
        options.files,
        key,
        fields=fields[0] if fields and len(fields) == 1 else fields,
        axis=axis,
        stack=options.stack,
        unpack=options.unpack,
        locking=options.locking,
        storage_options=options.storage_options,
    )
    try:
        return _as_numbers(_without_large_copy(make))
    except ValueError as error:
        if "ragged=True" not in str(error):
            raise
        return _as_numbers(_without_large_copy(functools.partial(make, ragged=True)))


def _as_numbers(array: H5Array) -> H5Array:
    """`array` with its pictures decoded, its ragged rows padded, or its text encoded."""
    if _holds_pictures(array):
        return array.images(_PICTURE_SIZE)
    if lazy_of(array).is_ragged:
        return array.pad()
    if array.dtype.kind in "OS":
        return array.encode()
    return array


def _holds_pictures(array: H5Array) -> bool:
    holds_bytes = array.dtype.kind in "OSV" or (array.dtype.itemsize == 1 and array.ndim == 2)
    if not holds_bytes or array.dtype.names:
        return False
    first = array[0]
    return not isinstance(first, str | float) and is_picture(first)


def _without_large_copy(make: Callable[..., H5Array]) -> H5Array:
    """The array that `make` gives, with `cache=False` if it would decode much into a copy."""
    array = make()
    lazy = lazy_of(array)
    may_have_copy = lazy.cost or isinstance(lazy, View)
    if may_have_copy and len(array) * lazy.row_bytes > _LARGEST_COPY:
        return make(cache=False)
    return array
