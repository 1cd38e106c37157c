"""`keras-h5seq inspect`: what files hold, and how to train on them."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from keras_h5seq import machine, notify
from keras_h5seq.cli.families import SPLIT
from keras_h5seq.cli.suggest.advice import Advice, advise
from keras_h5seq.cli.survey import Survey, SurveyEntry, survey
from keras_h5seq.index.locating import open_files
from keras_h5seq.index.paths import MemberPath, find_files
from keras_h5seq.names import shortened

# About a screen. `--json` leaves nothing out.
_MOST_ROWS, _MOST_REPORTS, _MOST_PROBLEMS = 16, 3, 3


def printable(text: str) -> str:
    """Names come from files, and must not be able to move the cursor or start a new line."""
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)


def like_files(
    typed: list[str], locking: bool | None, options: Any
) -> tuple[list[list[Survey]], list[str]]:
    """Each set of like files, and why some could not be opened."""
    errors, paths = [], list[tuple[str, str]]()
    for name in typed:
        try:
            found = find_files(name, options)[0]
        except OSError as error:
            errors.append(str(error))
            continue
        is_relative = not os.path.isabs(name) and ".." not in name and not name.startswith("~")
        paths += [
            (path, os.path.relpath(path) if is_relative and os.path.isabs(path) else path)
            for path in found
        ]
    alike: dict[str, list[Survey]] = {}
    with notify.progress("Inspecting", len(paths)) as advance:
        for path, shown in paths:
            try:
                files = open_files([path], locking, False)
            except OSError as error:
                files = []
                errors.append(str(error))
            for file in files:
                try:
                    each = survey(file, file.path if isinstance(path, MemberPath) else shown)
                    alike.setdefault(_structure(each), []).append(each)
                except (OSError, ValueError) as error:
                    errors.append(str(error))
            advance(1)
    return list(alike.values()), errors


def inspect_files(typed: list[str], locking: bool | None, options: Any, as_json: bool) -> list[str]:
    """Print a report for each set of like files. Returns why some could not be opened."""
    sets, errors = like_files(typed, locking, options)
    if as_json:
        reports = [
            _plain(each, advice)
            for surveys in sets
            for advice in [advise(surveys)]
            for each in surveys
        ]
        print(json.dumps({"files": reports, "errors": errors}, indent=2, default=str))
        return errors
    for surveys in sets[:_MOST_REPORTS]:
        _print(surveys, advise(surveys), _MOST_ROWS // min(len(sets), _MOST_REPORTS))
    if rest := [surveys[0].path for surveys in sets[_MOST_REPORTS:]]:
        listed = printable(", ".join(rest[:5])) + " and more" * (len(rest) > 5)
        print(f"{len(rest):,} more kinds of file: {listed}. Inspect them apart, or pass --json.")
    return errors


def _plain(found: Survey, advice: Advice) -> dict[str, Any]:
    return {
        "path": str(found.path),
        "size": found.file.size,
        "is_matlab": found.is_matlab,
        "datasets": list(map(dataclasses.asdict, found.datasets)),
        "problem": found.problem,
        "snippet": advice.snippet,
        "advice": advice.notes,
    }


def _structure(found: Survey) -> str:
    """Equal for files that differ only in their sizes and their numbers."""
    forms = [
        (
            re.sub(r"\d+|\[0-9\]\*", "*", e.name),
            e.shape and len(e.shape),
            e.kind,
            e.fields,
            bool(e.problem),
        )
        for e in found.datasets
    ]
    split = [each.lower() for each in SPLIT.findall(os.path.basename(found.path))]
    return repr((forms, bool(found.problem), split))


def _print(surveys: list[Survey], advice: Advice, most_rows: int) -> None:
    first, size = surveys[0], machine.format_size(sum(each.file.size for each in surveys))
    others = f" and {len(surveys) - 1:,} more like it" if len(surveys) > 1 else ""
    print(f"{printable(first.path)}{others} ({size})\n")
    used = {each.key for each in advice.suggestion.arrays}
    ranked = sorted(
        enumerate(first.datasets),
        key=lambda pair: (pair[1].name not in used, not pair[1].is_numeric),
    )
    table = Table(box=None, pad_edge=False)
    for title in ("dataset", "shape", "dtype", "chunks", "filters", "shuffled read"):
        table.add_column(title, overflow="fold")
    for place, entry in sorted(ranked[:most_rows], key=lambda pair: pair[0]):
        is_uniform = all(
            e.datasets[place].is_uniform and e.datasets[place].shape == entry.shape for e in surveys
        )
        table.add_row(*(Text(printable(cell)) for cell in _cells(entry, is_uniform)))
    console = Console()
    console.width = console.width if console.is_terminal else 10_000
    console.print(table if first.datasets else "No datasets.")
    if len(ranked) > most_rows:
        print(f"and {len(ranked) - most_rows:,} more, which --json lists")

    if advice.snippet:
        names = (
            "H5Array, H5Sequence" if advice.snippet.startswith("H5Sequence(x=") else "H5Sequence"
        )
        print(f"\nfrom keras_h5seq import {names}\nloader = {advice.snippet}")
    problems = [p for p in (first.problem, *(entry.problem for entry in first.datasets)) if p]
    # One for each cause, whatever the dataset.
    causes = list({re.sub(r"'[^']*'", "", each): each for each in reversed(problems)}.values())[
        ::-1
    ]
    notes = [*advice.notes, *map(printable, causes[:_MOST_PROBLEMS])]
    if notes:
        print()
    for note in notes:
        sentence, _, command = note.partition("\n  keras-h5seq ")
        print(
            f"- {printable(sentence)}"
            + (f"\n  keras-h5seq {printable(command)}" if command else "")
        )
    print()


def _cells(entry: SurveyEntry, is_uniform: bool) -> list[str]:
    def sizes(shape: Any) -> str:
        return "-" if shape is None else str(tuple(shape))

    if entry.problem or entry.decode_ratio is None:
        cost = "cannot be read" if entry.problem else "-"
    elif entry.decode_ratio == 0:
        cost = (
            "fair: decoded once"
            if entry.kind == "sparse" and entry.filters
            else "fast: read in place"
        )
    else:
        cost = (
            f"{'slow' if entry.is_costly else 'fair'}: decodes {entry.decode_ratio:,.0f}x the row"
        )
    return [
        shortened(entry.name) + (f" ({entry.count:,} datasets)" if entry.count > 1 else ""),
        sizes(entry.shape) + ("" if is_uniform else " and others"),
        "encoded pictures" if entry.kind == "pictures" else entry.dtype or "-",
        sizes(entry.chunks),
        ", ".join(entry.filters) or "-",
        cost,
    ]
