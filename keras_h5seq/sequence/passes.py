"""Whole passes over a view's rows, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.order.plan import Plan
from keras_h5seq.sequence import nests
from keras_h5seq.sequence.moments import Axis, Moments
from keras_h5seq.sequence.sources import Sources
from keras_h5seq.storage.reader import BLOCK_BYTES


def blocks_of(sources: Sources, part: int, plan: Plan) -> Iterator[Any]:
    """One of `x`, `y` and `sample_weight` as stored, in `ordered()` order, many rows at a time."""
    stored = [source for _, source in nests.leaves(sources.parts[part], "")]
    # Reckoned at 8 bytes a number, since `stats` works in float64.
    row_bytes = 8 * max(1, sum(int(np.prod(source.shape[1:])) for source in stored))
    blocks = plan.ordered().but(batch_size=max(1, 2 * BLOCK_BYTES // row_bytes))
    for index in range(len(blocks)):
        yield sources.read(blocks.rows(0, index), part)


def collected(pieces: Iterable[Any], num_rows: int) -> Any:
    """Nests of arrays, joined into one nest with `num_rows` rows."""
    whole, start = None, 0

    def room_for(leaf: Any) -> Any:
        remedy = "Take the targets of a `subset`."
        machine.require_memory(leaf[:1].nbytes * num_rows, "Holding all of `y`", remedy)
        return np.empty((num_rows, *leaf.shape[1:]), leaf.dtype)

    with notify.progress("Reading targets", num_rows) as advance:
        for piece in pieces:
            whole = nests.mapped(room_for, piece) if whole is None else whole
            pairs = zip(nests.leaves(whole, "y"), nests.leaves(piece, "y"), strict=True)
            for (name, target), (_, leaf) in pairs:
                if leaf.shape[1:] != target.shape[1:] or not np.can_cast(leaf.dtype, target.dtype):
                    raise ValueError(
                        f"`{name}` must keep its shape and type from batch to batch, but went from "
                        f"{target.dtype} {target.shape[1:]} to {leaf.dtype} {leaf.shape[1:]}. Pad "
                        "and cast it the same way in every call of `preprocess`."
                    )
                target[start : start + len(leaf)] = leaf
            start += len(leaf)
            advance(len(leaf))
    return nests.mapped(lambda leaf: leaf[:start], whole)


def stats_of(sources: Sources, plan: Plan, axis: Axis) -> Any:
    x = sources.parts[0]
    moments = [Moments(name, s.shape, s.dtype, axis) for name, s in nests.leaves(x, "x")]
    with notify.progress("Computing statistics", len(plan.partition)) as advance:
        for block in blocks_of(sources, 0, plan):
            for each, (_, values) in zip(moments, nests.leaves(block, "x"), strict=True):
                each.add(values)
            advance(len(values))
    results = (each.result() for each in moments)
    return nests.mapped(lambda _: next(results), x)
