"""Digests of a view's rows and of its data, by which a state is known to be of this loader.

Users store them. They depend on values, shapes and order alone, so that a copy of the files on
another machine, or in another layout, gives the same.
"""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from typing import Any

import numpy as np

from keras_h5seq.array.adapters import InMemory
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.order.members import runs_of
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.readers.composed import ArraySource
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, descendants
from keras_h5seq.rows import Array, Rows
from keras_h5seq.sequence.sources import Sources

# The sample of an array's values: so many evenly spread rows, dense or ragged, and of a large row
# only a box in its middle.
_SAMPLED_ROWS = 256
_SAMPLED_RAGGED_ROWS = 32
_MOST_VALUES_IN_ROW = 2**14
# Each `fit` reads so many rows to know its data, which is a small part of one batch.
_ROWS_OF_INPUTS = 4

_known: weakref.WeakKeyDictionary[RowOrder | Sources, str] = weakref.WeakKeyDictionary()
_known_inputs: weakref.WeakKeyDictionary[Sources, str] = weakref.WeakKeyDictionary()


def of_rows(order: RowOrder) -> str:
    """A digest of a view's rows and of their chances. It is the same for every shard."""
    if order not in _known:
        runs = runs_of(order.members, "A state")
        parts: list[Array] = [runs.starts, runs.starts + runs.lengths]
        if order.draw and len(order.draw.cumulative) == len(order.members):
            parts.append(order.draw.cumulative.astype(np.float32))
        if mix := order.mix:
            parts += [mix.by_label, mix.bounds, mix.weights, np.array(mix.together)]
        _known[order] = _digest(parts)
    return _known[order]


def of_data(sources: Sources) -> str:
    """A digest of the shapes of a loader's arrays, and of a sample of the values behind them."""
    if sources not in _known:
        parts = []
        for _, source in sources.named:
            parts.append(np.array(source.shape))
            for inner in _arrays_beneath(source, sources):
                if inner.picks is not None:
                    parts.append(inner.picks)
                if inner.has_own_values:
                    parts.append(_sample_of(inner, _spread_rows(inner)))
        _known[sources] = _digest(parts)
    return _known[sources]


def of_inputs(sources: Sources) -> str:
    """A digest of the first stored rows beneath the first input, whatever is made of them."""
    if sources not in _known_inputs:
        _, first = sources.named[0]
        parts = []
        for inner in _arrays_beneath(first, sources):
            if inner.has_own_values:
                parts.append(np.array(inner.shape))
                rows = np.arange(min(inner.shape[0], _ROWS_OF_INPUTS))
                with contextlib.suppress(OSError):  # the view may leave damaged rows out
                    parts.append(_sample_of(inner, rows))
        _known_inputs[sources] = _digest(parts)
    return _known_inputs[sources]


def _arrays_beneath(source: Lazy | Array, sources: Sources) -> list[Lazy]:
    if not isinstance(source, Lazy):
        source = InMemory(ArraySource(source))
    return [inner for inner in descendants([source], sources.stored) if isinstance(inner, Lazy)]


def _spread_rows(source: Source) -> Rows:
    count = min(source.shape[0], _SAMPLED_RAGGED_ROWS if source.is_ragged else _SAMPLED_ROWS)
    last_row = source.shape[0] - 1
    return np.array([number * last_row // max(1, count - 1) for number in range(count)])


def _sample_of(source: Source, rows: Rows) -> Array:
    size = np.array(source.shape[1:], np.int64)
    while size.prod(dtype=float) > _MOST_VALUES_IN_ROW:
        size[size.argmax()] //= 2
    if tuple(size) == source.shape[1:]:
        return source[rows]
    corners = np.tile((source.shape[1:] - size) // 2, (len(rows), 1))
    return source.read(Selection(rows, 1, corners, tuple(size.tolist())))


def _digest(parts: list[Array]) -> str:
    digest = hashlib.sha256()

    def add(values: Any) -> None:
        if isinstance(values, str):
            values = values.encode(errors="surrogatepass")
        if isinstance(values, bytes):
            digest.update(values)
            return
        values = np.asarray(values)
        if values.dtype.names:
            for name in values.dtype.names:
                add(values[name])
        elif values.dtype.kind in "OSUT":
            for value in values.ravel().tolist():
                is_lone_object = not values.ndim and not isinstance(value, str | bytes)
                add(repr(value) if is_lone_object else value)
        else:
            digest.update(f"{values.shape}".encode())
            digest.update(values.astype(values.dtype.newbyteorder("<")).tobytes())

    for part in parts:
        add(part)
    return digest.hexdigest()[:32]
