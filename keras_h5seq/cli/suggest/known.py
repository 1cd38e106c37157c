"""Formats that say what they are. Each function gives None for any other."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from keras_h5seq.cli.suggest.call import ArrayCall, Suggestion
from keras_h5seq.cli.suggest.summary import CLUSTER, LABEL, FileSetSummary
from keras_h5seq.formats.columns import members
from keras_h5seq.names import listing

_SPACE = re.compile(r"(?i)n?[xyz]|n?(lat|lon)\w*|n[ij]|south_north|west_east")
_MOST_CHANNELS = 12


def anndata(summary: FileSetSummary) -> Suggestion | None:
    tree = summary.tree
    if not (summary.item("X") and tree.has_link("obs") and tree.has_link("var")):
        return None
    obs = tree.get("obs")
    if hasattr(obs, "dtype"):  # before AnnData 0.7
        names, categorical = list(obs.dtype.names or ()), []
    else:
        names = members(tree, "obs")
        ways = ("obs/{}/codes", "obs/__categories/{}")
        categorical = [
            name for name in names if any(tree.has_link(way.format(name)) for way in ways)
        ]
    calls = {
        name: ArrayCall.of("obs", fields=name).then("encode")
        for name in _ranked(names, categorical)
    }
    return _with_label(summary, "AnnData: 'X' has a cell a row", ArrayCall.of("X"), calls)


def tenx(summary: FileSetSummary) -> Suggestion | None:
    matrices = [e.key for e in summary.items if e.entry.kind == "sparse"]
    first = [key for key in matrices if "*" in key or summary.tree.has_link(f"{key}/barcodes")][:1]
    if not first or "*" in first[0]:
        return None
    return Suggestion(
        f"10x Genomics: {first[0]!r} is a sparse matrix, read a cell a row.", ArrayCall.of(first[0])
    )


def loom(summary: FileSetSummary) -> Suggestion | None:
    if not (summary.item("matrix") and summary.tree.has_link("col_attrs")):
        return None
    names = _ranked(members(summary.tree, "col_attrs"), [])
    calls = {name: ArrayCall.of("col_attrs", fields=name).then("encode") for name in names}
    reason = "loom: 'matrix' is genes by cells, so samples lie along the last axis"
    return _with_label(summary, reason, ArrayCall.of("matrix", axis=-1), calls)


def vaex(summary: FileSetSummary) -> Suggestion | None:
    group = next((key for key in ("table/columns", "columns") if summary.tree.has_link(key)), None)
    if group is None or hasattr(summary.tree.get(group), "dtype"):
        return None
    arrays = {
        name: summary.built(ArrayCall.of(group, fields=name))
        for name in members(summary.tree, group)
    }
    numeric = [
        name
        for name, a in arrays.items()
        if a is not None and a.dtype.kind in "biuf" and a.ndim == 1
    ]
    return (
        columns("vaex: a group with a dataset for each column", group, numeric) if numeric else None
    )


def netcdf(summary: FileSetSummary) -> Suggestion | None:
    variables = [
        e
        for e in summary.items
        if e.entry.dimensions and e.entry.is_numeric and not e.entry.is_coordinate
    ]
    if not variables:
        return None
    x = max(variables, key=lambda each: (not each.is_label, each.size))
    along, group = x.entry.dimensions[0], x.key.rpartition("/")[0]
    peers = [
        e for e in variables if e.entry.dimensions[0] == along and e.key.rpartition("/")[0] == group
    ]
    inputs = [e for e in peers if e.entry.dimensions == x.entry.dimensions and not e.is_label]
    stack = bool(_SPACE.fullmatch(along))
    if stack and len(summary.surveys) == 1:
        return Suggestion(
            f"netCDF: {x.key!r} is one map, over {listing(x.entry.dimensions)}, so no axis counts "
            "samples. Pass many such files with stack=True, or cut it up with patches()."
        )
    options = {"stack": stack, "unpack": any(each.entry.is_packed for each in inputs)}
    if 1 < len(inputs) <= _MOST_CHANNELS:
        call = ArrayCall.of(group or None, fields=[each.leaf for each in inputs], **options)
    else:
        call = ArrayCall.of(x.key, **options)
    y = next(
        (
            ArrayCall.of(e.key, stack=stack, unpack=e.entry.is_packed)
            for e in peers
            if e.is_label and e is not x
        ),
        None,
    )
    where = "each file is a sample" if stack else f"samples lie along {along!r}"
    notes = ["For a forecast, take x and y with windows(length, steps=..., across=True)."] * (
        "time" in along.lower()
    )
    return Suggestion(f"netCDF: {where}.", call, y, tuple(notes))


RECOGNISERS = (anndata, tenx, loom, vaex, netcdf)


def columns(reason: str, key: str, names: Sequence[object]) -> Suggestion:
    label = (
        next((name for name in names if LABEL.search(str(name))), None) if len(names) > 1 else None
    )
    x = ArrayCall.of(key, fields=[name for name in names if name != label])
    notes = (f"{key!r} has named columns: pick inputs and targets with fields=[...].",)
    if label is None:
        return Suggestion(f"{reason}; these are the numeric ones.", x, notes=notes)
    return Suggestion(
        f"{reason}, and {label!r} is named like a target.",
        x,
        ArrayCall.of(key, fields=label),
        notes,
    )


def _ranked(names: Iterable[str], categorical: list[str]) -> list[str]:
    def strength(name: str) -> int:
        is_technical = re.search(r"(?i)batch|sample|donor|patient|phase|barcode", name)
        return (
            4 * bool(LABEL.search(name))
            + 2 * bool(CLUSTER.search(name))
            + (name in categorical and not is_technical)
        )

    return sorted(
        filter(strength, names), key=lambda name: (-strength(name), name not in categorical)
    )


def _with_label(
    summary: FileSetSummary, reason: str, x: ArrayCall, calls: dict[str, ArrayCall]
) -> Suggestion:
    for name, call in calls.items():
        labels = summary.built(call)
        is_classes = labels is not None and 1 < len(labels.classes) < len(labels)
        if is_classes:
            others = [each for each in calls if each != name]
            notes = [f"Other columns that may be labels: {listing(others)}."] * bool(others)
            return Suggestion(f"{reason}, and {name!r} labels them.", x, call, tuple(notes))
    return Suggestion(f"{reason}.", x)
