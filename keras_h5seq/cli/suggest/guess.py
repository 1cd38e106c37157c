"""Where no format says what a file holds: families of datasets first, then names and shapes."""

from __future__ import annotations

import math
import os

from keras_h5seq.cli.families import SAMPLE, SHARD
from keras_h5seq.cli.suggest import hints, known
from keras_h5seq.cli.suggest.call import ArrayCall, Suggestion
from keras_h5seq.cli.suggest.summary import BOOKKEEPING, INPUT, LABEL, FileSetSummary, Item
from keras_h5seq.names import listing


def guess(summary: FileSetSummary) -> Suggestion:
    usable = [
        each
        for each in summary.items
        if (each.entry.is_numeric or each.entry.kind == "pictures")
        and (each.rank or len(each.shapes) > 1)
    ]
    if not usable:
        return Suggestion("No dataset holds rows of numbers or pictures.")
    x = max(usable, key=_promise)
    others = [
        e for e in summary.items if e is not x and e.split == x.split and not e.entry.is_coordinate
    ]
    companions = [
        e for e in others if len(e.shapes) == len(x.shapes) and e.entry.family == x.entry.family
    ]
    if x.entry.kind == "columns":
        found = known.columns(f"{x.key!r} is a table", x.key, x.entry.fields)
    elif len(x.shapes) > 1 and (why := _why_one_sample(summary, x, companions)):
        found = _stacked(summary, x, companions, why)
    else:
        found = _joined(summary, x, companions)
    is_evident = found.y is not None and any(
        e.is_label and e.key == found.y.key for e in companions
    )
    is_evident |= x.entry.kind == "pictures" or bool(found.y and found.y.key == x.key)
    rivals = [
        e
        for e in usable
        if e in others and not e.is_label and _promise(e) > (*_promise(x)[:-1], _promise(x)[-1] / 2)
    ]
    rivals = [e for e in rivals if found.y is None or e.key != found.y.key or len(others) > 1]
    is_evident |= bool(INPUT.search(x.leaf)) and not any(INPUT.search(e.leaf) for e in rivals)
    if rivals and not is_evident:
        names = listing([each.key for each in (x, *rivals)])
        return Suggestion(
            f"Nothing says which is the input, so there is no line. Candidates: {names}."
        )
    return found


def _promise(item: Item) -> tuple[float, ...]:
    entry, is_input = item.entry, not (item.is_label or BOOKKEEPING.search(item.leaf))
    is_for_training = item.split in ("", "train")
    # The size of rows that lie elsewhere is not known, but they are seldom small.
    size = item.size * (100 if entry.kind in ("ragged", "references") else 1)
    return entry.kind == "pictures", not entry.is_coordinate, is_input, is_for_training, size


def _why_one_sample(summary: FileSetSummary, x: Item, companions: list[Item]) -> str | None:
    """Why each of many datasets is a sample; None if they hold many samples each."""
    kind, labels = x.entry.kind, [each for each in companions if each.is_label]
    if x.rank == 0 or (kind == "pictures" and x.entry.dtype == "uint8" and x.rank == 1):
        return "each is a single value or picture"
    if kind != "numbers":
        return None
    if any(
        e.rank and e.rows() == x.rows() and e.rank < max(2, x.rank - 1) + (e.rank == 2)
        for e in labels
    ):
        return None  # a label for each row
    if any(all(math.prod(shape) == 1 for shape in each.shapes) for each in labels):
        return "each has one label"
    if len({shape[1:] for shape in x.shapes}) > 1:
        return (
            None
            if len({shape[:-1] for shape in x.shapes}) == 1
            and any(e.rows(-1) == x.rows(-1) for e in labels)
            else "their shapes differ"
        )
    files = [os.path.basename(each.path) for each in summary.surveys[:2]]
    named = x.key if x.entry.count > 1 else files[0]
    if SHARD.search(named):
        return None
    if x.entry.count > 1:
        has_rows = any(
            e.rank and e.rank <= min(2, x.rank) and e.rows() == x.rows() for e in companions
        )
        return None if has_rows and x.rank < 3 else "they are a family of like datasets"
    if any(each.shapes == x.shapes and x.rank == 3 for each in labels):
        return "each file has one volume and its mask"
    if any(each.rank and each.rank < x.rank and each.rows() == x.rows() for each in companions):
        return None
    is_scalar = any(each.rank == 0 and each.entry.is_numeric for each in companions)
    has_label = any(map(LABEL.search, hints.label_attributes(summary, x)))
    is_picture = x.rank == 3 and x.shapes[0][-1] in (1, 3) and len(set(x.shapes)) == 1
    if SAMPLE.search(named) or has_label or is_picture or (is_scalar and len(set(x.shapes)) == 1):
        return "each file holds one"
    return None


def _stacked(summary: FileSetSummary, x: Item, companions: list[Item], why: str) -> Suggestion:
    def stack(item: Item) -> ArrayCall:
        is_ragged = len(set(item.shapes)) > 1
        return ArrayCall.of(item.key, stack=True, ragged=is_ragged, unpack=item.entry.is_packed)

    target = _target(x, companions, len(x.shapes))
    y, notes = hints.labels_around(summary, x, stack(x))
    y = _finished(summary, target, stack(target)) if target and (target.is_label or not y) else y
    if stack(x).options.get("ragged") and x.entry.kind != "pictures":
        notes.append("Their shapes differ, so they are padded. See mask(), bucket() and patches().")
    reason = f"Each {x.key!r} is one sample, since {why}{_about(y, target)}."
    return Suggestion(reason, _finished(summary, x, stack(x)), y, tuple(notes))


def _joined(summary: FileSetSummary, x: Item, companions: list[Item]) -> Suggestion:
    axis, notes = _sample_axis(x, companions, summary.surveys[0].is_matlab), list[str]()
    matching = {
        e.key: own
        for e in companions
        if e.rank
        for own in (0, -1)[:: 1 if axis else -1]
        if e.rows(own) == x.rows(axis) and (axis or own == 0)
    }
    count = sum(filter(None, x.rows(axis)))
    target = _target(x, [each for each in companions if each.key in matching], count)

    def join(item: Item, axis: int) -> ArrayCall:
        options = {"axis": axis * (item.rank > 1), "unpack": item.entry.is_packed}
        call = ArrayCall.of(item.key, **options)
        is_ragged = item.entry.kind == "references" and summary.built(call) is None
        return ArrayCall.of(item.key, **options, ragged=is_ragged)

    y = _finished(summary, target, join(target, matching[target.key])) if target else None
    if y is None and len(x.shapes) > 1:
        y, notes = hints.labels_around(summary, x, join(x, axis))
    if axis:
        reason = f"Samples seem to lie along the last axis of {x.key!r}, hence axis=-1"
    elif len(x.shapes) > 1:
        reason = f"Each {x.key!r} holds many samples, and they are joined end to end"
        notes.append("If each is one sample instead, add stack=True.")
    else:
        kinds = {"pictures": "holds encoded pictures", "sparse": "is a sparse matrix"}
        plain = "is the largest array that is no label"
        if x.is_label or BOOKKEEPING.search(x.leaf):
            plain = (
                "is the largest array, though by its name no input; the inputs may lie elsewhere"
            )
        reason = f"{x.key!r} {kinds.get(x.entry.kind, plain)}"
    return Suggestion(
        f"{reason}{_about(y, target)}.", _finished(summary, x, join(x, axis)), y, tuple(notes)
    )


def _target(x: Item, companions: list[Item], count: int) -> Item | None:
    """One that is named like a label, or else the only one that could be of `count` rows."""
    possible = [
        e
        for e in companions
        if (e.entry.is_numeric or e.entry.kind == "text") and not e.entry.fields
    ]
    if named := [each for each in possible if each.is_label]:
        return min(named, key=lambda each: (each.entry.kind == "text", len(each.leaf), each.size))
    possible = [e for e in possible if not (BOOKKEEPING.search(e.leaf) or INPUT.search(e.leaf))]
    largest = x.size if INPUT.search(x.leaf) else max(count, x.size // 4)
    possible = [each for each in possible if each.size <= largest]
    return possible[0] if len(possible) == 1 and count > 1 else None


def _about(y: ArrayCall | None, target: Item | None) -> str:
    if y is None:
        return ""
    if target is None or y.key != target.key:
        return f", and its label is in its {'attribute' if y.methods[0][0] == 'attr' else 'name'}"
    why = "is named like a label" if target.is_label else "alone lines up with it"
    return f", and {y.key!r} {why}"


def _finished(summary: FileSetSummary, item: Item, call: ArrayCall) -> ArrayCall:
    """With whatever turns its rows into numbers of one shape."""
    if item.entry.kind == "pictures":
        return hints.decoding(summary, call)
    if item.entry.kind == "text":
        return call.then("encode")
    return call.then("pad") if item.entry.kind == "ragged" or call.options.get("ragged") else call


def _sample_axis(x: Item, companions: list[Item], is_matlab: bool) -> int:
    if x.rank < 2 or x.entry.kind not in ("numbers", "sparse"):
        return 0
    smaller = [each for each in companions if each.rank and each.size < x.size]
    smaller = [each for each in smaller if each.is_label] or smaller
    first, last = (
        any(
            x.rows(axis) in (e.rows(axis), e.rows(0 if math.prod(e.shapes[0][1:]) == 1 else axis))
            for e in smaller
        )
        for axis in (0, -1)
    )
    if first != last:
        return 0 if first else -1
    if len({shape[1:] for shape in x.shapes}) > 1:
        return -1
    is_wide = (
        len(x.shapes) == 1
        and x.entry.kind == "numbers"
        and x.shapes[0][-1] > 20 * max(x.shapes[0][:-1])
    )
    return -1 if is_matlab or (is_wide and not first and max(x.shapes[0][:-1]) <= 64) else 0
