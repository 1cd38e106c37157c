"""The input and the target of a file that follows no format, as far as names and shapes show."""

from __future__ import annotations

from collections.abc import Callable

from keras_h5seq.cli.suggest import hints, known
from keras_h5seq.cli.suggest.call import ArrayCall, Suggestion
from keras_h5seq.cli.suggest.sample_axis import holds_many_samples, sample_axis, why_one_sample
from keras_h5seq.cli.suggest.summary import BOOKKEEPING, INPUT, FileSetSummary, Item
from keras_h5seq.names import listing


def guess(summary: FileSetSummary) -> Suggestion:
    usable = list(filter(_could_be_input, summary.items))
    if not usable:
        return Suggestion("No dataset holds rows of numbers or pictures.")
    candidates = _kept(usable, lambda item: not item.entry.is_coordinate)
    candidates = _kept(candidates, lambda item: item.entry.kind == "pictures")
    candidates = _kept(candidates, lambda item: not _is_named_like_no_input(item))
    candidates = _kept(candidates, lambda item: item.split in ("", "train"))
    candidates = _kept(candidates, lambda item: _has_labels(summary, item))
    likeliest = _kept(candidates, lambda item: bool(INPUT.search(item.leaf)))
    if len(likeliest) > 1 or _is_one_of_columns(likeliest[0], candidates):
        return _no_line("Nothing says which is the input", candidates)
    (x,) = likeliest
    companions = _companions_of(summary, x)
    if x.entry.kind == "columns":
        return known.columns(f"{x.key!r} is a table", x.key, x.entry.fields)
    if len(x.shapes) > 1:
        if why := why_one_sample(summary, x, companions):
            return _stacked(summary, x, companions, why)
        if not holds_many_samples(x, companions):
            doubt = f"Nothing says whether each {x.key!r} is a sample, or holds many"
            return _no_line(doubt, candidates)
    axis = sample_axis(x, companions, summary.surveys[0].is_matlab)
    if axis is None:
        return _no_line(f"Nothing says along which axis the samples of {x.key!r} lie", candidates)
    return _joined(summary, x, companions, axis)


def _kept(items: list[Item], is_likelier: Callable[[Item], bool]) -> list[Item]:
    """The items that are likelier to be the input; all of them if none is."""
    return list(filter(is_likelier, items)) or items


def _no_line(doubt: str, candidates: list[Item]) -> Suggestion:
    names = listing([item.key for item in sorted(candidates, key=lambda item: -item.size)])
    reason = f"{doubt}, so there is no line. Candidates: {names}."
    if _is_one_of_columns(candidates[0], candidates):
        reason += " To read columns side by side, pass their group and fields=[...] to H5Array."
    return Suggestion(reason)


def _could_be_input(item: Item) -> bool:
    has_rows = item.rank > 0 or len(item.shapes) > 1
    return has_rows and (item.entry.is_numeric or item.entry.kind == "pictures")


def _is_named_like_no_input(item: Item) -> bool:
    return item.is_label or bool(BOOKKEEPING.search(item.leaf))


def _is_one_of_columns(x: Item, candidates: list[Item]) -> bool:
    """Whether `x` has one number a row, and another candidate has as many."""
    is_column = x.entry.kind == "numbers" and all(size == 1 for size in x.shapes[0][1:])
    return is_column and any(item is not x and item.rows() == x.rows() for item in candidates)


def _companions_of(summary: FileSetSummary, x: Item) -> list[Item]:
    """The other items that have a dataset for each of those of `x`."""
    others = [item for item in summary.items if item is not x and not item.entry.is_coordinate]
    return [
        item
        for item in others
        if (item.split, item.entry.family) == (x.split, x.entry.family)
        and len(item.shapes) == len(x.shapes)
    ]


def _has_labels(summary: FileSetSummary, x: Item) -> bool:
    """Whether a dataset that is named like a label goes with each dataset or each row of `x`."""
    labels = [item for item in summary.labels if item is not x and item.split == x.split]
    if len(x.shapes) > 1:
        return any(len(label.shapes) == len(x.shapes) for label in labels)
    return any(label.rows(axis) == x.rows(axis) for label in labels for axis in (0, -1))


def _stacked(summary: FileSetSummary, x: Item, companions: list[Item], why: str) -> Suggestion:
    """The suggestion where each dataset is one sample."""

    def stack(item: Item) -> ArrayCall:
        is_ragged = len(set(item.shapes)) > 1
        return ArrayCall.of(item.key, stack=True, ragged=is_ragged)

    target = _target(companions)
    y, notes = hints.labels_around(summary, x, stack(x))
    if target:
        y = _as_numbers(summary, target, stack(target))
    if stack(x).options.get("ragged") and x.entry.kind != "pictures":
        notes.append("Their shapes differ, so they are padded. See mask(), bucket() and patches().")
    reason = f"Each {x.key!r} is one sample, since {why}{_about(y, target)}."
    return Suggestion(reason, _as_numbers(summary, x, stack(x)), y, tuple(notes))


def _joined(summary: FileSetSummary, x: Item, companions: list[Item], axis: int) -> Suggestion:
    """The suggestion where each dataset holds many samples."""

    def join(item: Item, axis: int) -> ArrayCall:
        call = ArrayCall.of(item.key, axis=axis if item.rank > 1 else 0)
        if item.entry.kind == "references" and summary.open_array(call) is None:
            return ArrayCall.of(item.key, **call.options, ragged=True)
        return call

    # Beside samples that lie along the last axis, labels may lie along the last or the first.
    axis_of = {}
    for item in companions:
        fitting = [own for own in (axis, 0) if item.rank and item.rows(own) == x.rows(axis)]
        if fitting:
            axis_of[item.key] = fitting[0]
    target = _target([item for item in companions if item.key in axis_of])

    y = None
    notes: list[str] = []
    if target:
        y = _as_numbers(summary, target, join(target, axis_of[target.key]))
    elif len(x.shapes) > 1:
        y, notes = hints.labels_around(summary, x, join(x, axis))
    if not axis and len(x.shapes) > 1:
        notes.append("If each is one sample instead, add stack=True.")
    reason = f"{_why_joined(x, axis)}{_about(y, target)}."
    return Suggestion(reason, _as_numbers(summary, x, join(x, axis)), y, tuple(notes))


def _why_joined(x: Item, axis: int) -> str:
    if axis:
        return f"Samples seem to lie along the last axis of {x.key!r}, hence axis=-1"
    if len(x.shapes) > 1:
        return f"Each {x.key!r} holds many samples, and they are joined end to end"
    if x.entry.kind == "pictures":
        return f"{x.key!r} holds encoded pictures"
    if x.entry.kind == "sparse":
        return f"{x.key!r} is a sparse matrix"
    if _is_named_like_no_input(x):
        return f"{x.key!r} is the only candidate, but its name does not suggest an input"
    if INPUT.search(x.leaf):
        return f"{x.key!r} is named like an input"
    return f"{x.key!r} is the only candidate for the input"


def _target(companions: list[Item]) -> Item | None:
    """The companion that is named like a label. Numbers come before text, and short names first."""
    labels = [
        item
        for item in companions
        if item.is_label and (item.entry.is_numeric or item.entry.kind == "text")
        if not item.entry.fields
    ]
    return min(labels, key=lambda item: (item.entry.kind == "text", len(item.leaf)), default=None)


def _about(y: ArrayCall | None, target: Item | None) -> str:
    """The end of a reason, which says why `y` was chosen."""
    if y is None:
        return ""
    if target is None:
        place = "attribute" if y.methods[0].name == "attr" else "name"
        return f", and its label is in its {place}"
    return f", and {y.key!r} is named like a label"


def _as_numbers(summary: FileSetSummary, item: Item, call: ArrayCall) -> ArrayCall:
    """`call`, followed by whatever turns the item's rows into numbers of one shape."""
    if item.entry.kind == "pictures":
        return hints.decoding(summary, call)
    if item.entry.kind == "text":
        return call.then("encode")
    if item.entry.kind == "ragged" or call.options.get("ragged"):
        return call.then("pad")
    return call
