"""Putting readers end to end, if their shapes and types allow it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np

from keras_h5seq.formats.fields import common_dtype
from keras_h5seq.readers.composed import Constant, Derived, Joined, join
from keras_h5seq.readers.source import Source

# From a reader's number to its name in messages.
Namer = Callable[[int], str]


def joined(
    readers: Sequence[Source], name: Namer, *, ragged: bool = False, stack: bool = True
) -> Source:
    if all(each.element is not None for each in readers):
        ragged = len(readers) > 1
    elif _are_opaque(readers) and (ragged or len({each.dtype for each in readers}) > 1):
        readers, ragged = [Derived([each], _as_bytes) for each in readers], True
    if not ragged:
        _require_one_shape(readers, name, stack)
        return join(readers, _joint_dtype([each.dtype for each in readers], readers, name))
    ranks = [len(each.shape) - 1 if each.element is None else each.rank for each in readers]
    first = next((n for n, each in enumerate(readers) if not _is_void(each)), 0)
    readers = list(readers)
    for number, rank in enumerate(ranks):
        if rank != ranks[first] and _is_void(readers[number]):  # MATLAB's [] stands for any array
            readers[number] = Constant(
                (readers[number].shape[0], *[0] * ranks[first]), readers[first].dtype
            )
        elif rank != ranks[first]:
            raise ValueError(
                f"Ragged samples must have the same number of axes, but those of {name(first)} "
                f"have {ranks[first]} and those of {name(number)} have {rank}. Leave out the odd "
                "one."
            )
    dtypes = [each.dtype if each.element is None else each.element for each in readers]
    element = _joint_dtype(dtypes, readers, name).newbyteorder("=")
    return Joined(readers, np.dtype(object), element)


def _is_void(reader: Source) -> bool:
    return isinstance(reader, Constant) and 0 in reader.shape[1:]


def _are_opaque(readers: Sequence[Source]) -> bool:
    return all(len(e.shape) == 1 and e.dtype.kind == "V" and not e.dtype.names for e in readers)


def _as_bytes(values: Any) -> Any:
    return np.ascontiguousarray(values).view(np.uint8).reshape(len(values), values.dtype.itemsize)


def _require_one_shape(readers: Sequence[Source], name: Namer, stack: bool) -> None:
    for number, other in enumerate(readers):
        if other.shape[1:] != readers[0].shape[1:]:
            remedy = (
                "If each dataset holds several samples, leave out stack=True."
                if stack
                else "Or leave out the odd one; if samples lie along another axis, pass axis=-1."
            )
            raise ValueError(
                f"All samples must have the same shape, but those of {name(0)} have "
                f"{readers[0].shape[1:]} and those of {name(number)} have {other.shape[1:]}. To "
                f"take them as they are, pass H5Array(..., ragged=True) and pad() it. {remedy}"
            )


def _joint_dtype(
    dtypes: list[np.dtype[Any]], readers: Sequence[Source], name: Namer
) -> np.dtype[Any]:
    numbers = [n for n, each in enumerate(readers) if not _is_void(each)] or [0]
    joint, labels = dtypes[numbers[0]], dict[Any, tuple[Any, int]]()
    for number in numbers:
        dtype = dtypes[number]
        mixed = joint if dtype == joint else common_dtype([joint, dtype])
        if mixed is None:
            raise TypeError(
                f"Datasets that are joined must have types that mix, but {name(numbers[0])} holds "
                f"{joint} and {name(number)} holds {dtype}. Leave out the odd one, or pick the "
                "columns they share with `fields`."
            )
        joint = mixed
        for what, meaning in [*enum_meanings(dtype), *readers[number].meanings]:
            before, where = labels.setdefault(what, (meaning, number))
            if before != meaning:
                raise TypeError(
                    f"The enums of {name(where)} and {name(number)} number their names "
                    f"differently: {what[-1]!r} is {before!r} in one and {meaning!r} in the "
                    "other. Write them with one table, or load them apart and map them."
                )
    return joint


def enum_meanings(dtype: np.dtype[Any], path: tuple[Any, ...] = ()) -> list[tuple[Any, Any]]:
    """What each name and each number of every enum in `dtype` stands for."""
    if dtype.names:
        return [
            each for name in dtype.names for each in enum_meanings(dtype[name].base, (*path, name))
        ]
    table = (dtype.metadata and h5py.check_enum_dtype(dtype)) or {}
    return [((*path, a), b) for pair in table.items() for a, b in (pair, pair[::-1])]
