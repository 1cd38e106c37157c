"""The table of NumPy's functions that need not load an array, and the rules that it names.

A rule knows which arguments are arrays and which are axes. It gives a lazy array or the result of
one pass, or None where the call needs the loaded array after all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_h5seq.array import operands, reductions
from keras_h5seq.array.indexing import get_item, load
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.numpy_calls import (
    BatchCall,
    Call,
    Input,
    lazy_among,
    on_loaded,
    replace_in,
    stand_in,
)
from keras_h5seq.array.views.concatenate import Concatenated
from keras_h5seq.array.views.elementwise import Cast, Elementwise
from keras_h5seq.array.views.row_wise import Product, Reshaped, RowWise
from keras_h5seq.array.views.sliced import Sliced
from keras_h5seq.array.views.transpose import Transposed
from keras_h5seq.array.views.windows import Windows
from keras_h5seq.rows import Array

Rule = Callable[[Call], Any]


# Rules for functions of each value alone


def ufunc_by_values(ufunc: np.ufunc, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    if ufunc.nout == 1 and not options:
        return operands.elementwise(ufunc, inputs)
    places = tuple(map(Input, range(len(inputs))))
    if ufunc.nout == 1:
        return operands.elementwise(BatchCall(ufunc, places, options), inputs)
    calls = [BatchCall(ufunc, places, options, output) for output in range(ufunc.nout)]
    results = tuple(operands.elementwise(call, inputs) for call in calls)
    return results if all(results) else None


def _by_values(*names: str) -> Rule:
    """The parameters with these names broadcast together. By default only the first does."""

    def rule(call: Call) -> Lazy | None:
        arrays = [name for name in names or [call.first] if call.given.get(name) is not None]
        others = [value for name, value in call.given.items() if name not in arrays]
        if any(lazy_among(others)) or call.given.get("kwargs"):
            return None
        places = {name: Input(number) for number, name in enumerate(arrays)}
        return operands.elementwise(
            call.on_batches(**places), [call.given[name] for name in arrays]
        )

    return rule


def _where(call: Call) -> Any:
    return _by_values("condition", "x", "y")(call) if len(call.given) == 3 else None


# Rules for functions along axes


def _axes(given: Any, rank: int) -> tuple[int, ...]:
    """The axes that an argument names, ascending. None names all. It raises as NumPy does."""
    if given is None:
        return tuple(range(rank))
    axes = np.atleast_1d(given).tolist()
    for axis in axes:
        np.empty((0,) * rank).swapaxes(axis, axis)
    return tuple(sorted({axis % rank for axis in axes}))


def _row_wise(call: Call, axes: tuple[int, ...], *arrays: str, **changes: Any) -> Lazy | None:
    """The call on each batch, if `axes` leave the rows alone.

    Args:
        arrays: The parameters beside the first that have a row for each sample.
        changes: Other values for some parameters.
    """
    is_list = type(call.array) in (list, tuple)
    given = [*(call.array if is_list else [call.array]), *map(call.get, arrays)]
    others = list(call.options(*arrays, *changes).values())
    # Such an option, as `where` or `prepend`, may have a row for each sample.
    has_other_rows = any(lazy_among(others)) or any(getattr(each, "ndim", 0) > 1 for each in others)
    if 0 in axes or has_other_rows or not all(map(operands.is_plain, given)):
        return None
    values = operands.as_arrays(given)
    if any(
        getattr(value, "is_ragged", False) or not getattr(value, "shape", ()) for value in values
    ):
        return None
    inputs = list(map(operands.with_rows, values))
    operands.line_up(inputs)
    places = list(map(Input, range(len(inputs))))
    count = len(places) - len(arrays)
    changes[call.first] = places[:count] if is_list else places[0]
    changes.update(zip(arrays, places[count:], strict=True))
    kept_axes = min(axes, default=1) - 1
    return RowWise(call.on_batches(**changes), inputs, min(kept_axes, inputs[0].sample_rank))


def _rank_of(call: Call) -> int:
    first = call.array[0] if type(call.array) in (list, tuple) else call.array
    return len(first.shape) if hasattr(first, "shape") else np.ndim(first)


def _along(*names: str, added_axes: int = 0) -> Rule:
    """The parameters with these names hold the axes that the function works on."""

    def rule(call: Call) -> Lazy | None:
        rank = _rank_of(call) + added_axes
        axes = tuple(axis for name in names for axis in _axes(call.get(name), rank))
        return _row_wise(call, axes)

    return rule


def _fixed(axis: int, least_rank: int) -> Rule:
    """The function always works on this axis, given arrays with so many axes."""

    def rule(call: Call) -> Lazy | None:
        return _row_wise(call, (axis,)) if _rank_of(call) >= least_rank else None

    return rule


def _reduction(call: Call) -> Any:
    if not isinstance(call.array, Lazy):
        return None
    axes = _axes(call.get("axis"), len(call.array.shape))
    if 0 not in axes:
        return _row_wise(call, axes)
    return reductions.reduce(call.function, call.array, axes, call.options())


def _quantile(call: Call) -> Lazy | None:
    """Several quantiles would make the first axis."""
    return _along("axis")(call) if np.ndim(call.get("q")) == 0 else None


def _average(call: Call) -> Any:
    if call.options("axis", "keepdims"):
        return None if call.get("returned") else _along("axis")(call)
    return _reduction(Call(np.mean, [call.array], call.options()))


def _take(call: Call) -> Any:
    array = call.array
    is_of_rows = _axes(call.get("axis"), len(array.shape)) == (0,) and call.get("mode") == "raise"
    if is_of_rows:
        indices = np.asarray(replace_in(call.get("indices"), Lazy, load))
        return get_item(array, indices[()]) if indices.dtype.kind in "iu" else None
    return _along("axis")(call)


def _take_along_axis(call: Call) -> Lazy | None:
    if np.shape(call.array)[:1] != np.shape(call.get("indices"))[:1]:
        return None
    return _row_wise(call, _axes(call.get("axis"), _rank_of(call)), "indices")


def _pad(call: Call) -> Lazy | None:
    widths = call.get("pad_width")
    if isinstance(widths, dict | Lazy) or callable(call.get("mode")):
        return None
    by_axis = np.broadcast_to(widths, (_rank_of(call), 2))
    padded_axes = tuple(np.flatnonzero(by_axis.any(axis=1)).tolist())
    return _row_wise(call, padded_axes, pad_width=by_axis.tolist())


def _tile(call: Call) -> Lazy | None:
    counts = np.atleast_1d(call.get("reps"))
    untouched = _rank_of(call) - len(counts)
    if untouched < 0:
        return None
    return _row_wise(call, tuple((untouched + np.flatnonzero(counts != 1)).tolist()))


def _split(call: Call) -> list[Lazy] | None:
    array = call.array
    if not isinstance(array, Lazy) or (axis := _axes(call.get("axis"), len(array.shape))[0]) == 0:
        return None
    parts = call.function(np.arange(array.shape[axis]), call.get("indices_or_sections"))
    slices = [slice(part[0], part[-1] + 1) if len(part) else slice(0) for part in parts]
    return [Sliced(array, (*[slice(None)] * (axis - 1), part)) for part in slices]


def _windows(call: Call) -> Lazy | None:
    array = call.array
    axes = _axes(call.get("axis"), len(array.shape))
    if axes != (0,) or np.size(call.get("window_shape")) != 1 or array.is_ragged:
        return _row_wise(call, axes)
    length = np.asarray(call.get("window_shape")).item()
    windows = Windows(array, length, stride=1, steps=None, groups=None, across=True, pad=(0, 0))
    return Transposed(windows, [0, *range(2, len(windows.shape)), 1])


# Rules for shapes


def transpose(array: Lazy, axes: Sequence[Any]) -> Any:
    rank = 1 + array.sample_rank
    np.empty((0,) * rank).transpose(axes or None)  # which raises as NumPy does
    order = [axis % rank for axis in axes] or list(reversed(range(rank)))
    if order[0] == 0:
        return Transposed(array, order)
    return on_loaded(np.transpose, [array, order], {})


def reshape(array: Lazy, shape: Any, order: str = "C") -> Any:
    if array.is_ragged:
        raise TypeError(
            f"The samples of {array.label} differ in shape. Call pad() first, or map()."
        )
    try:
        new_shape = stand_in(array).reshape(shape).shape
    except ValueError:
        raise ValueError(
            f"{array.label}, of shape {array.shape}, cannot be reshaped to {shape}."
        ) from None
    if new_shape[:1] == array.shape[:1] and order == "C":
        return Reshaped(array, new_shape)
    return on_loaded(np.reshape, [array, new_shape], {"order": order})


def _by_shape(call: Call) -> Any:
    """For a function that only adds, drops or joins axes."""
    array = call.array
    if array.is_ragged or call.given.get("order", "C") != "C":
        return None
    if call.function is np.ravel:
        return reshape(array, -1)
    options = {name: value for name, value in call.options().items() if name != "copy"}
    result = call.function(stand_in(array), *options.values())
    return reshape(array, result.shape)


def _by_order_of_axes(call: Call) -> Any:
    """For a function that only puts the axes in another order. Their strides show which."""
    array = call.array
    rank = 1 + array.sample_rank
    marked = np.lib.stride_tricks.as_strided(np.zeros(1), (0,) * rank, range(rank))
    return transpose(array, call.function(marked, **call.options()).strides)


def _joined(axis_of: Callable[[Call, int], Any]) -> Rule:
    """`axis_of` gives the axis that is joined, from the call and the number of axes."""

    def rule(call: Call) -> Lazy | None:
        is_append = call.function is np.append
        given = [call.array, call.get("values")] if is_append else call.array
        if type(given) not in (list, tuple) or not all(map(operands.is_plain, given)):
            return None
        parts = operands.as_arrays(given)
        ranks = {len(getattr(part, "shape", ())) for part in parts}
        rank = max(ranks)
        axis = axis_of(call, rank)
        if len(ranks) > 1 or (axis is None and rank > 1):
            return None
        axes = _axes(axis or 0, rank)
        if axes != (0,):
            return _row_wise(call, axes, *["values"] * is_append)
        dtype = call.given.get("dtype") or np.result_type(*(part.dtype for part in parts))
        joined = Concatenated([operands.with_rows(part) for part in parts if part.shape[0]])
        return joined if dtype == joined.dtype else Elementwise(Cast(np.dtype(dtype)), [joined])

    return rule


def _vstack(call: Call) -> Any:
    return _joined(lambda call, rank: 0)(call) if _rank_of(call) > 1 else None


def product(function: Any, left: Any, right: Any) -> Lazy | None:
    """Each row of `left` times one matrix, or each matrix of `left` times that of `right`."""
    if not all(map(operands.is_plain, (left, right))):
        return None
    left, right = operands.as_arrays([left, right])
    ranks = [len(getattr(array, "shape", ())) for array in (left, right)]
    if ranks[0] == ranks[1] > 2 and left.shape[0] == right.shape[0]:
        inputs = [operands.with_rows(left), operands.with_rows(right)]
        operands.line_up(inputs)
        return Product(BatchCall(function, (Input(0), Input(1)), {}), inputs)
    if isinstance(left, Lazy) and ranks[0] > 1 and ranks[1] in (1, 2):
        matrix = load(right) if isinstance(right, Lazy) else right.copy()
        return Product(BatchCall(function, (Input(0), matrix), {}), [left], ranks[0] - 2)
    return None


def _dot(call: Call) -> Lazy | None:
    right = call.get("b")
    rank = len(right.shape) if hasattr(right, "shape") else np.ndim(right)
    return product(np.dot, call.array, right) if rank <= 2 else None


# Rules for counts


def _unique(call: Call) -> Any:
    others = {name for name, value in call.options("return_counts").items() if value is not False}
    if others or call.get("equal_nan") is False or call.array.is_ragged:
        return None
    return reductions.unique(call.array, call.get("return_counts"))


def _bincount(call: Call) -> Array | None:
    if call.get("weights") is not None:
        return None
    return reductions.bincount(call.array, call.get("minlength"))


def _histogram(call: Call) -> Any:
    bins = call.get("bins")
    if call.get("weights") is not None or isinstance(bins, str | Lazy) or call.array.is_ragged:
        return None
    return reductions.histogram(call.array, bins, call.get("range"), call.get("density"))


def named(names: str, module: Any = np) -> list[Any]:
    """The functions with these names, as far as this NumPy has them."""
    return [getattr(module, name) for name in names.split() if hasattr(module, name)]


RULES: dict[Any, Rule] = {
    **dict.fromkeys(
        named("nan_to_num round around real imag angle sinc fix copy astype"), _by_values()
    ),
    **dict.fromkeys(named("isposinf isneginf isreal iscomplex isin digitize interp"), _by_values()),
    np.searchsorted: _by_values("v"),
    np.polyval: _by_values("x"),
    np.clip: _by_values("a", "a_min", "a_max", "min", "max"),
    np.isclose: _by_values("a", "b"),
    np.where: _where,
    **dict.fromkeys(named(" ".join(reductions.NAMES)), _reduction),
    **dict.fromkeys(
        named("prod nanprod ptp median nanmedian argmin argmax nanargmin nanargmax"),
        _along("axis"),
    ),
    **dict.fromkeys(
        named("cumsum cumprod nancumsum nancumprod diff unwrap sort argsort"), _along("axis")
    ),
    **dict.fromkeys(named("flip roll repeat delete packbits unpackbits"), _along("axis")),
    **dict.fromkeys(named("fft ifft rfft irfft hfft ihfft", np.fft), _along("axis")),
    **dict.fromkeys(
        named("fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn", np.fft), _along("axes")
    ),
    **dict.fromkeys([np.fft.fftshift, np.fft.ifftshift, np.rot90], _along("axes")),
    **dict.fromkeys([np.diagonal, np.trace], _along("axis1", "axis2")),
    **dict.fromkeys(named("quantile nanquantile percentile nanpercentile"), _quantile),
    np.linalg.norm: _along("axis"),
    np.stack: _along("axis", added_axes=1),
    np.fliplr: _fixed(1, least_rank=2),
    np.column_stack: _fixed(1, least_rank=1),
    np.dstack: _fixed(2, least_rank=2),
    np.average: _average,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.pad: _pad,
    np.tile: _tile,
    np.split: _split,
    np.array_split: _split,
    np.lib.stride_tricks.sliding_window_view: _windows,
    **dict.fromkeys(named("reshape ravel squeeze expand_dims"), _by_shape),
    **dict.fromkeys(named("transpose swapaxes moveaxis rollaxis"), _by_order_of_axes),
    np.concatenate: _joined(lambda call, rank: call.get("axis")),
    np.append: _joined(lambda call, rank: call.get("axis")),
    np.hstack: _joined(lambda call, rank: min(1, rank - 1)),
    np.vstack: _vstack,
    np.dot: _dot,
    np.unique: _unique,
    np.bincount: _bincount,
    np.histogram: _histogram,
}
