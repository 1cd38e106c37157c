"""`keras-h5seq inspect`: what files hold, and how to train on them."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from keras_h5seq import machine, notify
from keras_h5seq.array.paths import find_files
from keras_h5seq.tools.advice import advise
from keras_h5seq.tools.survey import Entry, Survey, survey


def printable(text: str) -> str:
    """Names come from files, and must not be able to move the cursor or start a new line."""
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)


def inspect_files(files: list[str], locking: bool | None, as_json: bool) -> list[str]:
    """Print a report for each set of like files. Returns why some could not be opened."""
    errors, paths = [], []
    for typed in files:
        try:
            paths += [typed] if os.path.isfile(typed) else find_files(typed)[0]
        except OSError as error:
            errors.append(str(error))
    alike: dict[str, list[Survey]] = {}
    with notify.progress("Inspecting", len(paths)) as advance:
        for path in paths:
            try:
                found = survey(path, locking)
                alike.setdefault(_structure(found), []).append(found)
            except OSError as error:
                errors.append(str(error))
            advance(1)

    reports = []
    for surveys in alike.values():
        snippet, advice = advise(surveys[0], [each.path for each in surveys])
        if as_json:
            reports += [
                {**dataclasses.asdict(s), "snippet": snippet, "advice": advice} for s in surveys
            ]
        else:
            _print(surveys, snippet, advice)
    if as_json:
        print(json.dumps({"files": reports, "errors": errors}, indent=2, default=str))
    return errors


def _structure(found: Survey) -> str:
    """Equal for files that differ only in their numbers of rows."""
    forms = [
        (e.name, e.shape and e.shape[1:], e.dtype, e.filters, e.fields, e.is_costly, e.problem)
        for e in found.datasets
    ]
    return repr((forms, found.problem))


def _print(surveys: list[Survey], snippet: str | None, advice: list[str]) -> None:
    first, size = surveys[0], machine.format_size(sum(each.size for each in surveys))
    others = f" and {len(surveys) - 1:,} more like it" if len(surveys) > 1 else ""
    print(f"{printable(first.path)}{others} ({size})\n")
    table = Table(box=None, pad_edge=False)
    for title in ("dataset", "shape", "dtype", "chunks", "filters", "shuffled read"):
        table.add_column(title, overflow="fold")
    for entry in first.datasets:
        table.add_row(*(Text(printable(cell)) for cell in _cells(entry)))
    console = Console()
    console.width = console.width if console.is_terminal else 10_000
    console.print(table if first.datasets else "No datasets.")

    if snippet:
        names = "H5Array, H5Sequence" if snippet.startswith("H5Sequence(x=") else "H5Sequence"
        print(f"\nfrom keras_h5seq import {names}\nloader = {snippet}")
    problems = [first.problem, *(entry.problem for entry in first.datasets)]
    notes = [*advice, *(printable(problem) for problem in problems if problem)]
    if notes:
        print()
    for note in notes:
        sentence, _, command = note.partition("\n  ")
        print(f"- {printable(sentence)}" + (f"\n  {printable(command)}" if command else ""))
    print()


def _cells(entry: Entry) -> list[str]:
    def sizes(shape: Any) -> str:
        return "-" if shape is None else str(tuple(shape))

    if entry.problem or entry.decode_ratio is None:
        cost = "cannot be read" if entry.problem else "-"
    elif entry.decode_ratio == 0:
        cost = "fast: read in place"
    else:
        cost = (
            f"{'slow' if entry.is_costly else 'fair'}: decodes {entry.decode_ratio:,.0f}x the row"
        )
    return [
        entry.name + (f" ({entry.count:,} datasets)" if entry.count > 1 else ""),
        sizes(entry.shape) + ("" if entry.is_uniform else " and others"),
        entry.dtype or "-",
        sizes(entry.chunks),
        ", ".join(entry.filters) or "-",
        cost,
    ]
