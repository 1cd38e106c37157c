"""Picking columns out of records and blocks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from keras_h5seq.names import listing, suggestion
from keras_h5seq.rows import Array


@dataclasses.dataclass(frozen=True)
class Field:
    """Picks one field of records, however deeply nested. With no names, it picks the whole."""

    names: tuple[str, ...] = ()

    def __call__(self, records: Array) -> Array:
        for name in self.names:
            records = records[name]
        return records

    def empty_of(self, dtype: np.dtype[Any]) -> Array:
        """The field of no records at all, which shows its type and the axes that it adds."""
        return self(np.empty(0, dtype))


@dataclasses.dataclass(frozen=True)
class Piece:
    """Columns `picked` of a field of input number `source` become columns `placed` of a table."""

    source: int
    field: Field
    picked: list[int] | slice
    placed: list[int] | slice
    convert: Callable[[Array], Array] | None = None


@dataclasses.dataclass(frozen=True)
class Columns:
    """Lays pieces side by side on a new last axis, after the first `rank` axes of the inputs.

    With `is_single`, there is one column, and no axis is added for it.
    """

    pieces: tuple[Piece, ...]
    width: int
    dtype: np.dtype[Any]
    rank: int = 1
    is_single: bool = False

    def __call__(self, *inputs: Array) -> Array:
        leading_shape = inputs[0].shape[: self.rank]
        table = np.empty((*leading_shape, self.width), self.dtype)
        for piece in self.pieces:
            values = piece.field(inputs[piece.source])
            column_count = math.prod(values.shape[self.rank :])
            values = values.reshape(*leading_shape, column_count)[..., piece.picked]
            if piece.convert:
                values = piece.convert(values)
            table[..., piece.placed] = values
        if self.is_single:
            return table[..., 0]
        return table


def common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any] | None:
    """NumPy's promotion, except that it never turns numbers into text. None if there is none."""
    distinct = list(dict.fromkeys(dtypes))
    if len(distinct) == 1:
        return distinct[0]
    kinds = {dtype.kind for dtype in distinct}
    if len(kinds) > 1 and not kinds <= set("biufc") and kinds != {"S", "O"}:
        return None
    try:
        return np.result_type(*distinct)
    except TypeError:
        return None


def column_dtype(dtypes: list[np.dtype[Any]], label: str) -> np.dtype[Any]:
    """The dtype of a table with columns of these types. Text beside numbers makes it `object`."""
    common = common_dtype(dtypes)
    if common is not None:
        return common
    if any(dtype.kind in "MmV" for dtype in dtypes):
        raise TypeError(
            f"The columns of {label} have types that do not fit in one array: "
            f"{', '.join(map(str, dict.fromkeys(dtypes)))}. Pick like columns with `fields`."
        )
    return np.dtype(object)


def find_field(dtype: np.dtype[Any], name: object, label: str) -> Field:
    """The field called `name`; 'outer/inner' reaches into a nested record."""
    if dtype.names is None:
        raise ValueError(
            f"`fields` picks columns of a compound dataset or a pandas frame by name, but {label} "
            f"is a plain {dtype} array. To pick columns by position, pass select=np.s_[[0, 2]]."
        )
    names: tuple[str, ...] = (str(name),)
    if name not in dtype.names:
        names = tuple(str(name).split("/"))
    inner = dtype
    for part in names:
        if not isinstance(name, str) or part not in (inner.base.names or ()):
            raise no_such_field(name, list(dtype.names), label)
        inner = inner.base[part]
    return Field(names)


def no_such_field(name: object, present: list[Any], label: str) -> KeyError:
    return KeyError(
        f"{label} has no field {name!r}.{suggestion(name, present)} Its fields are "
        f"{listing(present)}; `fields` takes these labels, never positions."
    )


def record_columns(fields: list[Field], dtype: np.dtype[Any], rank: int, label: str) -> Columns:
    """Several fields side by side; one that is itself an array fills several columns."""
    pieces = []
    dtypes = []
    width = 0
    for field in fields:
        empty = field.empty_of(dtype)
        count = math.prod(empty.shape[1:])
        pieces.append(Piece(0, field, slice(None), slice(width, width + count)))
        dtypes.append(empty.dtype)
        width += count
    return Columns(tuple(pieces), width, column_dtype(dtypes, label), rank)
