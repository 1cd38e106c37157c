"""Labels that lie in attributes and names, and the size at which to decode pictures."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from keras_h5seq import H5Array
from keras_h5seq.cli.suggest.call import ArrayCall
from keras_h5seq.cli.suggest.summary import LABEL, FileSetSummary, Item

_USUAL_SIZE = (224, 224)
_PICTURES_TRIED = 16
_ATTRIBUTES_TRIED = 12
_ROWS_TRIED = 5000
_MOST_LISTED = 4
# The attributes that libraries keep for themselves.
_INTERNAL = re.compile(r"_|[A-Z_]+$|MATLAB")
# The parts of "<file>:/<dataset>" that may name a class.
_NAME_PATTERNS = (
    r":/(?:.*/)?([^/]+)/[^/]+$",  # the group
    r":/(?:.*/)?([A-Za-z]+)[^/]*\d[^/]*$",  # the word that starts a numbered dataset's name
    r"/([A-Za-z]+)[^/]*\d[^/]*:/",  # the word that starts a numbered file's name
    r"/([^/]+)/[^/]+:/",  # the folder
)


class _Candidate(NamedTuple):
    """Something that differs between samples. `is_evident` says that it looks like a label."""

    call: ArrayCall
    text: str
    is_evident: bool


def label_attributes(summary: FileSetSummary, x: Item) -> list[str]:
    """The attributes on or above the first dataset of `x`, with those named like labels first."""
    keys = [x.names[0]]
    while keys[-1]:
        keys.append(keys[-1].rpartition("/")[0])
    names = dict.fromkeys(name for key in keys for name in summary.tree.get(key or "/").attrs)
    own_names = [name for name in names if not _INTERNAL.match(name)]
    return sorted(own_names, key=lambda name: not LABEL.search(name))[:_ATTRIBUTES_TRIED]


def labels_around(
    summary: FileSetSummary, x: Item, call: ArrayCall
) -> tuple[ArrayCall | None, list[str]]:
    """A `y` for the datasets that `call` reads, if one is evident, and notes on any others."""
    array = summary.open_array(call)
    if array is None:
        return None, []
    candidates = list(_in_attributes(label_attributes(summary, x), array, call))
    if in_names := _in_names(x, array, call):
        candidates.append(in_names)
    chosen = next((candidate.call for candidate in candidates if candidate.is_evident), None)
    others = [f".{candidate.text}" for candidate in candidates if candidate.call is not chosen]
    if not others:
        return chosen, []
    shown = ", ".join(others[:_MOST_LISTED])
    return chosen, [f"These also differ between samples, and may be labels: {shown}."]


def decoding(summary: FileSetSummary, call: ArrayCall) -> ArrayCall:
    """`call`, with its pictures decoded at their own size if they share one."""
    array = summary.open_array(call)
    if array is None:
        return call.then("images", _USUAL_SIZE)
    try:
        pictures = array.take(range(min(len(array), _PICTURES_TRIED))).images()[:]
    except (OSError, ValueError, TypeError):
        return call.then("images", _USUAL_SIZE)
    sizes = {picture.shape[:2] for picture in pictures}
    size = sizes.pop() if len(sizes) == 1 else _USUAL_SIZE
    if all((picture == picture[..., :1]).all() for picture in pictures):
        return call.then("images", size, color_mode="grayscale")
    return call.then("images", size)


def _in_attributes(names: list[str], array: H5Array, call: ArrayCall) -> Iterator[_Candidate]:
    for name in names:
        values = _some_values(array.attr, name)
        if len(set(map(str, values))) < 2:
            continue
        y = call.then("attr", name)
        if isinstance(values[0], str):
            y = y.then("encode")
        yield _Candidate(y, f"attr({name!r})", is_evident=bool(LABEL.search(name)))


def _in_names(x: Item, array: H5Array, call: ArrayCall) -> _Candidate | None:
    """The first part of the datasets' names that divides them into classes, if any does."""
    for pattern in _NAME_PATTERNS:
        counts = collections.Counter(_some_values(array.names, pattern))
        if 1 < len(counts) <= len(x.names) / 2 and min(counts.values()) > 1:
            # Numbered groups are more often subjects or sessions than classes.
            is_numbered = any(re.search(r"\d", name) and not LABEL.search(name) for name in counts)
            y = call.then("names", pattern).then("encode")
            return _Candidate(y, f"names({pattern!r})", is_evident=not is_numbered)
    return None


def _some_values(method: Callable[[str], H5Array], argument: str) -> list[Any]:
    """What `attr` or `names` gives for evenly spread rows; nothing if any row lacks a value."""
    try:
        labels = method(argument)
        return list(labels[:: 1 + len(labels) // _ROWS_TRIED])
    except (KeyError, TypeError, ValueError):
        return []
