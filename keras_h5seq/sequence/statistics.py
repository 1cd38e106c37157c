"""Whole passes over a view's rows in bounded memory: its targets, and statistics of its inputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.array.lazy import Lazy, Padding
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows
from keras_h5seq.sequence import batches, nests
from keras_h5seq.sequence.core import Loader, core_of, has_hooks, require_all_rows, unsharded
from keras_h5seq.sequence.parts import LoaderSource
from keras_h5seq.sequence.running_stats import Axis, RunningStats, Stats
from keras_h5seq.sequence.sources import Sources

# `Stats` for one input, or a tuple or a dict of them for several.
StatsOfInputs = Stats | tuple["StatsOfInputs", ...] | dict[str, "StatsOfInputs"]

_X = 0
_Y = 1


def targets_of(loader: Loader) -> Any:
    """All of `y`, as the model gets it, in the order of `ordered()`."""
    view = loader.ordered()
    if has_hooks(loader):
        require_all_rows(view)
        pieces = (_targets_in(view[index]) for index in range(len(view)))
        if core_of(loader).sources.has_ragged:  # `preprocess` may give any number of rows
            return keras.tree.map_structure(_joined, *pieces)
    else:
        sources = core_of(loader).sources
        stored = [source for _, source in nests.leaves(_targets_in(sources.parts), "y")]
        values_in_row = sum(math.prod(source.shape[1:]) for source in stored)
        blocks = _blocks(core_of(view).row_order, values_in_row)
        pieces = (_read_and_cast(sources, rows, _Y) for rows in blocks)
    return _collected(pieces, view.num_samples)


def stats_of(loader: Loader, axis: Axis, preprocessed: bool | None) -> StatsOfInputs:
    loader = unsharded(loader)  # so that all processes get the same values
    if preprocessed and has_hooks(loader):
        return _of_batches(loader.ordered(), axis)
    if preprocessed is None and has_hooks(loader) and _changes_inputs(loader.ordered()):
        raise ValueError(
            f"{type(loader).__name__} changes `x` as it makes a batch, so stats() could mean two "
            "things. Pass preprocessed=True for what the model gets, or preprocessed=False for the "
            "values before that."
        )
    core = core_of(loader)
    x = core.sources.parts[_X]
    if not preprocessed:
        for name, source in nests.leaves(x, "x"):
            _require_padding_is_known(name, source)
    results = [
        _of_source(name, source, core.row_order, axis) for name, source in nests.leaves(x, "x")
    ]
    return _nested_like(x, results)


def _require_padding_is_known(name: str, source: LoaderSource) -> None:
    if isinstance(source, Lazy) and source.padding is Padding.VALUES and not source.unpadded():
        raise ValueError(
            f"`{name}`, {source.label}, holds padding, but after the methods that follow pad(), "
            "stats() cannot tell where. Call pad() last, or take stats() before those methods. To "
            "count the padding too, pass preprocessed=True."
        )


def _nested_like(x: Any, results: list[Stats]) -> StatsOfInputs:
    remaining = iter(results)
    nest: StatsOfInputs = nests.mapped(lambda _: next(remaining), x)
    return nest


def _targets_in(batch: Any) -> Any:
    if len(batch) < 2:
        raise ValueError("This loader has no targets. Pass `y`, or return one from `preprocess`.")
    return batch[_Y]


def _joined(*pieces: Array) -> Array:
    shapes = {piece.shape[1:] for piece in pieces}
    if len(shapes) > 1:
        raise ValueError(
            f"`y` must keep its shape from batch to batch, but its rows have {sorted(shapes)[:2]}. "
            "Pad it the same way in every call of `preprocess`."
        )
    return np.concatenate(pieces)


def _read_and_cast(sources: Sources, rows: Rows, part: int) -> Any:
    (values,) = batches.cast((sources.read(rows, part),), keras.config.floatx())
    return values


def _changes_inputs(view: Loader) -> bool:
    """Whether the first batch's `x` differs from what is stored."""
    stored = dict(nests.leaves(_read_and_cast(core_of(view).sources, view.rows(0), _X), "x"))
    try:
        served = dict(nests.leaves(view[0][_X], "x"))
    except Exception:  # as when `preprocess` needs the very statistics that are being taken
        return False
    if stored.keys() != served.keys():
        return True
    return not all(
        np.array_equal(values, served[name], equal_nan=values.dtype.kind == "f")
        for name, values in stored.items()
    )


def _of_batches(view: Loader, axis: Axis) -> StatsOfInputs:
    """The statistics of `x` as `preprocess` returns it."""
    require_all_rows(view)
    stats: dict[str, RunningStats] = {}
    # Where a batch keeps the shape of a padded source, the padding is left out.
    real_shapes = {
        (name, source.shape[1:]): unpadded.shapes()
        for name, source in core_of(view).sources.named
        if isinstance(source, Lazy) and (unpadded := source.unpadded())
    }
    with notify.progress("Computing statistics", len(view)) as advance:
        for index, (x, *_) in enumerate(view):
            for name, values in nests.leaves(x, "x"):
                shapes = real_shapes.get((name, values.shape[1:]))
                if name not in stats:
                    own_axis = _feature_axis(axis, shapes)
                    stats[name] = RunningStats(name, values.shape, values.dtype, own_axis)
                if shapes is None:
                    stats[name].add(values)
                    continue
                for sample, shape in zip(values, shapes[view.rows(index)], strict=True):
                    stats[name].add(sample[tuple(map(slice, shape))][None])
            advance(1)
    return _nested_like(x, [running.result() for running in stats.values()])


def _of_source(name: str, source: LoaderSource, row_order: RowOrder, axis: Axis) -> Stats:
    """The statistics of one stored input, without any padding."""
    if isinstance(source, Lazy):
        source = source.unpadded() or source
        if source.is_ragged:
            return _of_ragged_source(name, source, row_order, axis)
    stats = RunningStats(name, source.shape, source.dtype, axis)
    for block in _read_blocks(source, row_order, math.prod(source.shape[1:])):
        stats.add(block)
    return stats.result()


def _of_ragged_source(name: str, source: Lazy, row_order: RowOrder, axis: Axis) -> Stats:
    shapes = source.shapes()
    varies = (shapes != shapes[0]).any(axis=0)
    shape = (len(shapes), *np.where(varies, 1, shapes[0]).tolist())
    stats = RunningStats(name, shape, source.value_dtype, _feature_axis(axis, shapes))
    if any(varies[kept - 1] for kept in stats.kept_axes):
        raise ValueError(
            f"`axis` must name axes that all samples of `{name}` have alike, but got {axis!r}."
        )
    for block in _read_blocks(source, row_order, int(shapes.prod(axis=1).max())):
        for sample in block:
            stats.add(sample[None])
    return stats.result()


def _feature_axis(axis: Axis, sample_shapes: Rows | None) -> Axis:
    """`axis`, except that samples which differ along the usual axis -1 are one feature."""
    if axis == -1 and sample_shapes is not None and np.ptp(sample_shapes[:, -1:]) > 0:
        return None
    return axis


def _read_blocks(source: LoaderSource, row_order: RowOrder, values_in_row: int) -> Iterator[Array]:
    with notify.progress("Computing statistics", len(row_order.partition)) as advance:
        for rows in _blocks(row_order, values_in_row):
            yield source[rows]
            advance(len(rows))


def _blocks(row_order: RowOrder, values_in_row: int) -> Iterator[Rows]:
    """The rows of a view's `ordered()`, in blocks that fit in memory even as float64."""
    row_bytes = 8 * max(1, values_in_row)
    blocks = row_order.ordered().replace(batch_size=max(1, 2 * BLOCK_BYTES // row_bytes))
    return (blocks.rows(0, index) for index in range(len(blocks)))


def _collected(pieces: Iterable[Any], num_rows: int) -> Any:
    """Nests of arrays, joined into one nest with up to `num_rows` rows."""

    def allocate(leaf: Array) -> Array:
        remedy = "Take the targets of a `subset`."
        machine.require_memory(leaf[:1].nbytes * num_rows, "Holding all of `y`", remedy)
        return np.empty((num_rows, *leaf.shape[1:]), leaf.dtype)

    whole = None
    start = 0
    with notify.progress("Reading targets", num_rows) as advance:
        for piece in pieces:
            if whole is None:
                whole = nests.mapped(allocate, piece)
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
