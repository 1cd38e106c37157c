"""NumPy's own functions on an `H5Array`: they load it, and give what they give for an ndarray."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.array import in_memory
from keras_h5seq.rows import Array

_JOINING = "keras_h5seq.concatenate(arrays)"
_REORDERING = "array.transpose(...)"
# For each of NumPy's functions, what does the same without loading.
_LAZY_WAYS = {
    **dict.fromkeys(["concatenate", "vstack", "append"], _JOINING),
    **dict.fromkeys(["transpose", "moveaxis", "swapaxes", "rollaxis"], _REORDERING),
    **dict.fromkeys(["reshape", "squeeze", "expand_dims"], "array.reshape(...)"),
    **dict.fromkeys(["mean", "std", "var", "min", "max", "amin", "amax"], "loader.stats()"),
    "take": "array.take(rows)",
}
_WITH_AN_OPERAND = (
    "an operator with a list or a Python number in place of the NumPy value, as in "
    "`array - mean.tolist()`, or array.map(function)"
)


def called_eagerly(function: Any, arguments: Any, options: dict[str, Any], kind: type) -> Any:
    """Call `function` with each array of that `kind` wrapped, to hide its lazy methods."""
    way = _LAZY_WAYS.get(function.__name__, "array.map(function)")
    loaded: list[int] = []

    def replaced(value: Any) -> Any:
        if isinstance(value, kind):
            return _StandIn(value, function.__name__, way, loaded)
        if type(value) in (list, tuple):
            return type(value)(map(replaced, value))
        return value

    # Without dispatching again, which an array inside some other container would do for ever.
    call = getattr(function, "_implementation", function)
    return call(*replaced(arguments), **{name: replaced(value) for name, value in options.items()})


def ufunc_called_eagerly(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any], kind: type
) -> Any:
    """Call a method of `ufunc`, such as "__call__", with each array of that `kind` loaded."""
    written = inputs[:1] if method == "at" else options.get("out", ())
    if any(isinstance(array, kind) for array in written):
        raise TypeError(f"np.{ufunc.__name__} cannot write into an H5Array, which is read-only.")
    if method != "__call__":
        way = "array.map(function), or loader.stats()"
    elif ufunc.nin == 1:
        way = f"array.map(np.{ufunc.__name__})"
    else:
        way = _WITH_AN_OPERAND
    loaded: list[int] = []

    def load(value: Any) -> Any:
        if isinstance(value, kind):
            return np.asarray(_StandIn(value, ufunc.__name__, way, loaded))
        return value

    options = {name: load(value) for name, value in options.items()}
    return getattr(ufunc, method)(*map(load, inputs), **options)


class _StandIn:
    """An `H5Array` as NumPy's functions see it: a shape, and rows that are loaded when asked for.

    `loaded` holds the bytes of each array that the call has loaded, so that it warns once for all.
    """

    def __init__(self, array: Any, function: str, lazy_way: str, loaded: list[int]) -> None:
        self._array = array
        self._function = function
        self._lazy_way = lazy_way
        self._loaded = loaded
        self.shape = array.shape
        self.dtype = array.dtype
        self.ndim = array.ndim

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Any:
        return self._array[index]

    def __getattr__(self, name: str) -> Any:
        if name != "transpose":  # which `moveaxis` calls without converting its argument
            raise AttributeError(name)
        return np.asarray(self).transpose

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        before = sum(self._loaded)
        self._loaded.append(self._array.nbytes)
        size = sum(self._loaded)
        if before <= in_memory.LARGE < size:
            notify.warn(
                f"np.{self._function} loads {self._array!r} whole, into "
                f"{machine.format_size(size)} of memory. The lazy way is {self._lazy_way}."
            )
        return np.asarray(self._array, dtype)
