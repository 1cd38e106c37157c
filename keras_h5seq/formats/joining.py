"""Putting readers end to end, if their shapes and types allow it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np

from keras_h5seq.formats.fields import common_dtype
from keras_h5seq.readers.composed import Constant, Derived, Joined, join
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array

# From a reader's number to its name in messages.
Namer = Callable[[int], str]


def joined(
    readers: Sequence[Source], name: Namer, *, ragged: bool = False, stack: bool = True
) -> Source:
    """The readers end to end. `stack` only chooses the remedy for samples that differ in shape."""
    if all(reader.is_ragged for reader in readers):
        ragged = len(readers) > 1
    elif all(map(_is_opaque, readers)) and (
        ragged or len({reader.dtype for reader in readers}) > 1
    ):
        # Such as encoded pictures: each becomes one row of bytes.
        readers = [Derived([reader], _as_bytes) for reader in readers]
        ragged = True
    if not ragged:
        _require_one_shape(readers, name, stack)
        return join(readers, _joint_dtype([reader.dtype for reader in readers], readers, name))
    readers = _with_one_rank(readers, name)
    element = _joint_dtype([reader.value_dtype for reader in readers], readers, name)
    return Joined(readers, np.dtype(object), element.newbyteorder("="))


def _with_one_rank(readers: Sequence[Source], name: Namer) -> list[Source]:
    """Raise unless all samples have equally many axes. MATLAB's `[]` is given that many."""
    first = _positions_with_values(readers)[0]
    rank = readers[first].sample_rank
    alike = []
    for number, reader in enumerate(readers):
        if reader.sample_rank == rank:
            alike.append(reader)
        elif _holds_no_values(reader):
            alike.append(Constant((reader.shape[0], *[0] * rank), readers[first].dtype))
        else:
            raise ValueError(
                f"Ragged samples must have the same number of axes, but those of {name(first)} "
                f"have {rank} and those of {name(number)} have {reader.sample_rank}. Leave out "
                "the odd one."
            )
    return alike


def _holds_no_values(reader: Source) -> bool:
    return isinstance(reader, Constant) and 0 in reader.shape[1:]


def _positions_with_values(readers: Sequence[Source]) -> list[int]:
    """The readers whose types count: not those of empty arrays, unless all are empty."""
    return [number for number, reader in enumerate(readers) if not _holds_no_values(reader)] or [0]


def _is_opaque(reader: Source) -> bool:
    return len(reader.shape) == 1 and reader.dtype.kind == "V" and not reader.dtype.names


def _as_bytes(values: Array) -> Array:
    return np.ascontiguousarray(values).view(np.uint8).reshape(len(values), values.dtype.itemsize)


def _require_one_shape(readers: Sequence[Source], name: Namer, stack: bool) -> None:
    for number, other in enumerate(readers):
        if other.shape[1:] != readers[0].shape[1:]:
            if stack:
                remedy = "If each dataset holds several samples, leave out stack=True."
            else:
                remedy = (
                    "Or leave out the odd one; if samples lie along another axis, pass axis=-1."
                )
            raise ValueError(
                f"All samples must have the same shape, but those of {name(0)} have "
                f"{readers[0].shape[1:]} and those of {name(number)} have {other.shape[1:]}. To "
                f"take them as they are, pass H5Array(..., ragged=True) and pad() it. {remedy}"
            )


def _joint_dtype(
    dtypes: list[np.dtype[Any]], readers: Sequence[Source], name: Namer
) -> np.dtype[Any]:
    """The dtype that holds all of `dtypes`. Raises if there is none, or if enums disagree."""
    numbers = _positions_with_values(readers)
    joint = dtypes[numbers[0]]
    first_meanings: dict[Any, tuple[Any, int]] = {}  # with the reader that gave each
    for number in numbers:
        dtype = dtypes[number]
        mixed = common_dtype([joint, dtype])
        if mixed is None:
            raise TypeError(
                f"Datasets that are joined must have types that mix, but {name(numbers[0])} holds "
                f"{joint} and {name(number)} holds {dtype}. Leave out the odd one, or pick the "
                "columns they share with `fields`."
            )
        joint = mixed
        for what, meaning in [*enum_meanings(dtype), *readers[number].meanings]:
            before, where = first_meanings.setdefault(what, (meaning, number))
            if before != meaning:
                raise TypeError(
                    f"The enums of {name(where)} and {name(number)} number their names "
                    f"differently: {what[-1]!r} is {before!r} in one and {meaning!r} in the "
                    "other. Write them with one table, or load them apart and map them."
                )
    return joint


def enum_meanings(dtype: np.dtype[Any], path: tuple[Any, ...] = ()) -> list[tuple[Any, Any]]:
    """What each name and each number of every enum in `dtype` stands for.

    Each entry is `((*path, name), number)` or `((*path, number), name)`, where the path leads to
    the enum's field.
    """
    meanings = []
    for field in dtype.names or ():
        meanings += enum_meanings(dtype[field].base, (*path, field))
    if dtype.metadata and not dtype.names:
        for name, number in (h5py.check_enum_dtype(dtype) or {}).items():
            meanings.append(((*path, name), number))
            meanings.append(((*path, number), name))
    return meanings
