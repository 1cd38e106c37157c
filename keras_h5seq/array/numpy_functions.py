"""NumPy's functions and ufuncs on lazy arrays: by a rule if one applies, else on loaded arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.array import operands
from keras_h5seq.array.indexing import LAZY_WAYS
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.numpy_calls import (
    Call,
    call_with,
    lazy_among,
    on_loaded,
    stand_in,
)
from keras_h5seq.array.numpy_rules import RULES, named, product, ufunc_by_values

_REDUCTIONS_OF_UFUNCS: dict[Any, Any] = {
    **{np.add: np.sum, np.minimum: np.min, np.maximum: np.max},
    **{np.logical_or: np.any, np.logical_and: np.all},
}
# These need no values.
_SHAPE_ALONE = named(
    "shape ndim size result_type can_cast iscomplexobj isrealobj "
    "empty_like zeros_like ones_like full_like"
)
# These write into their first argument.
_WRITERS = named("copyto put putmask place put_along_axis fill_diagonal")


def call_function(function: Any, positional: Sequence[Any], options: dict[str, Any]) -> Any:
    """What `function` gives for the arrays that the lazy ones among its arguments stand for."""
    written = [options.get("out")]
    if function in _WRITERS or (function is np.nan_to_num and options.get("copy") is False):
        written += positional[:1]
    if rule := RULES.get(function):
        call = Call(function, positional, options)
        written.append(call.given.get("out"))
        _require_read_only(function, written)
        if written[-1] is None and (result := rule(call)) is not None:
            return result
    _require_read_only(function, written)
    # Without dispatching again, which an array inside some other container would do for ever.
    implementation = getattr(function, "_implementation", function)
    if function in _SHAPE_ALONE:
        return _on_shapes(implementation, positional, options)
    return on_loaded(implementation, positional, options)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """As `call_function`, for a method of a ufunc, such as "__call__"."""
    _require_read_only(ufunc, inputs[:1] if method == "at" else options.get("out", ()))
    result: Any = None
    if method == "__call__" and not options.keys() & {"out", "where", "axes", "axis"}:
        if ufunc is np.matmul:
            result = product(functools.partial(ufunc, **options), *inputs)
        elif ufunc.signature is None:
            result = ufunc_by_values(ufunc, inputs, options)
    elif method == "reduce" and ufunc in _REDUCTIONS_OF_UFUNCS and "out" not in options:
        return call_function(_REDUCTIONS_OF_UFUNCS[ufunc], inputs, {"axis": 0, **options})
    return on_loaded(getattr(ufunc, method), inputs, options) if result is None else result


def call_operator(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """For the operators that are no plain ufuncs on NumPy's arrays, such as `==` and `**`."""
    return operands.elementwise(function, inputs) or on_loaded(function, inputs, {})


def _require_read_only(function: Any, written: Sequence[Any]) -> None:
    if any(isinstance(array, Lazy) for array in written):
        raise TypeError(
            f"np.{function.__name__} cannot write into an H5Array, which is read-only. Use its "
            "result, or load the array with np.asarray()."
        )


def _on_shapes(function: Any, positional: Sequence[Any], options: dict[str, Any]) -> Any:
    if function.__name__.endswith("_like"):
        options = {"order": "C", **options} if len(positional) < 3 else options
        for array in lazy_among(positional[:1]):
            nbytes = array.shape[0] * array.row_bytes
            machine.require_free_memory(nbytes, f"An array like {array.label}", LAZY_WAYS)
    return call_with(function, positional, options, stand_in)
