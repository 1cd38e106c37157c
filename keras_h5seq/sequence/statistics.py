"""Whole passes over a view's rows in bounded memory: its targets, and statistics of its inputs."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_h5seq import arguments, machine, notify
from keras_h5seq.array import reductions, stats
from keras_h5seq.array.indexing import rows_at_once
from keras_h5seq.array.lazy import Lazy, Padding
from keras_h5seq.array.stats import Axes, Partial, Stats, Summary
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.rows import Array, Rows
from keras_h5seq.sequence import batches, nests, passes
from keras_h5seq.sequence.core import Loader, core_of, has_hooks, require_all_rows, unsharded
from keras_h5seq.sequence.parts import LoaderSource
from keras_h5seq.sequence.sources import Sources

Axis = int | Sequence[int] | None
# `Stats` for one input, or a tuple or a dict of them for several.
StatsOfInputs = Stats | tuple["StatsOfInputs", ...] | dict[str, "StatsOfInputs"]

_X = 0
_Y = 1


def targets_of(loader: Loader) -> Any:
    """All of `y`, as the model gets it, in the order of `ordered()`."""
    pieces = target_pieces(loader)
    if has_hooks(loader) and core_of(loader).sources.has_ragged:  # of any number of rows each
        return keras.tree.map_structure(_joined, *pieces)
    return _collected(pieces, loader.ordered().num_samples)


def target_pieces(loader: Loader) -> Iterator[Any]:
    """The same, a few rows at a time."""
    view = loader.ordered()
    if has_hooks(loader):
        require_all_rows(view)
        return passes.pieces_of(view, _targets_in)
    sources = core_of(loader).sources
    stored = [source for _, source in nests.leaves(_targets_in(sources.parts), "y")]
    blocks = _blocks(core_of(view).row_order, min(map(_rows_in_a_block, stored)))
    return (_read_and_cast(sources, rows, _Y) for rows in blocks)


def stats_of(loader: Loader, axis: Axis, preprocessed: bool | None, skipna: bool) -> StatsOfInputs:
    loader = unsharded(loader)  # so that all processes get the same values
    summary = Summary(skipna)
    if preprocessed and has_hooks(loader):
        return _of_batches(loader.ordered(), axis, summary)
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
        _of_source(name, source, core.row_order, axis, summary)
        for name, source in nests.leaves(x, "x")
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


def _of_batches(view: Loader, axis: Axis, summary: Summary) -> StatsOfInputs:
    """The statistics of `x` as `preprocess` returns it."""
    require_all_rows(view)
    partials: dict[str, list[Partial]] = {}
    # Where a batch keeps the shape of a padded source, the padding is left out.
    real_shapes = {
        (name, source.shape[1:]): unpadded.shapes()[view.rows()]
        for name, source in core_of(view).sources.named
        if isinstance(source, Lazy) and (unpadded := source.unpadded())
    }
    starts: collections.Counter[str] = collections.Counter()
    axes: dict[str, Axes] = {}
    with notify.progress("Computing statistics", view.num_samples) as advance:
        for x in passes.inputs_of(view):
            for name, values in nests.leaves(x, "x"):
                rows = slice(starts[name], starts[name] + len(values))
                starts[name] = rows.stop
                shapes = real_shapes.get((name, values.shape[1:]))
                if name not in axes:
                    own_axis = _feature_axis(axis, shapes)
                    axes[name] = _reduced_axes(name, values.shape, values.dtype, own_axis)
                blocks = [values]
                if shapes is not None:
                    pairs = zip(values, shapes[rows], strict=True)
                    blocks = [sample[tuple(map(slice, shape))][None] for sample, shape in pairs]
                found = [*partials.get(name, ()), *_of_blocks(blocks, axes[name], summary)]
                partials[name] = [stats.combine(summary, found)] if found else []
            advance(len(values))
    return _nested_like(x, [summary.stats(partial) for (partial,) in partials.values()])


def _of_source(
    name: str, source: LoaderSource, row_order: RowOrder, axis: Axis, summary: Summary
) -> Stats:
    """The statistics of one stored input, without any padding."""
    if isinstance(source, Lazy):
        source = source.unpadded() or source
    is_ragged = isinstance(source, Lazy) and source.is_ragged
    if isinstance(source, Lazy) and is_ragged:
        axes = _axes_of_ragged_source(name, source, axis)
    else:
        axes = _reduced_axes(name, source.shape, source.dtype, axis)

    def of_rows(values: Array) -> list[Partial]:
        blocks = [sample[None] for sample in values] if is_ragged else [values]
        return _of_blocks(blocks, axes, summary)

    blocks = _blocks(row_order, _rows_in_a_block(source))
    results = reductions.each_block(of_rows, source, blocks, len(row_order.partition))
    return summary.stats(stats.combine(summary, itertools.chain.from_iterable(results)))


def _of_blocks(blocks: list[Array], axes: Axes, summary: Summary) -> list[Partial]:
    """One partial result for all the blocks, or none if they are empty."""
    filled = [block for block in blocks if all(block.shape[axis] for axis in axes)]
    partials = (stats.reduce_block(summary, block, axes) for block in filled)
    return [stats.combine(summary, partials)] if filled else []


def _axes_of_ragged_source(name: str, source: Lazy, axis: Axis) -> Axes:
    shapes = source.shapes()
    varies = (shapes != shapes[0]).any(axis=0)
    shape = (len(shapes), *np.where(varies, 1, shapes[0]).tolist())
    axes = _reduced_axes(name, shape, source.value_dtype, _feature_axis(axis, shapes))
    if not set(1 + np.flatnonzero(varies)) <= set(axes):
        raise ValueError(
            f"`axis` must name axes that all samples of `{name}` have alike, but got {axis!r}."
        )
    return axes


def _reduced_axes(name: str, shape: tuple[int, ...], dtype: np.dtype[Any], axis: Axis) -> Axes:
    """All axes but those that `axis` names as holding separate features."""
    if dtype.kind not in "biuf":
        raise TypeError(
            f"`stats` needs real numbers, but `{name}` holds {dtype}. Pick numeric columns "
            "with H5Array(..., fields=[...])."
        )
    rank = len(shape)
    given = axis if isinstance(axis, Sequence) else [axis]
    kept = [arguments.integer("axis", number) for number in given if number is not None]
    if rank == 1 and kept == [-1]:  # one number a row is one feature
        kept = []
    if any(not -rank < number < rank or number == 0 for number in kept):
        raise ValueError(
            f"`axis` must name feature axes of `{name}`, which has shape {shape} with rows "
            f"first, but got {axis!r}. Pass None for one value over all features."
        )
    return tuple(sorted(set(range(rank)) - {number % rank for number in kept}))


def _feature_axis(axis: Axis, sample_shapes: Rows | None) -> Axis:
    """`axis`, except that samples which differ along the usual axis -1 are one feature."""
    if axis == -1 and sample_shapes is not None and np.ptp(sample_shapes[:, -1:]) > 0:
        return None
    return axis


def _rows_in_a_block(source: LoaderSource) -> int:
    if not isinstance(source, Lazy):
        return max(1, stats.PASS_BYTES // max(8, source[:1].nbytes))
    if source.is_ragged:
        largest = int(source.shapes().prod(axis=1).max()) * source.value_dtype.itemsize
        return max(1, stats.PASS_BYTES // max(8, largest))
    return rows_at_once(source)


def _blocks(row_order: RowOrder, size: int) -> Iterator[Rows]:
    """The rows of a view's `ordered()`, so many at a time."""
    blocks = row_order.ordered().replace(batch_size=size)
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
