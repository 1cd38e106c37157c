"""NumPy's functions that combine rows, each from one pass over a lazy array in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.array import stats
from keras_h5seq.array.indexing import map_blocks
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.stats import Axes, ByUfunc, Moments, Partial, Reduction, Total
from keras_h5seq.array.views.row_wise import quietly
from keras_h5seq.rows import Array, Rows, as_rows

T = TypeVar("T")

_UFUNCS = {
    **{"min": np.minimum, "amin": np.minimum, "nanmin": np.fmin},
    **{"max": np.maximum, "amax": np.maximum, "nanmax": np.fmax},
    **{"any": np.logical_or, "all": np.logical_and},
}
_MEANS = ("mean", "nanmean")
_SUMS = ("sum", "nansum", "count_nonzero")
_SPREADS = ("var", "nanvar", "std", "nanstd")
NAMES = (*_UFUNCS, *_MEANS, *_SUMS, *_SPREADS)
_OPTIONS = {"axis", "keepdims", "dtype", "ddof"}


def each_block(
    function: Callable[[Array], T], array: Lazy | Array, blocks: Iterable[range | Rows], count: int
) -> Iterator[T]:
    """`function` of the values of each block of rows, in order. The blocks hold `count` rows."""

    def work(rows: range | Rows) -> tuple[T, Sized]:
        index = rows if isinstance(array, Lazy) else as_rows(rows)
        return function(array[index]), rows

    results: Iterator[tuple[T, Sized]] = map(work, blocks)
    if not isinstance(array, Lazy):
        results = stats.on_all_cores(work, blocks)
    elif count * array.working_bytes > stats.PASS_BYTES:
        results = map_blocks(work, blocks, array)
    with notify.progress("Reading all rows", count) as advance:
        for result, rows in results:
            yield result
            advance(len(rows))


def reduce(function: Any, array: Lazy, axes: Axes, options: dict[str, Any]) -> Any:
    """`function(array, **options)`, for one of `NAMES` over `axes`, which include the rows.

    None if only the loaded array can give that.
    """
    name = function.__name__
    kinds = "biuf" if name in _SPREADS else "biufc"
    if options.keys() - _OPTIONS or array.dtype.kind not in kinds or not array.row_bytes:
        return None
    with quietly():
        like_result = function(np.zeros((1,) * len(array.shape), array.dtype), **options)
    dtype = np.asarray(like_result).dtype
    is_exact = name in _SUMS and dtype.kind in "biu" and array.dtype.kind in "biu"
    if options.get("dtype") is not None and not (is_exact or dtype.kind in "fc"):
        return None

    skipna = name.startswith("nan")
    # NumPy sums float32 rows in float32, which stops counting at 17 million.
    wide = dtype if dtype.kind in "biu" else np.result_type(dtype, np.float64)
    reduction: Reduction = Total(wide, skipna)
    if name in _UFUNCS:
        reduction = ByUfunc(_UFUNCS[name], bool if name in ("any", "all") else None)
    elif name in _SPREADS:
        reduction = Moments(skipna)

    def of_block(block: Array) -> Partial:
        return stats.reduce_block(reduction, block != 0 if name == "count_nonzero" else block, axes)

    partial = stats.combine(reduction, _each_block(of_block, array))
    result = np.asarray(_finish(name, partial, options.get("ddof", 0))).astype(dtype)
    if type(like_result) is int:  # as from `count_nonzero`, before NumPy 2.3
        return int(result)
    return np.expand_dims(result, axes) if options.get("keepdims") else result[()]


def unique(array: Lazy, return_counts: bool) -> Any:
    def of_block(block: Array) -> tuple[Array, Array]:
        return np.unique(block, return_counts=True)

    def merge(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        # Sorting takes several arrays of this length.
        nbytes = sum(len(values) for values, _ in parts) * (2 * array.dtype.itemsize + 48)
        what = f"Holding the distinct values of {array.label}"
        machine.require_free_memory(nbytes, what, "Round them first, or use np.histogram.")
        values, counts = map(np.concatenate, zip(*parts, strict=True))
        distinct, places = np.unique(values, return_inverse=True)
        return distinct, np.bincount(places, counts).astype(np.intp)

    # Parts are merged once they outgrow the first, so that each value is sorted only a few times.
    parts: list[tuple[Array, Array]] = []
    pending = 0
    for values, counts in _each_block(of_block, array):
        parts.append((values, counts))
        pending += len(values)
        if pending > len(parts[0][0]):
            parts = [merge(parts)]
            pending = 0
    values, counts = merge(parts) if len(parts) > 1 else parts[0]
    return (values, counts) if return_counts else values


def bincount(array: Lazy, minlength: int) -> Array:
    total = np.zeros(0, np.intp)
    for counts in _each_block(lambda block: np.bincount(block, minlength=minlength), array):
        shorter, total = sorted((total, counts), key=len)
        total[: len(shorter)] += shorter
    return total


def histogram(array: Lazy, bins: Any, limits: Any, density: Any) -> tuple[Array, Array]:
    """A number of bins with no `limits` takes one more pass, which finds those."""
    if limits is None and np.ndim(bins) == 0:
        limits = tuple(_ends(np.concatenate(list(_each_block(_ends, array)))))
    results = _each_block(lambda block: np.histogram(block, bins, limits), array)
    total, edges = next(results)
    for counts, _ in results:
        total += counts
    if density:
        return total / np.diff(edges).astype(float) / total.sum(), edges
    return total, edges


def _ends(values: Array) -> Array:
    return np.array([values.min(), values.max()])


def _each_block(function: Callable[[Array], T], array: Lazy) -> Iterator[T]:
    return each_block(function, array, array.blocks(stats.PASS_BYTES), array.shape[0])


def _finish(name: str, partial: Partial, ddof: float) -> Any:
    if name in _UFUNCS:
        return partial[0]
    if name in _SUMS:
        return partial[1]
    with np.errstate(invalid="ignore", divide="ignore"):  # where every value is NaN
        if name in _MEANS:
            return partial[1] / partial[0]
        freedom = np.maximum(partial[0] - ddof, 0)
        variance = partial[2] / freedom
    return np.sqrt(variance) if name.endswith("std") else variance
