"""Digests of a view's rows and of its data, by which a state is known to be of this loader.

Users store them. They depend on values, shapes and order alone, so that a copy of the files on
another machine, or in another layout, gives the same.
"""

from __future__ import annotations

import hashlib
import weakref
from typing import Any

import numpy as np

from keras_h5seq.array.adapters import InMemory
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.stored import Stored
from keras_h5seq.array.views.encode import Encoded
from keras_h5seq.array.views.labels import PerDataset
from keras_h5seq.array.views.lookup import LookedUp
from keras_h5seq.array.views.take import Taken
from keras_h5seq.order.members import listed, row_ranges_of
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.readers.composed import ArraySource
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, descendants
from keras_h5seq.rows import Array
from keras_h5seq.sequence.sources import Sources

# Of each stored array: so many evenly spread rows, and of a large row only a box in its middle.
_ROWS, _RAGGED_ROWS, _MOST_VALUES = 256, 32, 2**14

_known: weakref.WeakKeyDictionary[RowOrder | Sources, str] = weakref.WeakKeyDictionary()


def of_rows(plan: RowOrder) -> str:
    """The view's rows in its order, and their chances. It is the same for every shard."""
    if plan not in _known:
        ranges = row_ranges_of(plan.members)
        starts = ranges.starts if ranges else listed(plan.members, "A state")
        stops = starts + (ranges.lengths if ranges else 1)
        is_break = starts[1:] != stops[:-1]
        parts = [starts[np.append(True, is_break)], stops[np.append(is_break, True)]]
        if plan.draw and len(plan.draw.cumulative) == len(plan.members):
            parts.append(plan.draw.cumulative.astype(np.float32))
        if plan.mix:
            parts += [
                plan.mix.by_label,
                plan.mix.bounds,
                plan.mix.weights,
                np.array(plan.mix.together),
            ]
        _known[plan] = _digest(parts)
    return _known[plan]


def of_data(sources: Sources) -> str:
    if sources not in _known:
        parts: list[Any] = []
        for _, given in sources.named:
            source = given if isinstance(given, Lazy) else ArraySource(given)
            parts.append(np.array(source.shape))
            for each in descendants([source], sources.stored):
                if isinstance(each, Taken):
                    parts.append(each.picks)
                elif isinstance(
                    each, Stored | InMemory | ArraySource | Encoded | PerDataset | LookedUp
                ):
                    parts += [] if getattr(each, "has_paths", False) else [_sample_of(each)]
        _known[sources] = _digest(parts)
    return _known[sources]


def _sample_of(source: Source) -> Array:
    count = min(source.shape[0], _ROWS if source.element is None else _RAGGED_ROWS)
    rows = np.array([n * (source.shape[0] - 1) // max(1, count - 1) for n in range(count)])
    size = np.array(source.shape[1:], np.int64)
    while size.prod(dtype=float) > _MOST_VALUES:
        size[size.argmax()] //= 2
    if tuple(size) == source.shape[1:]:
        return source[rows]
    corners = np.tile((source.shape[1:] - size) // 2, (count, 1))
    return source.read(Selection(rows, 1, corners, tuple(size.tolist())))


def _digest(parts: list[Any]) -> str:
    digest = hashlib.sha256()

    def add(values: Any) -> None:
        if isinstance(values, str | bytes):
            digest.update(
                values if isinstance(values, bytes) else values.encode(errors="surrogatepass")
            )
        elif (values := np.asarray(values)).dtype.names:
            for name in values.dtype.names:
                add(values[name])
        elif values.dtype.kind in "OSUT":
            for each in values.ravel().tolist():
                add(each if values.ndim or isinstance(each, str | bytes) else repr(each))
        else:
            digest.update(f"{values.shape}".encode())
            digest.update(values.astype(values.dtype.newbyteorder("<")).tobytes())

    for part in parts:
        add(part)
    return digest.hexdigest()[:32]
