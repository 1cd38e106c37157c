"""Guessing the input and the target of a file that follows no format, by names and shapes."""

from __future__ import annotations

from typing import NamedTuple

from keras_h5seq.cli.suggest import hints, known
from keras_h5seq.cli.suggest.call import ArrayCall, Suggestion
from keras_h5seq.cli.suggest.sample_axis import sample_axis, why_one_sample
from keras_h5seq.cli.suggest.summary import BOOKKEEPING, INPUT, FileSetSummary, Item
from keras_h5seq.names import listing


class _Promise(NamedTuple):
    """How likely an item is to be the input. An earlier field outweighs all later ones."""

    holds_pictures: bool
    is_no_coordinate: bool
    may_be_input_by_name: bool
    is_for_training: bool
    size: float


def guess(summary: FileSetSummary) -> Suggestion:
    usable = list(filter(_could_be_input, summary.items))
    if not usable:
        return Suggestion("No dataset holds rows of numbers or pictures.")
    x = max(usable, key=_promise)
    others = [
        item
        for item in summary.items
        if item is not x and item.split == x.split and not item.entry.is_coordinate
    ]
    # Those that have a dataset for each of the input's.
    companions = [
        item
        for item in others
        if len(item.shapes) == len(x.shapes) and item.entry.family == x.entry.family
    ]
    if x.entry.kind == "columns":
        suggestion = known.columns(f"{x.key!r} is a table", x.key, x.entry.fields)
    elif len(x.shapes) > 1 and (why := why_one_sample(summary, x, companions)):
        suggestion = _stacked(summary, x, companions, why)
    else:
        suggestion = _joined(summary, x, companions)

    rivals = _rivals(x, others, suggestion.y)
    if rivals and not _is_evident(x, suggestion.y, companions, rivals):
        names = listing([item.key for item in (x, *rivals)])
        return Suggestion(
            f"Nothing says which is the input, so there is no line. Candidates: {names}."
        )
    return suggestion


def _could_be_input(item: Item) -> bool:
    has_rows = item.rank > 0 or len(item.shapes) > 1
    return has_rows and (item.entry.is_numeric or item.entry.kind == "pictures")


def _promise(item: Item) -> _Promise:
    size = item.size
    if item.entry.kind in ("ragged", "references"):
        size *= 100  # the size of rows that lie elsewhere is not known, but they are seldom small
    return _Promise(
        holds_pictures=item.entry.kind == "pictures",
        is_no_coordinate=not item.entry.is_coordinate,
        may_be_input_by_name=not (item.is_label or BOOKKEEPING.search(item.leaf)),
        is_for_training=item.split in ("", "train"),
        size=size,
    )


def _rivals(x: Item, others: list[Item], y: ArrayCall | None) -> list[Item]:
    """The other items that are nearly as promising as the input."""
    if y and [item.key for item in others] == [y.key]:  # the only other one is the target
        return []
    promise = _promise(x)
    bar = promise._replace(size=promise.size / 2)
    return [
        item
        for item in others
        if _could_be_input(item) and not item.is_label and _promise(item) > bar
    ]


def _is_evident(x: Item, y: ArrayCall | None, companions: list[Item], rivals: list[Item]) -> bool:
    """Whether something other than its size marks `x` as the input."""
    if x.entry.kind == "pictures":
        return True
    label_keys = [item.key for item in companions if item.is_label]
    if y and (y.key == x.key or y.key in label_keys):
        return True
    return bool(INPUT.search(x.leaf)) and not any(INPUT.search(rival.leaf) for rival in rivals)


def _stacked(summary: FileSetSummary, x: Item, companions: list[Item], why: str) -> Suggestion:
    """The suggestion where each dataset is one sample."""

    def stack(item: Item) -> ArrayCall:
        is_ragged = len(set(item.shapes)) > 1
        return ArrayCall.of(item.key, stack=True, ragged=is_ragged, unpack=item.entry.is_packed)

    target = _target(x, companions, len(x.shapes))
    y, notes = hints.labels_around(summary, x, stack(x))
    if target and (target.is_label or not y):
        y = _as_numbers(summary, target, stack(target))
    if stack(x).options.get("ragged") and x.entry.kind != "pictures":
        notes.append("Their shapes differ, so they are padded. See mask(), bucket() and patches().")
    reason = f"Each {x.key!r} is one sample, since {why}{_about(y, target)}."
    return Suggestion(reason, _as_numbers(summary, x, stack(x)), y, tuple(notes))


def _joined(summary: FileSetSummary, x: Item, companions: list[Item]) -> Suggestion:
    """The suggestion where each dataset holds many samples."""

    def join(item: Item, axis: int) -> ArrayCall:
        options = {"axis": axis if item.rank > 1 else 0, "unpack": item.entry.is_packed}
        call = ArrayCall.of(item.key, **options)
        if item.entry.kind == "references" and summary.built(call) is None:
            return ArrayCall.of(item.key, **options, ragged=True)
        return call

    axis = sample_axis(x, companions, summary.surveys[0].is_matlab)
    # Beside samples that lie along the last axis, labels may lie along the last or the first.
    axis_of = {}
    for item in companions:
        fitting = [own for own in (axis, 0) if item.rank and item.rows(own) == x.rows(axis)]
        if fitting:
            axis_of[item.key] = fitting[0]
    sample_count = sum(filter(None, x.rows(axis)))
    target = _target(x, [item for item in companions if item.key in axis_of], sample_count)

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
    if x.is_label or BOOKKEEPING.search(x.leaf):
        return (
            f"{x.key!r} is the largest dataset, but its name does not suggest an input, so the "
            "inputs may lie elsewhere"
        )
    return f"{x.key!r} is the input, because it is the largest dataset not named like a label"


def _target(x: Item, companions: list[Item], sample_count: int) -> Item | None:
    """The companion that is named like a label, or else the only one that could be the target."""
    possible = [
        item
        for item in companions
        if (item.entry.is_numeric or item.entry.kind == "text") and not item.entry.fields
    ]
    if named := [item for item in possible if item.is_label]:
        return min(named, key=lambda item: (item.entry.kind == "text", len(item.leaf), item.size))
    largest = x.size
    if not INPUT.search(x.leaf):
        largest = max(sample_count, x.size // 4)
    possible = [
        item
        for item in possible
        if item.size <= largest and not (BOOKKEEPING.search(item.leaf) or INPUT.search(item.leaf))
    ]
    if len(possible) == 1 and sample_count > 1:
        return possible[0]
    return None


def _about(y: ArrayCall | None, target: Item | None) -> str:
    """The end of a reason, which says why `y` was chosen."""
    if y is None:
        return ""
    if target is None or y.key != target.key:
        place = "attribute" if y.methods[0].name == "attr" else "name"
        return f", and its label is in its {place}"
    if target.is_label:
        return f", and {y.key!r} is named like a label"
    return f", and {y.key!r} alone lines up with it"


def _as_numbers(summary: FileSetSummary, item: Item, call: ArrayCall) -> ArrayCall:
    """`call`, followed by whatever turns the item's rows into numbers of one shape."""
    if item.entry.kind == "pictures":
        return hints.decoding(summary, call)
    if item.entry.kind == "text":
        return call.then("encode")
    if item.entry.kind == "ragged" or call.options.get("ragged"):
        return call.then("pad")
    return call
