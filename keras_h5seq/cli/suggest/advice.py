"""From a set of like files to a first line of code that was tried, and what to watch for."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import shlex
import statistics
import warnings
from collections.abc import Iterator

from keras_h5seq.array.h5array import H5Array, lazy_of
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
from keras_h5seq.rows import Array
from keras_h5seq.write.repack_plan import RepackSelection, plan_outputs

# The suggested batch has the usual number of rows, or fewer if it would hold more values than this.
_USUAL_BATCH_SIZE = 32
_BATCH_VALUES = 2**27
_MOST_WORDS_IN_A_CLASS = 5


@dataclasses.dataclass(frozen=True)
class Advice:
    """`notes` start with the reason. `snippet` is None where the evidence is weak."""

    suggestion: Suggestion
    snippet: str | None
    notes: list[str]


def advise(surveys: list[Survey]) -> Advice:
    if surveys[0].problem:
        return Advice(Suggestion(surveys[0].problem), snippet=None, notes=[])
    with contextlib.closing(ScannedFile(surveys[0].file, {})) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        summary = FileSetSummary(surveys, _as_argument([survey.path for survey in surveys]), file)
        suggestion, values_in_sample = _tried(known.recognise(summary) or guess(summary), summary)
        if suggestion.x is None:
            return Advice(suggestion, snippet=None, notes=[suggestion.reason])
        rows_that_fit = max(1, _BATCH_VALUES // max(1, values_in_sample))
        snippet = suggestion.text(summary.files, min(_USUAL_BATCH_SIZE, rows_that_fit))
        notes = [suggestion.reason, *suggestion.notes, *_notes(suggestion, summary)]
        return Advice(suggestion, snippet, notes)


def _tried(suggestion: Suggestion, summary: FileSetSummary) -> tuple[Suggestion, int]:
    """The suggestion, less whatever does not hold, and the values in one of its samples."""
    if suggestion.x is None:
        return suggestion, 0
    x = summary.open_array(suggestion.x)
    if x is None or x.dtype.kind not in "biufc":
        reason = f"{suggestion.x.key!r} looks like the input, but cannot be read as one array."
        return Suggestion(reason), 0
    if suggestion.y and (fault := _fault_of_target(x, summary.open_array(suggestion.y))):
        note = f"But {suggestion.y.key!r} {fault}, so the line has no `y`."
        suggestion = dataclasses.replace(suggestion, y=None, notes=(*suggestion.notes, note))
    return suggestion, math.prod(x.shape[1:])


def _fault_of_target(x: H5Array, y: H5Array | None) -> str | None:
    if y is None or not _lines_up(x, y):
        return "does not line up with the input"
    classes = lazy_of(y).classes
    if classes is not None and _is_free_text(classes, len(y)):
        return "holds sentences or names, and not a few classes"
    return None


def _is_free_text(classes: Array, row_count: int) -> bool:
    word_counts = [len(str(label).split()) for label in classes]
    is_mostly_distinct = len(classes) > max(2, 0.9 * row_count)
    return is_mostly_distinct or statistics.median(word_counts) > _MOST_WORDS_IN_A_CLASS


def _lines_up(x: H5Array, y: H5Array) -> bool:
    if len(y) != len(x) or y.dtype.kind not in "biufc":
        return False
    x_catalog = lazy_of(x).catalog
    y_catalog = lazy_of(y).catalog
    try:
        if x_catalog and y_catalog:
            require_paired(("x", "y"), x_catalog, y_catalog)
    except ValueError:
        return False
    return True


def _as_argument(paths: list[str]) -> str | list[str]:
    """The paths as one name or glob, if there is one that gives exactly them; else as a list."""
    if len(paths) == 1:
        return str(paths[0])
    members = [path for path in paths if isinstance(path, MemberPath)]
    with contextlib.suppress(OSError):
        if len(members) == len(paths):
            pattern = _glob_for_members(members)
        else:
            pattern = _glob_for_files(paths)
        if pattern:
            return pattern
    return list(map(str, paths))


def _glob_for_files(paths: list[str]) -> str | None:
    first = paths[0]
    start = first
    while not all(path.startswith(start) for path in paths):
        start = start[:-1]
    start = start.rstrip("0123456789")
    levels = first[len(start) :].count("/")
    wildcards = "*/" * levels + "*" + os.path.splitext(first)[1]
    asked = start + wildcards
    options = None
    if isinstance(first, Url):  # it is tried with the secrets that the printed glob lacks
        whole, options = first.revealed()
        address, query = split_query(whole)
        asked = address[: len(address) - len(first) + len(start)] + wildcards
        if query:
            asked += f"?{query}"
    wanted = [path if isinstance(path, Url) else os.path.abspath(path) for path in paths]
    if sorted(find_files(asked, options).paths) == sorted(wanted):
        return start + wildcards
    return None


def _glob_for_members(paths: list[MemberPath]) -> str | None:
    """A glob over the folder that holds these members of an archive."""
    folder, slash, name = paths[0].member.rpartition("/")
    pattern = paths[0].of(f"{folder}{slash}*{os.path.splitext(name)[1]}")
    if [file.path for file in open_files([pattern], locking=None, cache=False)] == paths:
        return str(pattern)
    return None


def _notes(suggestion: Suggestion, summary: FileSetSummary) -> Iterator[str]:
    """What to watch for in using the suggested loader."""
    call = suggestion.x
    assert call is not None
    first_path = summary.surveys[0].path
    if isinstance(first_path, Url):
        whole, options = first_path.revealed()
        if whole != first_path or options:
            yield "Credentials are left out of the line: add them, or `storage_options`."

    keys = [array.key or "" for array in suggestion.arrays]
    if call.key is None:  # the fields are then the file's own variables
        keys = [*call.options["fields"], *keys[1:]]
    x = summary.item(keys[0])
    axis = call.options.get("axis", 0)
    if x is None or call.options.get("stack"):
        return
    if x.entry.is_costly or (axis and x.entry.filters):
        remedy = _remedy_for_chunks(suggestion, summary, list(dict.fromkeys(keys)), axis)
        yield (
            f"Each row of {x.key!r} shares its chunks with others, so the loader first decodes it "
            f"into a temporary file. {remedy}"
        )


def _remedy_for_chunks(
    suggestion: Suggestion, summary: FileSetSummary, keys: list[str], axis: int
) -> str:
    if not _can_repack(suggestion, summary, keys, axis):
        return "To keep that between runs, pass cache='a/folder'."
    files = [summary.files] if isinstance(summary.files, str) else summary.files
    command = ["keras-h5seq", "repack", *files, "-o", "repacked.h5", "--keys", *keys]
    if axis:
        command.append("--axis=-1")
    return f"To skip that in every run, repack it once:\n  {shlex.join(command)}"


def _can_repack(
    suggestion: Suggestion, summary: FileSetSummary, keys: list[str], axis: int
) -> bool:
    """Whether one `repack` of these keys would give datasets that still line up."""
    for call, key in zip(suggestion.arrays, keys, strict=False):
        if call.options.get("axis", axis) != axis or not summary.item(key):
            return False
    files = [survey.file for survey in summary.surveys]
    try:
        outputs, _ = plan_outputs(
            files, RepackSelection(keys, stack=False, axis=axis, locking=None)
        )
    except HDF5_ERRORS:  # as when files are packed differently
        return False
    return len({outputs[key].shape[0] for key in keys if key in outputs}) <= 1
