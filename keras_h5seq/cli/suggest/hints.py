"""Labels that lie in attributes and names, and the size at which to decode pictures."""

from __future__ import annotations

import collections
import re
from typing import Any

from keras_h5seq import H5Array
from keras_h5seq.cli.suggest.call import ArrayCall
from keras_h5seq.cli.suggest.summary import LABEL, FileSetSummary, Item

_USUAL_SIZE = (224, 224)
_PICTURES_TRIED, _ATTRIBUTES_TRIED = 16, 12
# A group's name, the word that starts a dataset's name, the word that starts a file's, a folder's.
_NAME_PATTERNS = (
    r":/(?:.*/)?([^/]+)/[^/]+$",
    r":/(?:.*/)?([A-Za-z]+)[^/]*\d[^/]*$",
    r"/([A-Za-z]+)[^/]*\d[^/]*:/",
    r"/([^/]+)/[^/]+:/",
)


def label_attributes(summary: FileSetSummary, x: Item) -> list[str]:
    """The attributes on or above the first dataset; those named like labels first."""
    key, names = x.names[0], list[str]()
    while True:
        names += [
            name
            for name in summary.tree.get(key or "/").attrs
            if not re.match(r"_|[A-Z_]+$|MATLAB", name)
        ]
        if not key:
            return sorted(dict.fromkeys(names), key=lambda name: not LABEL.search(name))[
                :_ATTRIBUTES_TRIED
            ]
        key = key.rpartition("/")[0]


def labels_around(
    summary: FileSetSummary, x: Item, call: ArrayCall
) -> tuple[ArrayCall | None, list[str]]:
    """A `y` for the datasets that `call` reads, if one is evident, and notes on any others."""
    array, found = summary.built(call), []
    if array is None:
        return None, []
    for name in label_attributes(summary, x):
        values = _values(array, "attr", name)
        if values and len(set(map(str, values))) > 1:
            y = call.then("attr", name)
            y = y.then("encode") if isinstance(values[0], str) else y
            found.append((bool(LABEL.search(name)), y, f"attr({name!r})"))
    for pattern in _NAME_PATTERNS:
        counts = collections.Counter(_values(array, "names", pattern))
        is_classes = 1 < len(counts) <= len(x.names) / 2 and min(counts.values()) > 1
        if is_classes:
            # Numbered groups are more often subjects or sessions than classes.
            is_evident = not any(
                re.search(r"\d", name) and not LABEL.search(name) for name in counts
            )
            found.append(
                (is_evident, call.then("names", pattern).then("encode"), f"names({pattern!r})")
            )
            break
    chosen = next((y for is_evident, y, _ in found if is_evident), None)
    others = [f".{text}" for _, y, text in found if y is not chosen][:4]
    return chosen, [
        f"These also differ between samples, and may be labels: {', '.join(others)}."
    ] * bool(others)


def decoding(summary: FileSetSummary, call: ArrayCall) -> ArrayCall:
    """`call`, with its pictures decoded at their own size if they share one."""
    array = summary.built(call)
    if array is None:
        return call.then("images", _USUAL_SIZE)
    try:
        first = array.take(range(min(len(array), _PICTURES_TRIED))).images()[:]
    except (OSError, ValueError, TypeError):
        return call.then("images", _USUAL_SIZE)
    sizes, is_grey = {each.shape[:2] for each in first}, all((e == e[..., :1]).all() for e in first)
    options = {"color_mode": "grayscale"} if is_grey else {}
    return call.then("images", sizes.pop() if len(sizes) == 1 else _USUAL_SIZE, **options)


def _values(array: H5Array, method: str, argument: str) -> list[Any]:
    """Those of up to some thousands of rows, evenly spread; none if any row lacks one."""
    try:
        return list(getattr(array, method)(argument)[:: 1 + len(array) // 5000])
    except (KeyError, TypeError, ValueError):
        return []
