"""The other arguments of an operator or a NumPy function on a lazy array."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.array.adapters import InMemory, is_sparse, lazy_from
from keras_h5seq.array.in_memory import require_room_to_load
from keras_h5seq.array.indexing import LAZY_WAYS, load
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.views.elementwise import Elementwise, OnText, fits_samples
from keras_h5seq.array.views.indexes import require_index_in_order
from keras_h5seq.array.views.lining_up import require_lined_up
from keras_h5seq.readers.composed import ArraySource
from keras_h5seq.rows import Array, in_native_order

_SCALARS = (numbers.Number, np.generic, str, bytes, type(None))
_EQUALITIES = (np.equal, np.not_equal, operator.eq, operator.ne)


def elementwise(function: Callable[..., Array], given: Sequence[Any]) -> Lazy | None:
    """A lazy `function(*given)`; None if its rows would not be those of a lazy operand."""
    if not all(map(is_plain, given)):
        return None
    values = as_arrays(given)
    arrays = [value for value in values if not isinstance(value, _SCALARS)]
    ragged = [array for array in arrays if isinstance(array, Lazy) and array.is_ragged]
    if ragged:
        operands = [_beside_ragged(*pair, ragged[0]) for pair in zip(values, given, strict=True)]
    else:
        shape = _broadcast_shape(arrays)
        if not any(isinstance(array, Lazy) and _has_rows_of(array, shape) for array in arrays):
            what = f"A result of shape {shape}"
            machine.require_free_memory(int(np.prod(shape, dtype=float)) * 8, what, LAZY_WAYS)
            return None
        operands = [_as_operand(value, shape) for value in values]
    line_up([operand for operand in operands if isinstance(operand, Lazy)])
    is_text_compared = function in _EQUALITIES and all(map(_may_be_text, values))
    if is_text_compared or (isinstance(function, np.ufunc) and any(map(_is_text, values))):
        function = OnText(function)
    return Elementwise(function, operands)


def as_arrays(given: Sequence[Any]) -> list[Any]:
    """Each value as a scalar, a NumPy array or a lazy one."""
    catalogs = [value.catalog for value in given if isinstance(value, Lazy)]
    values = []
    for value in given:
        if not isinstance(value, (Lazy, *_SCALARS)):
            require_index_in_order("operand", value, catalogs)
            if (lazy := lazy_from(value)) is None:
                require_room_to_load(value, "operand")
            value = lazy or in_native_order(np.asarray(value))
        values.append(value)
    return values


def is_plain(value: Any) -> bool:
    """Whether NumPy takes the value for a plain array or scalar, as it does not a masked array."""
    if isinstance(value, np.ndarray):
        return type(value) in (np.ndarray, np.memmap)
    if isinstance(value, list | tuple):
        return not any(isinstance(item, Lazy) for item in value)
    return not is_sparse(value)


def with_rows(array: Lazy | Array) -> Lazy:
    """An operand that has a row for each sample. One in memory is not copied."""
    return array if isinstance(array, Lazy) else InMemory(ArraySource(array))


def line_up(inputs: Sequence[Lazy]) -> None:
    if len(inputs) > 1:
        require_lined_up([(f"operand {n + 1}", source) for n, source in enumerate(inputs)])


def _broadcast_shape(arrays: list[Lazy | Array]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*(array.shape for array in arrays))
    except ValueError:
        named = [f"{getattr(array, 'label', 'an array')} has {array.shape}" for array in arrays]
        raise ValueError(
            f"The operands could not be broadcast together: {', and '.join(named)}. NumPy pairs "
            "their last axes, so give one value for each row as many axes, as in `values[:, None]`."
        ) from None


def _has_rows_of(array: Lazy | Array, shape: tuple[int, ...]) -> bool:
    return len(array.shape) == len(shape) and array.shape[0] == shape[0]


def _as_operand(value: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if _has_rows_of(value, shape) and (isinstance(value, Lazy) or shape[0] > 1):
        return with_rows(value)
    return _constant(value, len(shape))


def _constant(value: Lazy | Array, rank: int) -> Array:
    """A copy of what is the same for every sample."""
    values = load(value) if isinstance(value, Lazy) else value
    return np.array(values, ndmin=rank if values.ndim else 0)


def _beside_ragged(value: Any, given: Any, ragged: Lazy) -> Any:
    """An array with a value for each row goes by rows, and anything else is for each sample."""
    if isinstance(value, _SCALARS):
        return value
    operand: Lazy | Array = value
    if value.shape == ragged.shape and not isinstance(given, list | tuple):
        operand = with_rows(value)
    elif not isinstance(value, Lazy):
        operand = _constant(value, 1 + ragged.sample_rank)
    if isinstance(operand, Lazy):
        is_misfit = operand.is_ragged and not np.array_equal(operand.shapes(), ragged.shapes())
    else:
        is_misfit = bool(operand.ndim) and (len(operand) > 1 or not fits_samples(operand, ragged))
    if is_misfit:
        raise ValueError(
            f"The samples of {ragged.label} differ in shape, and an operand does not fit each of "
            "them. Call pad() first."
        )
    return operand


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes)


def _may_be_text(value: Any) -> bool:
    dtype = getattr(value, "value_dtype", getattr(value, "dtype", None))
    return _is_text(value) or (dtype is not None and dtype.kind in "OSUT")
