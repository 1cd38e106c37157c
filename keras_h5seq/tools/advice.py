"""From a file's datasets to a first `H5Sequence(...)` line, and what to watch for."""

from __future__ import annotations

import itertools
import math
import os
import re
import shlex
from typing import Any

from keras_h5seq.array.paths import find_files
from keras_h5seq.tools.survey import Entry, Survey

_LABEL_LIKE = re.compile(r"(?i)label|target|class|(^|[^a-z])y($|[^a-z])")
_BATCH_VALUES = 2**27


def advise(survey: Survey, paths: list[str]) -> tuple[str | None, list[str]]:
    """A line that runs as it is, if anything can be trained on, and advice.

    `paths` are the surveyed file and those like it.
    """
    usable = [e for e in survey.datasets if e.is_numeric and (e.shape or e.count * len(paths) > 1)]
    if not usable:
        return None, []
    x = max(
        usable, key=lambda e: (not e.is_coordinate, not _is_label(e), "train" in e.name, _size(e))
    )
    others = [e for e in usable if e is not x and e.family == x.family and not e.is_coordinate]
    others.sort(key=lambda e: (_folder(e) != _folder(x), not _is_label(e), _size(e)))
    axis = _sample_axis(x, others, survey.is_matlab)
    y = next((e for e in others if _rows(e, axis) == _rows(x, axis)), None)
    stack = _is_one_sample(x, others, len(paths), has_targets=y is not None)
    if stack:
        axis, y = 0, next((e for e in others if e.is_uniform), None)

    sources = [(x, _options(x, axis))] + ([(y, _options(y, axis))] if y else [])
    label = next((name for name in x.fields if _LABEL_LIKE.search(str(name))), None)
    if label is not None and len(x.fields) > 1:
        inputs = {**sources[0][1], "fields": [name for name in x.fields if name != label]}
        sources = [(x, inputs), (x, {**inputs, "fields": label})]
    elif x.fields:
        sources = sources[:1]
    row_values = math.prod(x.shape or ()) // (1 if stack else _rows(x, axis) or 1)
    line = _line(_files(paths), sources, stack, max(1, min(32, _BATCH_VALUES // row_values)))
    return line, _notes(survey, paths, x, [entry for entry, _ in sources], axis, stack)


def _size(entry: Entry) -> int:
    return math.prod(entry.shape or ()) * entry.count * max(1, len(entry.fields))


def _is_label(entry: Entry) -> bool:
    return bool(_LABEL_LIKE.search(entry.name.rpartition("/")[2]))


def _folder(entry: Entry) -> str:
    """Datasets go together if they share a group, or a word such as 'train' in their names."""
    return entry.name.rpartition("/")[0] + str(re.findall("train|val|test", entry.name))


def _rows(entry: Entry, axis: int) -> int | None:
    return entry.shape[axis] if entry.shape else None


def _sample_axis(x: Entry, others: list[Entry], is_matlab: bool) -> int:
    if not x.shape or len(x.shape) < 2 or x.fields:
        return 0
    first, last = (any(_rows(e, axis) == x.shape[axis] for e in others) for axis in (0, -1))
    if first != last:
        return 0 if first else -1
    is_wide = x.shape[-1] > 20 * max(x.shape[:-1])
    return -1 if is_matlab or (is_wide and not first) else 0


def _is_one_sample(x: Entry, others: list[Entry], num_files: int, has_targets: bool) -> bool:
    if not x.shape:
        return True
    if not x.is_uniform or x.count * num_files == 1:
        return False
    has_one_label = any(_is_label(e) and math.prod(e.shape or ()) == 1 for e in others)
    return has_one_label or (x.count > 1 and not has_targets)


def _options(entry: Entry, axis: int) -> dict[str, Any]:
    options = {
        "axis": axis if len(entry.shape or ()) > 1 else 0,
        "fields": entry.fields,
        "unpack": entry.is_packed,
    }
    return {name: value for name, value in options.items() if value}


def _files(paths: list[str]) -> str | list[str]:
    """The paths as one name or glob, if there is one that gives exactly them."""
    if len(paths) == 1:
        return paths[0]
    shared = itertools.takewhile(lambda marks: len(set(marks)) == 1, zip(*paths, strict=False))
    start = "".join(marks[0] for marks in shared).rstrip("0123456789")
    pattern = f"{start}*{os.path.splitext(paths[0])[1]}"
    try:
        matches = find_files(pattern)[0]
    except OSError:
        return paths
    return pattern if sorted(matches) == sorted(map(os.path.abspath, paths)) else paths


def _line(
    files: Any, sources: list[tuple[Entry, dict[str, Any]]], stack: bool, batch_size: int
) -> str:
    def call(name: str, *arguments: Any, **options: Any) -> str:
        listed = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in options.items())]
        return f"{name}({', '.join(listed)})"

    stacking = {"stack": True} if stack else {}
    if not any(options for _, options in sources):
        names = [entry.name for entry, _ in sources]
        return call("H5Sequence", files, *names, **stacking, batch_size=batch_size)
    arrays = [
        f"{letter}={call('H5Array', files, entry.name, **stacking, **options)}"
        for letter, (entry, options) in zip("xy", sources, strict=False)
    ]
    return f"H5Sequence({', '.join(arrays)}, batch_size={batch_size})"


def _notes(
    survey: Survey, paths: list[str], x: Entry, chosen: list[Entry], axis: int, stack: bool
) -> list[str]:
    notes = []
    if axis:
        notes.append(f"Samples seem to lie along the last axis of {x.name!r}, hence axis=-1.")
    if stack:
        notes.append(f"Each {x.name!r} is taken for one sample. If it holds many, drop stack=True.")
    elif x.count * len(paths) > 1:
        notes.append(
            f"Every {x.name!r} is joined end to end. If each is one sample, add stack=True."
        )
    if records := [entry.name for entry in survey.datasets if entry.fields]:
        notes.append(
            f"{records[0]!r} has named columns: pick inputs and targets with fields=[...]."
        )
    if packed := [entry.name for entry in survey.datasets if entry.is_packed]:
        notes.append(f"{packed[0]!r} is packed: unpack=True gives the real values, NaN if missing.")
    if not stack and (x.is_costly or (axis and x.filters)):
        files = _files(paths)
        command = ["keras-h5seq", "repack", *([files] if isinstance(files, str) else files)]
        command += ["-o", "repacked.h5", "--keys", *dict.fromkeys(entry.name for entry in chosen)]
        notes.append(
            f"Each row of {x.name!r} shares its chunks with others, so the loader first decodes it "
            "into a temporary file. To skip that in every run, repack it once:\n  "
            + shlex.join(command + ["--axis=-1"] * bool(axis))
        )
    return notes
