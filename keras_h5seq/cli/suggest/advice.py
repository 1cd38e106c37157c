"""From a set of like files to a first line of code that was tried, and what to watch for."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import shlex
import warnings
from typing import Any

from keras_h5seq.array.h5array import lazy_of
from keras_h5seq.cli.suggest import known
from keras_h5seq.cli.suggest.call import Suggestion
from keras_h5seq.cli.suggest.guess import guess
from keras_h5seq.cli.suggest.summary import FileSetSummary
from keras_h5seq.cli.survey import Survey
from keras_h5seq.index.locating import open_files
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.paths import MemberPath, find_files
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.io.remote.urls import Url, split_query
from keras_h5seq.opening.pairing import require_paired
from keras_h5seq.write.repack_plan import RepackSelection, plan_outputs

_BATCH_VALUES = 2**27


@dataclasses.dataclass(frozen=True)
class Advice:
    """`notes` start with the reason. `snippet` is None where the evidence is weak."""

    suggestion: Suggestion
    snippet: str | None
    notes: list[str]


def advise(surveys: list[Survey]) -> Advice:
    if surveys[0].problem:
        return Advice(Suggestion(surveys[0].problem), None, [])
    with contextlib.closing(ScannedFile(surveys[0].file, {})) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        summary = FileSetSummary(surveys, _files([each.path for each in surveys]), file)
        found = next(filter(None, (recognise(summary) for recognise in known.RECOGNISERS)), None)
        found, values = _tried(found or guess(summary), summary)
        if found.x is None:
            return Advice(found, None, [found.reason])
        line = found.text(summary.files, max(1, min(32, _BATCH_VALUES // max(1, values))))
        return Advice(found, line, [found.reason, *found.notes, *_notes(found, summary)])


def _tried(found: Suggestion, summary: FileSetSummary) -> tuple[Suggestion, int]:
    """The suggestion, less whatever does not hold, and the values in one of its samples."""
    if found.x is None:
        return found, 0
    x, y = summary.built(found.x), summary.built(found.y) if found.y else None
    if x is None or x.dtype.kind not in "biufc":
        return Suggestion(
            f"{found.x.key!r} looks like the input, but cannot be read as one array."
        ), 0
    with contextlib.suppress(ValueError):
        if y is not None and len(y) == len(x) and y.dtype.kind in "biufc":
            first, second = lazy_of(x).catalog, lazy_of(y).catalog
            if first and second:
                require_paired(("x", "y"), first, second)
            return found, math.prod(x.shape[1:])
    note = (
        found.y and f"{found.y.key!r} does not line up with it after all, so the line has no `y`."
    )
    notes = (*found.notes, note) if note else found.notes
    return dataclasses.replace(found, y=None, notes=notes), math.prod(x.shape[1:])


def _files(paths: list[str]) -> Any:
    """The paths as one name or glob, if there is one that gives exactly them."""
    if len(paths) == 1:
        return str(paths[0])
    if all(isinstance(each, MemberPath) for each in paths):
        return _members(paths)
    shared = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*paths, strict=False))
    start = "".join(letters[0] for letters in shared).rstrip("0123456789")
    levels = paths[0][len(start) :].count("/")
    pattern = f"{start}{'*/' * levels}*{os.path.splitext(paths[0])[1]}"
    wanted = [p if isinstance(p, Url) else os.path.abspath(p) for p in paths]
    asked = pattern
    options = None
    if isinstance(paths[0], Url):
        whole, options = paths[0].revealed()
        address, query = split_query(whole)
        asked = (
            address[: len(address) - len(paths[0]) + len(start)]
            + pattern[len(start) :]
            + f"?{query}" * bool(query)
        )
    with contextlib.suppress(OSError):
        if sorted(find_files(asked, options)[0]) == sorted(wanted):
            return pattern
    return list(map(str, paths))


def _members(paths: list[Any]) -> Any:
    """Members of one archive as a glob over their folder, if that gives exactly them."""
    folder, slash, name = paths[0].member.rpartition("/")
    pattern = paths[0].of(f"{folder}{slash}*{os.path.splitext(name)[1]}")
    with contextlib.suppress(OSError):
        if [each.path for each in open_files([pattern], None, False)] == paths:
            return str(pattern)
    return list(map(str, paths))


def _notes(found: Suggestion, summary: FileSetSummary) -> list[str]:
    assert found.x is not None
    notes, first = [], summary.surveys[0].path
    if found.x.options.get("unpack"):
        notes.append("It is packed: unpack=True gives the real values, and NaN for missing ones.")
    if isinstance(first, Url) and (first.revealed()[0] != first or first.revealed()[1]):
        notes.append("Credentials are left out of the line: add them, or `storage_options`.")
    keys = [each.key or "" for each in found.arrays]
    if found.x.key is None:
        keys = [*found.x.options["fields"], *keys[1:]]
    x, axis = summary.item(keys[0]), found.x.options.get("axis", 0)
    if (
        x is None
        or found.x.options.get("stack")
        or not (x.entry.is_costly or (axis and x.entry.filters))
    ):
        return notes
    slow = (
        f"Each row of {x.key!r} shares its chunks with others, so the loader first decodes it "
        "into a temporary file."
    )
    keys = list(dict.fromkeys(keys))
    try:
        is_repackable = all(
            each.options.get("axis", axis) == axis and summary.item(key)
            for each, key in zip(found.arrays, keys, strict=False)
        )
        outputs = plan_outputs(
            [each.file for each in summary.surveys], RepackSelection(keys, False, axis, None)
        )[0]
        is_repackable &= len({outputs[key].shape[0] for key in keys if key in outputs}) <= 1
    except HDF5_ERRORS:  # as when files are packed differently
        is_repackable = False
    if not is_repackable:
        return [*notes, f"{slow} To keep that between runs, pass cache='a/folder'."]
    command = [
        "keras-h5seq",
        "repack",
        *([summary.files] if isinstance(summary.files, str) else summary.files),
    ]
    command += ["-o", "repacked.h5", "--keys", *keys, *["--axis=-1"] * bool(axis)]
    return [*notes, f"{slow} To skip that in every run, repack it once:\n  {shlex.join(command)}"]
