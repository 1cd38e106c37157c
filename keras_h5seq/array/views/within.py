"""Catalogues of (file, row): from a file's name, and a row counted from its start, to a row."""

from __future__ import annotations

import collections
import os
import pathlib
from typing import Any

import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.names import as_text, listing, suggestion
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.rows import Rows


def rows_within(base: Lazy, rows: Any, within: Any) -> Rows:
    catalog, numbers = base.catalog, np.asarray(rows)
    if catalog is None or catalog.picks is not None:
        raise TypeError(
            f"`within` needs rows as they lie in files, but {base.label} is in memory or was "
            "reordered by take()."
        )
    names = np.asarray(within, object)
    if numbers.dtype.kind not in "iu" or names.shape != numbers.shape[: names.ndim]:
        raise ValueError(
            f"`rows` must be integers and `within` a file for each, but they are {numbers.dtype} "
            f"{numbers.shape} and {names.shape}."
        )
    distinct = list(dict.fromkeys(names.flat))
    known = dict(zip(distinct, files_called(distinct, catalog), strict=True))
    owners = np.array([known[name] for name in names.flat], np.int64)
    owners = np.broadcast_to(
        owners.reshape(names.shape + (1,) * (numbers.ndim - names.ndim)), numbers.shape
    )
    # The first run of datasets from each file.
    firsts = np.flatnonzero(np.diff(catalog.owners, prepend=-1))[::-1]
    starts, stops = np.zeros((2, len(catalog.files)), np.int64)
    starts[catalog.owners[firsts]] = catalog.bounds[firsts]
    stops[catalog.owners[firsts]] = catalog.bounds[np.append(len(catalog.keys), firsts[:-1])]
    counts, numbers = (stops - starts)[owners], numbers.astype(np.int64)
    if (is_outside := (numbers < -counts) | (numbers >= counts)).any():
        at = int(is_outside.argmax())
        raise IndexError(
            f"Row {numbers.flat[at]} (number {at:,} of those asked for) is out of range for the "
            f"{counts.flat[at]:,} rows of {catalog.files[owners.flat[at]].path}."
        )
    found: Rows = starts[owners] + numbers % counts
    return found


def files_called(names: list[Any], catalog: Catalog) -> list[int]:
    """The number of the file that each name stands for: a path, the end of one, or a stem."""
    known: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for number, file in enumerate(catalog.files):
        steps = pathlib.PurePath(file.path.partition("::")[0]).parts
        ends = ["/".join(steps[n:]) for n in range(1, len(steps))]
        for alias in (file.path, *ends, os.path.splitext(steps[-1])[0]):
            known[alias].setdefault(file.key, number)
    numbers: list[int] = []
    for given in names:
        name = os.fspath(given) if isinstance(given, os.PathLike) else str(as_text(given))
        matches = (
            known.get(name.replace(os.sep, "/"))
            or known.get(name)
            or known.get(os.path.abspath(name), {})
        )
        if len(matches) != 1:
            paths = [catalog.files[n].path for n in matches.values()]
            present = [os.path.basename(file.path) for file in catalog.files]
            fault = (
                f"fits several files: {listing(paths)}. Give more of its path."
                if paths
                else f"is none of the files of {catalog.label}.{suggestion(name, present)}"
            )
            raise (ValueError if paths else KeyError)(f"{name!r} {fault}")
        numbers += matches.values()
    return numbers


def warn_of_repeated_files(base: Lazy) -> None:
    catalog = base.catalog
    if catalog is None or catalog.picks is not None or np.diff(catalog.bounds).max() < 2:
        return
    if (distinct := len({file.key for file in catalog.files})) < len(catalog.files):
        notify.warn(
            f"The list of files for {catalog.label} has {len(catalog.files):,} entries but only "
            f"{distinct:,} files, and each entry adds all its rows, so take() counts through "
            f"{base.shape[0]:,}. For a catalogue of (file, row), list each file once and pass "
            "take(rows, within=files)."
        )
