"""Turning a loader's arguments `x`, `y` and `sample_weight` into arrays that line up."""

from __future__ import annotations

import dataclasses
import numbers
import os
from typing import Any, cast

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.adapters import lazy_from
from keras_h5seq.array.h5array import H5Array, lazy_of
from keras_h5seq.array.in_memory import in_memory
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.stored import open_stored
from keras_h5seq.array.views.indexes import require_index_in_order
from keras_h5seq.array.views.lining_up import require_lined_up
from keras_h5seq.opening.request import ArrayRequest, cache_option, keys_of, make_request
from keras_h5seq.rows import Array
from keras_h5seq.sequence import nests

LoaderSource = Lazy | Array


@dataclasses.dataclass(frozen=True)
class _DatasetName:
    """A source that is yet to be opened. None stands for the file's only dataset."""

    key: str | None


def sort_arguments(files: Any, x: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any, Any]:
    """The same four, each in its place. In `H5Sequence(x, y)`, they come one place early."""
    if not _is_data(
        files, has_names=_has_names([x, y, sample_weight]) or (x is None and y is None)
    ):
        return files, x, y, sample_weight
    if x is None:
        return None, files, y, sample_weight
    if y is not None and sample_weight is not None:
        raise TypeError(
            "With arrays first, the arguments are H5Sequence(x, y, sample_weight), but there are "
            "four. Pass several inputs as a list or a dict."
        )
    return None, files, x, sample_weight if y is None else y


def _is_data(given: Any, has_names: bool) -> bool:
    """Whether the first argument is `x`. A column of text is paths only if names need files."""
    if isinstance(given, dict):
        return True
    if isinstance(given, list | tuple):
        return bool(given) and (isinstance(given[0], numbers.Number) or _is_data(given[0], False))
    shape = getattr(given, "shape", None)
    if not shape:
        return False
    is_in_memory = isinstance(given, np.ndarray) or hasattr(given, "iloc")
    may_be_paths = is_in_memory and len(shape) == 1 and given.dtype.kind in "OSUT"
    return not (may_be_paths and has_names and _is_path(next(iter(given), "")))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _has_names(given: Any) -> bool:
    if isinstance(given, dict):
        given = list(given.values())
    if isinstance(given, list | tuple):
        return any(map(_has_names, given))
    return isinstance(given, str)


def open_parts(
    files: Any, x: Any, y: Any, sample_weight: Any, **options: Any
) -> tuple[tuple[Any, ...], ArrayRequest | None]:
    """`(x,)`, `(x, y)` or `(x, y, sample_weight)`, each a `LoaderSource` or a nest of them.

    With them comes the request for `files`, if there are any.
    `options` are arguments of `H5Array`, for the sources that are names.
    """
    arguments.flag("stack", options["stack"])
    arguments.choice("on_bad_files", options["on_bad_files"], ("error", "warn"))
    cache = cache_option(options["cache"])
    locking = arguments.optional_flag("locking", options["locking"])
    if files is None and x is None:
        raise TypeError(
            "H5Sequence needs data: pass files and dataset names, as in "
            "H5Sequence('train.h5', 'images', 'labels'), or arrays, as in H5Sequence(x, y)."
        )
    if sample_weight is not None and y is None:
        raise ValueError("`sample_weight` weighs the loss on `y`, but no `y` was given.")
    request = None
    if files is not None:
        request = make_request(files, **options)
    given_arrays = {}

    def as_source(given: Any, name: str) -> LoaderSource | _DatasetName:
        given_arrays[name] = given
        return _as_source(given, name, request, cache, locking)

    parts: tuple[Any, ...] = (nests.build(as_source, x, "x"),)
    if y is not None:
        parts += (nests.build(as_source, y, "y"),)
    if sample_weight is not None:
        parts += (nests.build(as_source, sample_weight, "sample_weight"),)
    if request:
        parts = _with_names_opened(parts, request)

    named = list(nests.batch_leaves(parts))
    require_lined_up(named)
    catalogs = [source.catalog for _, source in named if isinstance(source, Lazy)]
    for name, given in given_arrays.items():
        require_index_in_order(name, given, catalogs)
    return parts, request


def open_beside(
    given: Any, name: str, named: list[tuple[str, LoaderSource]], request: ArrayRequest | None
) -> LoaderSource:
    """One more source, which must line up with those of a loader."""
    unopened = _as_source(given, name, request, "auto", None)
    opened = _with_names_opened((unopened,), request) if request else (unopened,)
    source = cast(LoaderSource, opened[0])
    require_lined_up([*named, (name, source)])
    catalogs = [other.catalog for _, other in named if isinstance(other, Lazy)]
    require_index_in_order(name, given, catalogs)
    return source


def _as_source(
    given: Any, name: str, request: ArrayRequest | None, cache: Any, locking: bool | None
) -> LoaderSource | _DatasetName:
    if isinstance(given, H5Array):
        return lazy_of(given)
    if given is not None and not isinstance(given, str):
        return lazy_from(given, cache, locking) or in_memory(given, name)
    if request is None:
        raise TypeError(
            f"`{name}` is the dataset name {given!r}, but no `files` were given. Pass "
            f"the file first, or {name}=H5Array(path, key)."
        )
    return _DatasetName(given)


def _with_names_opened(parts: tuple[Any, ...], request: ArrayRequest) -> Any:
    """`parts` with a stored array for each name. All are opened together, in one scan."""
    leaves = [source for _, source in nests.batch_leaves(parts)]
    names = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, _DatasetName)))
    if not names:
        return parts
    requests = [dataclasses.replace(request, keys=keys_of(name.key)) for name in names]
    opened = dict(zip(names, open_stored(requests), strict=True))
    return nests.mapped(
        lambda leaf: opened[leaf] if isinstance(leaf, _DatasetName) else leaf, parts
    )
