"""Catalogues of (file, row): from a file's name, and a row counted from its start, to a row."""

from __future__ import annotations

import collections
import os
import pathlib
from typing import Any

import numpy as np

from keras_h5seq.array.lazy import Lazy
from keras_h5seq.names import as_text, listing, suggestion
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.rows import Rows, with_trailing_axes


def rows_within(base: Lazy, rows: Any, within: Any) -> Rows:
    """The rows of `base` that are `rows` counted from the start of the files named in `within`."""
    catalog = base.catalog
    numbers = np.asarray(rows)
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
    owners = with_trailing_axes(owners.reshape(names.shape), numbers.ndim)
    owners = np.broadcast_to(owners, numbers.shape)
    starts, stops = _bounds_of_files(catalog)
    counts = (stops - starts)[owners]
    numbers = numbers.astype(np.int64)
    is_outside = (numbers < -counts) | (numbers >= counts)
    if is_outside.any():
        position = int(is_outside.argmax())
        path = catalog.files[owners.flat[position]].path
        raise IndexError(
            f"Row {numbers.flat[position]} (number {position:,} of those asked for) is out of "
            f"range for the {counts.flat[position]:,} rows of {path}."
        )
    found: Rows = starts[owners] + numbers % counts
    return found


def _bounds_of_files(catalog: Catalog) -> tuple[Rows, Rows]:
    """Where the first run of datasets from each file starts and stops."""
    run_starts = np.flatnonzero(np.diff(catalog.owners, prepend=-1))
    run_stops = np.append(run_starts[1:], len(catalog.keys))
    files, first_runs = np.unique(catalog.owners[run_starts], return_index=True)
    starts, stops = np.zeros((2, len(catalog.files)), np.int64)
    starts[files] = catalog.bounds[run_starts[first_runs]]
    stops[files] = catalog.bounds[run_stops[first_runs]]
    return starts, stops


def files_called(names: list[Any], catalog: Catalog) -> list[int]:
    """The number of the file that each name stands for: a path, the end of one, or a stem."""
    # By each name that a file may go by, and then by the file's key: its number.
    known: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for number, file in enumerate(catalog.files):
        steps = pathlib.PurePath(file.path.partition("::")[0]).parts
        ends = ["/".join(steps[start:]) for start in range(1, len(steps))]
        stem = os.path.splitext(steps[-1])[0]
        for alias in (file.path, *ends, stem):
            known[alias].setdefault(file.key, number)
    numbers: list[int] = []
    for given in names:
        name = os.fspath(given) if isinstance(given, os.PathLike) else str(as_text(given))
        matches = (
            known.get(name.replace(os.sep, "/"))
            or known.get(name)
            or known.get(os.path.abspath(name))
        )
        if not matches:
            present = [os.path.basename(file.path) for file in catalog.files]
            raise KeyError(
                f"{name!r} is none of the files of {catalog.label}.{suggestion(name, present)}"
            )
        if len(matches) > 1:
            paths = [catalog.files[number].path for number in matches.values()]
            raise ValueError(
                f"{name!r} fits several files: {listing(paths)}. Give more of its path."
            )
        numbers += matches.values()
    return numbers


def require_each_file_once(base: Lazy) -> None:
    """Raise if `files` names one file several times, as a column of a catalogue would."""
    catalog = base.catalog
    if catalog is None or catalog.picks is not None or np.diff(catalog.bounds).max() < 2:
        return
    distinct = len({file.key for file in catalog.files})
    if distinct < len(catalog.files):
        raise ValueError(
            f"The list of files for {catalog.label} has {len(catalog.files):,} entries but only "
            f"{distinct:,} files, and each entry adds all its rows, so take() would count "
            f"through {base.shape[0]:,}. For a catalogue of (file, row), list each file once and "
            "pass take(rows, within=files). To repeat a file, join its arrays with concatenate()."
        )
