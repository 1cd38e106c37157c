"""NumPy's own functions on an `H5Array`: they load it, and give what they give for an ndarray."""

from __future__ import annotations

import math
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


def called_eagerly(function: Any, arguments: Any, options: dict[str, Any], kind: type) -> Any:
    """Call `function` with each array of that `kind` wrapped, to hide its lazy methods."""
    loaded: list[int] = []

    def replaced(value: Any) -> Any:
        if isinstance(value, kind):
            return _StandIn(value, function.__name__, loaded)
        if type(value) in (list, tuple):
            return type(value)(map(replaced, value))
        return value

    # Without dispatching again, which an array inside some other container would do for ever.
    call = getattr(function, "_implementation", function)
    return call(*replaced(arguments), **{name: replaced(value) for name, value in options.items()})


class _StandIn:
    """An `H5Array` as NumPy's functions see it: a shape, and rows that are loaded when asked for.

    `loaded` holds the bytes of each array that the call has loaded, so that it warns once for all.
    """

    def __init__(self, array: Any, function: str, loaded: list[int]) -> None:
        self._array = array
        self._function = function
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
        self._loaded.append(math.prod(self.shape) * self.dtype.itemsize)
        size = sum(self._loaded)
        if before <= in_memory.LARGE < size:
            way = _LAZY_WAYS.get(self._function, "array.map(function)")
            notify.warn(
                f"np.{self._function} loads {self._array!r} whole, into "
                f"{machine.format_size(size)} of memory. The lazy way is {way}."
            )
        return np.asarray(self._array, dtype)
