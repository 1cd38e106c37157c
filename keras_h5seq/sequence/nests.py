"""Nests: an array, or tuples and dicts of nests, as a model with several inputs takes them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_SEQUENCES = (tuple, list)  # built once, as `mapped` runs for every batch


def build(function: Callable[[Any, str], Any], given: Any, name: str) -> Any:
    """A nest of `function(source, its name)` for each source in the user's argument `name`."""
    if not isinstance(given, tuple | list | Mapping) or _is_numbers(given):
        return function(given, name)
    items = list(_items(given))
    if not items or any(item is None for _, item in items):
        raise ValueError(f"`{name}` must hold one or more sources and no None, not {given!r:.80}.")
    nest = {key: build(function, item, f"{name}[{key!r}]") for key, item in items}
    if isinstance(given, Mapping):
        return nest
    return tuple(nest.values())


def _items(nest: Sequence[Any] | Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
    if isinstance(nest, Mapping):
        return nest.items()
    return enumerate(nest)


def _is_numbers(given: Any) -> bool:
    """Whether this is one array written out: numbers, or a list of rows of them."""
    if not isinstance(given, tuple | list) or not given:
        return False
    if isinstance(given[0], numbers.Number | np.number | np.bool_):
        return True
    return isinstance(given, list) and all(map(_is_numbers, given))


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """The same nest with `function` applied to each leaf but None, and lists as tuples."""
    if isinstance(nest, _SEQUENCES):
        return tuple([mapped(function, item) for item in nest])
    if isinstance(nest, dict):
        return {key: mapped(function, item) for key, item in nest.items()}
    if nest is None:
        return None
    return function(nest)


def leaves(nest: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each leaf but None, with a name such as `x['image']`."""
    if isinstance(nest, tuple | list | Mapping):
        for key, item in _items(nest):
            yield from leaves(item, f"{name}[{key!r}]")
    elif nest is not None:
        yield name, nest


def batch_leaves(batch: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each leaf of `(x, y, sample_weight)`, or of its first parts, with its name."""
    for name, part in zip(("x", "y", "sample_weight"), batch, strict=False):
        yield from leaves(part, name)
