"""`keras-h5seq inspect`: what files hold, and how to train on them."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from keras_h5seq import machine, notify
from keras_h5seq.cli.families import splits_in
from keras_h5seq.cli.suggest.advice import Advice, advise
from keras_h5seq.cli.survey import Survey, SurveyEntry, survey_of
from keras_h5seq.index.locating import open_files
from keras_h5seq.index.paths import MemberPath, find_files
from keras_h5seq.names import shortened

# About a screen. `--json` leaves nothing out.
_MOST_ROWS = 16
_MOST_REPORTS = 3
_MOST_PROBLEMS = 3
_MOST_PATHS = 5


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name in a file cannot move the cursor."""
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)


def like_files(
    typed: list[str], locking: bool | None, options: Mapping[str, Any] | None
) -> tuple[list[list[Survey]], list[str]]:
    """Each set of like files, and why some could not be opened."""
    errors = []
    paths: list[tuple[str, str]] = []  # each with the form in which it is shown
    for name in typed:
        try:
            found = find_files(name, options).paths
        except OSError as error:
            errors.append(str(error))
            continue
        paths += [(path, _as_typed(path, name)) for path in found]
    alike: dict[str, list[Survey]] = {}
    with notify.progress("Inspecting", len(paths)) as advance:
        for path, shown in paths:
            try:
                files = open_files([path], locking, cache=False)
            except OSError as error:
                files = []
                errors.append(str(error))
            for file in files:
                try:
                    survey = survey_of(file, file.path if isinstance(path, MemberPath) else shown)
                    alike.setdefault(_structure(survey), []).append(survey)
                except (OSError, ValueError) as error:
                    errors.append(str(error))
            advance(1)
    return list(alike.values()), errors


def inspect_files(
    typed: list[str], locking: bool | None, options: Mapping[str, Any] | None, as_json: bool
) -> list[str]:
    """Print a report for each set of like files. Returns why some could not be opened."""
    sets, errors = like_files(typed, locking, options)
    if as_json:
        reports = []
        for surveys in sets:
            advice = advise(surveys)
            reports += [_plain(survey, advice) for survey in surveys]
        print(json.dumps({"files": reports, "errors": errors}, indent=2, default=str))
        return errors
    for surveys in sets[:_MOST_REPORTS]:
        advice = advise(surveys)
        _print_title(surveys)
        _print_table(surveys, advice, most_rows=_MOST_ROWS // min(len(sets), _MOST_REPORTS))
        _print_advice(surveys[0], advice)
    if rest := [surveys[0].path for surveys in sets[_MOST_REPORTS:]]:
        shown = printable(", ".join(rest[:_MOST_PATHS]))
        if len(rest) > _MOST_PATHS:
            shown += " and more"
        print(f"{len(rest):,} more kinds of file: {shown}. Inspect them apart, or pass --json.")
    return errors


def _as_typed(path: str, typed: str) -> str:
    """`path`, relative again if the name that it came from was."""
    is_relative = not os.path.isabs(typed) and ".." not in typed and not typed.startswith("~")
    if is_relative and os.path.isabs(path):
        return os.path.relpath(path)
    return path


def _plain(survey: Survey, advice: Advice) -> dict[str, Any]:
    return {
        "path": str(survey.path),
        "size": survey.file.size,
        "is_matlab": survey.is_matlab,
        "datasets": list(map(dataclasses.asdict, survey.datasets)),
        "problem": survey.problem,
        "snippet": advice.snippet,
        "advice": advice.notes,
    }


def _structure(survey: Survey) -> str:
    """A text that is equal for files that differ only in their sizes and their numbers."""
    forms = []
    for entry in survey.datasets:
        name = re.sub(r"\d+|\[0-9\]\*", "*", entry.name)
        rank = entry.shape and len(entry.shape)
        forms.append((name, rank, entry.kind, entry.fields, bool(entry.problem)))
    return repr((forms, bool(survey.problem), splits_in(os.path.basename(survey.path))))


def _print_title(surveys: list[Survey]) -> None:
    title = printable(surveys[0].path)
    if len(surveys) > 1:
        title += f" and {len(surveys) - 1:,} more like it"
    size = machine.format_size(sum(survey.file.size for survey in surveys))
    print(f"{title} ({size})\n")


def _print_table(surveys: list[Survey], advice: Advice, most_rows: int) -> None:
    """The datasets of the first file. If there are too many, those in the advice go first."""
    entries = surveys[0].datasets
    used = {call.key for call in advice.suggestion.arrays}
    by_interest = sorted(
        range(len(entries)),
        key=lambda position: (entries[position].name not in used, not entries[position].is_numeric),
    )
    table = Table(box=None, pad_edge=False)
    for title in ("dataset", "shape", "dtype", "chunks", "filters", "shuffled read"):
        table.add_column(title, overflow="fold")
    for position in sorted(by_interest[:most_rows]):
        entry = entries[position]
        in_each_file = [survey.datasets[position] for survey in surveys]
        is_uniform = all(other.is_uniform and other.shape == entry.shape for other in in_each_file)
        table.add_row(*(Text(printable(cell)) for cell in _cells(entry, is_uniform)))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000
    console.print(table if entries else "No datasets.")
    if len(entries) > most_rows:
        print(f"and {len(entries) - most_rows:,} more, which --json lists")


def _print_advice(survey: Survey, advice: Advice) -> None:
    if advice.snippet:
        imported = "H5Sequence"
        if advice.snippet.startswith("H5Sequence(x="):
            imported = "H5Array, H5Sequence"
        print(f"\nfrom keras_h5seq import {imported}\nloader = {advice.snippet}")
    notes = [*advice.notes, *map(printable, _distinct_problems(survey)[:_MOST_PROBLEMS])]
    if notes:
        print()
    for note in notes:
        sentence, _, command = note.partition("\n  keras-h5seq ")
        print(f"- {printable(sentence)}")
        if command:
            print(f"  keras-h5seq {printable(command)}")
    print()


def _distinct_problems(survey: Survey) -> list[str]:
    """The first problem of each cause, whatever the dataset, in the order in which causes end."""
    by_cause: dict[str, str] = {}
    for problem in (survey.problem, *(entry.problem for entry in survey.datasets)):
        if problem:
            without_names = re.sub(r"'[^']*'", "", problem)
            first = by_cause.pop(without_names, problem)
            by_cause[without_names] = first
    return list(by_cause.values())


def _cells(entry: SurveyEntry, is_uniform: bool) -> list[str]:
    name = shortened(entry.name)
    if entry.count > 1:
        name += f" ({entry.count:,} datasets)"
    shape = _sizes(entry.shape)
    if not is_uniform:
        shape += " and others"
    dtype = "encoded pictures" if entry.kind == "pictures" else entry.dtype
    filters = ", ".join(entry.filters)
    return [name, shape, dtype or "-", _sizes(entry.chunks), filters or "-", _cost(entry)]


def _sizes(shape: tuple[int, ...] | None) -> str:
    if shape is None:
        return "-"
    return str(tuple(shape))


def _cost(entry: SurveyEntry) -> str:
    """What a shuffled read of the dataset takes, in words."""
    if entry.problem:
        return "cannot be read"
    if entry.decode_ratio is None:
        return "-"
    if entry.decode_ratio:
        verdict = "slow" if entry.is_costly else "fair"
        return f"{verdict}: decodes {entry.decode_ratio:,.0f}x the row"
    if entry.kind == "sparse" and entry.filters:
        return "fair: decoded once"
    return "fast: read in place"
