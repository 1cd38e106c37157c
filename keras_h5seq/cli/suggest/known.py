"""Suggestions for the formats that say what they are. Each recogniser gives None for any other."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from keras_h5seq.cli.suggest.call import ArrayCall, Suggestion
from keras_h5seq.cli.suggest.summary import CLUSTER, LABEL, FileSetSummary
from keras_h5seq.formats.columns import members
from keras_h5seq.names import listing

# The names of dimensions of space, which do not count samples.
_SPACE = re.compile(r"(?i)n?[xyz]|n?(lat|lon)\w*|n[ij]|south_north|west_east")
# Columns that have categories, but describe the experiment and not the cell.
_TECHNICAL = re.compile(r"(?i)batch|sample|donor|patient|phase|barcode")
_LONE_Y = re.compile(r"(?<![a-z])y(?=s?(?![a-z]))")
_MOST_CHANNELS = 12


def recognise(summary: FileSetSummary) -> Suggestion | None:
    for recogniser in (anndata, tenx, loom, vaex, netcdf):
        if suggestion := recogniser(summary):
            return suggestion
    return None


def anndata(summary: FileSetSummary) -> Suggestion | None:
    tree = summary.tree
    if not (summary.item("X") and tree.has_link("obs") and tree.has_link("var")):
        return None
    obs = tree.get("obs")
    if hasattr(obs, "dtype"):  # before AnnData 0.7
        names = list(obs.dtype.names or ())
        categorical = [name for name in names if tree.has_link(f"uns/{name}_categories")]
    else:
        names = members(tree, "obs")
        categorical = [
            name
            for name in names
            if tree.has_link(f"obs/{name}/codes") or tree.has_link(f"obs/__categories/{name}")
        ]
    reason = "AnnData: 'X' has a cell a row"
    return _with_label(summary, reason, ArrayCall.of("X"), "obs", _ranked(names, categorical))


def tenx(summary: FileSetSummary) -> Suggestion | None:
    for item in summary.items:
        if item.entry.kind != "sparse":
            continue
        if "*" in item.key:  # many matrices are left to the guess
            return None
        if summary.tree.has_link(f"{item.key}/barcodes"):
            reason = f"10x Genomics: {item.key!r} is a sparse matrix, read a cell a row."
            return Suggestion(reason, ArrayCall.of(item.key))
    return None


def loom(summary: FileSetSummary) -> Suggestion | None:
    if not (summary.item("matrix") and summary.tree.has_link("col_attrs")):
        return None
    names = _ranked(members(summary.tree, "col_attrs"), categorical=[])
    reason = "loom: 'matrix' is genes by cells, so samples lie along the last axis"
    return _with_label(summary, reason, ArrayCall.of("matrix", axis=-1), "col_attrs", names)


def vaex(summary: FileSetSummary) -> Suggestion | None:
    group = next((key for key in ("table/columns", "columns") if summary.tree.has_link(key)), None)
    if group is None or hasattr(summary.tree.get(group), "dtype"):
        return None
    numeric = []
    for name in members(summary.tree, group):
        column = summary.open_array(ArrayCall.of(group, fields=name))
        if column is not None and column.dtype.kind in "biuf" and column.ndim == 1:
            numeric.append(name)
    if not numeric:
        return None
    return columns("vaex: a group with a dataset for each column", group, numeric)


def netcdf(summary: FileSetSummary) -> Suggestion | None:
    variables = [
        item
        for item in summary.items
        if item.entry.dimensions and item.entry.is_numeric and not item.entry.is_coordinate
    ]
    if not variables:
        return None
    x = max(variables, key=lambda item: (not item.is_label, item.size))
    along = x.entry.dimensions[0]
    stack = bool(_SPACE.fullmatch(along))
    if stack and len(summary.surveys) == 1:
        return Suggestion(
            f"netCDF: {x.key!r} is one map, over {listing(x.entry.dimensions)}, so no axis counts "
            "samples. Pass many such files with stack=True, or cut it up with patches()."
        )
    peers = [
        item for item in variables if item.entry.dimensions[0] == along and item.group == x.group
    ]
    # Variables with the same dimensions become the channels of one input.
    channels = [
        item for item in peers if item.entry.dimensions == x.entry.dimensions and not item.is_label
    ]
    if 1 < len(channels) <= _MOST_CHANNELS:
        call = ArrayCall.of(x.group or None, fields=[item.leaf for item in channels], stack=stack)
    else:
        call = ArrayCall.of(x.key, stack=stack)
    y = None
    if labels := [item for item in peers if item.is_label and item is not x]:
        y = ArrayCall.of(labels[0].key, stack=stack)
    notes = []
    if "time" in along.lower():
        notes.append("For a forecast, take x and y with windows(length, steps=..., across=True).")
    where = "each file is a sample" if stack else f"samples lie along {along!r}"
    return Suggestion(f"netCDF: {where}.", call, y, tuple(notes))


def columns(reason: str, key: str, names: Sequence[object]) -> Suggestion:
    """The suggestion for a table with these numeric columns, of which one may be the target."""
    label = None
    if len(names) > 1:
        label = next((name for name in names if _is_label(name, names)), None)
    x = ArrayCall.of(key, fields=[name for name in names if name != label])
    notes = (f"{key!r} has named columns: pick inputs and targets with fields=[...].",)
    if label is None:
        return Suggestion(f"{reason}; these are the numeric ones.", x, notes=notes)
    y = ArrayCall.of(key, fields=label)
    return Suggestion(f"{reason}, and {label!r} is named like a target.", x, y, notes)


def _is_label(column: object, columns: Sequence[object]) -> bool:
    """Whether a column is named like a target. A "y" beside an "x" is a coordinate."""
    name = str(column).lower()
    if not LABEL.search(name):
        return False
    with_x = _LONE_Y.sub("x", name)
    if LABEL.search(with_x):
        return True  # more than a "y" speaks for it, as in "target_y"
    return with_x not in [str(other).lower() for other in columns]


def _ranked(names: Iterable[str], categorical: list[str]) -> list[str]:
    """The columns that may be labels, with the likeliest first."""
    signs = {
        name: (
            bool(LABEL.search(name)),
            bool(CLUSTER.search(name)),
            name in categorical and not _TECHNICAL.search(name),
        )
        for name in names
    }
    likely = [name for name in signs if any(signs[name])]
    return sorted(likely, key=lambda name: (signs[name], name in categorical), reverse=True)


def _with_label(
    summary: FileSetSummary, reason: str, x: ArrayCall, table: str, names: list[str]
) -> Suggestion:
    """The suggestion of `x`, with the first of a table's columns that divides it into classes."""
    for name in names:
        y = ArrayCall.of(table, fields=name).then("encode")
        labels = summary.open_array(y)
        if labels is None or not 1 < len(labels.classes) < len(labels):
            continue
        notes = []
        if others := [other for other in names if other != name]:
            notes.append(f"Other columns that may be labels: {listing(others)}.")
        return Suggestion(f"{reason}, and {name!r} labels them.", x, y, tuple(notes))
    return Suggestion(f"{reason}.", x)
