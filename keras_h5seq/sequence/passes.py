"""Whole passes over a view's rows, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.order.plan import Plan
from keras_h5seq.rows import BLOCK_BYTES, Rows
from keras_h5seq.sequence import nests
from keras_h5seq.sequence.running_stats import Axis, RunningStats
from keras_h5seq.sequence.sources import Sources


def blocks_of(sources: Sources, part: int, plan: Plan) -> Iterator[Any]:
    """One of `x`, `y` and `sample_weight` as stored, in `ordered()` order, many rows at a time."""
    stored = [source for _, source in nests.leaves(sources.parts[part], "")]
    for rows in _blocks(plan, sum(int(np.prod(source.shape[1:])) for source in stored)):
        yield sources.read(rows, part)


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
    x, results = sources.parts[0], []
    for name, source in nests.leaves(x, "x"):
        source = (source.unpadded() or source) if isinstance(source, Lazy) else source
        is_ragged = isinstance(source, Lazy) and source.element is not None
        shape, dtype = (
            (_shape_of(source), source.element) if is_ragged else (source.shape, source.dtype)
        )
        # With the usual axis=-1, samples that are only as long as they happen to be are one
        # feature.
        assert dtype is not None
        stats = RunningStats(
            name,
            tuple(size or 1 for size in shape),
            dtype,
            None if axis == -1 and shape[-1] is None else axis,
        )
        if any(shape[kept] is None for kept in stats.kept):
            raise ValueError(
                f"`axis` must name axes that all samples of `{name}` have alike, but got {axis!r}."
            )
        size = source.shapes().prod(axis=1).max() if is_ragged else np.prod(shape[1:])
        with notify.progress("Computing statistics", len(plan.partition)) as advance:
            for rows in _blocks(plan, int(size)):
                block = source[rows]
                for values in (sample[None] for sample in block) if is_ragged else [block]:
                    stats.add(values)
                advance(len(rows))
        results.append(stats.result())
    return nests.mapped(lambda _: results.pop(0), x)


def _shape_of(source: Lazy) -> tuple[Any, ...]:
    """The shape of a ragged source, with None where its samples differ."""
    shapes = source.shapes()
    return (
        len(shapes),
        *(int(sizes[0]) if (sizes == sizes[0]).all() else None for sizes in shapes.T),
    )


def _blocks(plan: Plan, numbers_a_row: int) -> Iterator[Rows]:
    # Reckoned at 8 bytes a number, since `stats` works in float64.
    blocks = plan.ordered().but(batch_size=max(1, 2 * BLOCK_BYTES // (8 * max(1, numbers_a_row))))
    return (blocks.rows(0, index) for index in range(len(blocks)))
