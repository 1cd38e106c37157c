"""Whole passes over a view's rows in bounded memory: its targets, and statistics of its inputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.rows import BLOCK_BYTES, Rows
from keras_h5seq.sequence import batches, nests
from keras_h5seq.sequence.core import core_of, overrides
from keras_h5seq.sequence.running_stats import Axis, RunningStats
from keras_h5seq.sequence.sources import Sources

if TYPE_CHECKING:
    from keras_h5seq.sequence.h5sequence import H5Sequence


def targets_of(loader: H5Sequence) -> Any:
    view, sources = loader.ordered(), core_of(loader).sources
    if _has_hooks(loader):
        pieces = (_targets_in(view[index]) for index in range(len(view)))
    else:
        stored = [source for _, source in nests.leaves(_targets_in(sources.parts), "")]
        blocks = _blocks(core_of(view).plan, sum(math.prod(each.shape[1:]) for each in stored))
        pieces = (
            batches.cast((sources.read(rows, 1),), keras.config.floatx())[0] for rows in blocks
        )
    return _collected(pieces, view.num_samples)


def stats_of(loader: H5Sequence, axis: Axis, preprocessed: bool | None) -> Any:
    if preprocessed and _has_hooks(loader):
        return _of_batches(loader.ordered(), axis)
    if preprocessed is None and _has_hooks(loader) and _changes_inputs(loader.ordered()):
        notify.warn(
            f"{type(loader).__name__} changes `x` as it makes a batch, and stats() describes `x` "
            "as stored. Pass preprocessed=True for what the model gets, or preprocessed=False for "
            "the stored values without this warning."
        )
    return _of_sources(core_of(loader).sources, core_of(loader).plan, axis)


def _has_hooks(loader: H5Sequence) -> bool:
    return overrides(loader, "preprocess") or overrides(loader, "__getitem__")


def _targets_in(batch: Any) -> Any:
    if len(batch) < 2:
        raise ValueError("This loader has no targets. Pass `y`, or return one from `preprocess`.")
    return batch[1]


def _changes_inputs(view: H5Sequence) -> bool:
    stored = batches.cast((core_of(view).sources.read(view.rows(0), 0),), keras.config.floatx())
    try:
        before, after = (dict(nests.leaves(batch[0], "x")) for batch in (stored, view[0]))
    except Exception:  # as when `preprocess` needs the very statistics that are being taken
        return False
    return before.keys() != after.keys() or not all(
        np.array_equal(e, after[name], equal_nan=e.dtype.kind == "f") for name, e in before.items()
    )


def _of_batches(view: H5Sequence, axis: Axis) -> Any:
    stats: dict[str, RunningStats] = {}
    # Where a batch keeps the shape of a padded source, the padding is left out.
    padded = {
        name: (source.shape[1:], unpadded.shapes())
        for name, source in core_of(view).sources.named
        if isinstance(source, Lazy) and (unpadded := source.unpadded())
    }
    with notify.progress("Computing statistics", len(view)) as advance:
        for index, (x, *_) in enumerate(view):
            for name, values in nests.leaves(x, "x"):
                shape, sizes = padded.get(name, (None, values))
                is_padded = values.shape[1:] == shape
                if name not in stats:
                    # As for the sources, samples that differ along the last axis are one feature.
                    is_one = is_padded and axis == -1 and np.ptp(sizes[:, -1]) > 0
                    stats[name] = RunningStats(
                        name, values.shape, values.dtype, None if is_one else axis
                    )
                for sample, size in (
                    zip(values, sizes[view.rows(index)], strict=True) if is_padded else ()
                ):
                    stats[name].add(sample[tuple(map(slice, size))][None])
                if not is_padded:
                    stats[name].add(values)
            advance(1)
    results = [each.result() for each in stats.values()]
    return nests.mapped(lambda _: results.pop(0), x)


def _collected(pieces: Iterable[Any], num_rows: int) -> Any:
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


def _of_sources(sources: Sources, plan: RowOrder, axis: Axis) -> Any:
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


def _blocks(plan: RowOrder, numbers_a_row: int) -> Iterator[Rows]:
    # Reckoned at 8 bytes a number, since `stats` works in float64.
    blocks = plan.ordered().but(batch_size=max(1, 2 * BLOCK_BYTES // (8 * max(1, numbers_a_row))))
    return (blocks.rows(0, index) for index in range(len(blocks)))
