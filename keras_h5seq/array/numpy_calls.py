"""A call of one of NumPy's functions, made again on batches or on loaded arrays."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.array.indexing import LAZY_WAYS, load
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.rows import Array

# The parameters of the functions that are written in C, which older NumPy does not tell.
_SIGNATURES: dict[Any, Any] = {
    np.concatenate: lambda arrays, /, axis=0, out=None, *, dtype=None, casting="same_kind": None,
    np.where: lambda condition, x=None, y=None, /: None,
    np.dot: lambda a, b, out=None: None,
    np.bincount: lambda x, /, weights=None, minlength=0: None,
    np.packbits: lambda a, /, axis=None, bitorder="big": None,
    np.unpackbits: lambda a, /, axis=None, count=None, bitorder="big": None,
}


@dataclasses.dataclass(frozen=True)
class Input:
    """Stands for one of the arrays that a `BatchCall` is given."""

    number: int


@dataclasses.dataclass(frozen=True)
class BatchCall:
    """A call of a function, with batches in the places of some of its arguments.

    Attributes:
        output: For a function with several results, the one that is wanted.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    output: int | None = None

    def __call__(self, *batches: Array) -> Any:
        options = {name: _fill(value, batches) for name, value in self.options.items()}
        result = self.function(*(_fill(value, batches) for value in self.arguments), **options)
        return result if self.output is None else result[self.output]


def _fill(value: Any, batches: tuple[Array, ...]) -> Any:
    if type(value) is list and value and isinstance(value[0], Input):
        return [batches[place.number] for place in value]
    return batches[value.number] if isinstance(value, Input) else value


class Call:
    """One call of a function of NumPy's.

    Attributes:
        given: The arguments that were passed, by the names of their parameters.
        first: The name of the first parameter.
    """

    def __init__(self, function: Any, positional: Sequence[Any], options: dict[str, Any]) -> None:
        self.function = function
        self._signature = _signature_of(function)
        self.given = self._signature.bind(*positional, **options).arguments
        self.first = next(iter(self._signature.parameters))

    def get(self, name: str) -> Any:
        return self.given.get(name, self._signature.parameters[name].default)

    @property
    def array(self) -> Any:
        return self.given[self.first]

    def options(self, *besides: str) -> dict[str, Any]:
        """The arguments that are set, but for the first and for those named."""
        left_out = (self.first, *besides)
        pairs = self.given.items()
        return {name: value for name, value in pairs if name not in left_out and value is not None}

    def on_batches(self, **places: Any) -> BatchCall:
        """The same call with other values for some parameters, and copies for the others."""
        values = copy.deepcopy(
            {name: self.given[name] for name in self.given if name not in places}
        )
        values.update(places)
        bound = inspect.BoundArguments(self._signature, values)
        return BatchCall(self.function, bound.args, bound.kwargs)


def on_loaded(function: Any, positional: Sequence[Any], options: dict[str, Any]) -> Any:
    """Call `function` with each lazy array loaded, if they all fit in the memory that is free."""
    arrays = list(dict.fromkeys(lazy_among([positional, list(options.values())])))
    nbytes = sum(array.shape[0] * array.row_bytes for array in arrays)
    what = (
        f"{function.__name__} needs all of {' and '.join(each.label for each in arrays[:2])}. That"
    )
    machine.require_free_memory(nbytes, what, LAZY_WAYS)
    loaded = {array: load(array) for array in arrays}
    return call_with(function, positional, options, loaded.__getitem__)


def replace_in(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`value`, with each array of that `kind` replaced, in lists and tuples too."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([replace_in(item, kind, replace) for item in value])
    return value


@functools.cache
def _signature_of(function: Any) -> inspect.Signature:
    return inspect.signature(_SIGNATURES.get(function, function))


def lazy_among(value: Any) -> Iterator[Lazy]:
    if isinstance(value, Lazy):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from lazy_among(item)


def call_with(
    function: Any,
    positional: Sequence[Any],
    options: dict[str, Any],
    replace: Callable[[Lazy], Any],
) -> Any:
    options = {name: replace_in(value, Lazy, replace) for name, value in options.items()}
    return function(*replace_in(list(positional), Lazy, replace), **options)


def stand_in(array: Lazy) -> Array:
    """A NumPy array of the same shape and type, which takes no memory."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)
