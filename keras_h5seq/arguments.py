"""Checks of arguments that several classes share."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Sums and small products of such numbers still fit in 64 bits.
_LARGEST = 2**60


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if not is_integer(value):
        raise TypeError(f"`{name}` must be an integer, but got {value!r}.")
    if minimum is not None and value < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but got {value}.")
    if abs(value) > _LARGEST and name != "seed":  # NumPy's generators take seeds of any size
        raise ValueError(f"`{name}` must be at most {_LARGEST:,}, but got {value}.")
    return int(value)


def sizes(name: str, value: Any, count: int | None = None) -> tuple[int, ...]:
    """Positive integers, `count` of them if that is given. One alone stands for all."""
    listed = list(value) if isinstance(value, tuple | list | np.ndarray) else [value] * (count or 1)
    if not listed or len(listed) != (count or len(listed)):
        raise ValueError(
            f"`{name}` must hold {count or 'one or more'} integers, but got {value!r}."
        )
    return tuple(integer(name, each, 1) for each in listed)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, but got {value!r}.")
    return bool(value)


def optional_flag(name: str, value: object) -> bool | None:
    if value is not None and not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True, False or None, but got {value!r}.")
    return None if value is None else bool(value)


def choice(name: str, value: Any, allowed: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"`{name}` must be one of {', '.join(allowed)}, but got {value!r:.80}.")
    return value


def one_per_row(name: str, values: Any, count: int, row: str = "row") -> NDArray[Any]:
    """`values` as a 1-D array of length `count`; a single column counts as 1-D."""
    array = np.asarray(values)
    if array.shape[:1] != (count,) or array.size != count:
        raise ValueError(
            f"`{name}` must hold one value for each {row}, {count:,} in all, "
            f"but has shape {array.shape}."
        )
    return array.reshape(count)


def codes_of(name: str, values: Any, count: int) -> NDArray[np.int64]:
    """One value for each row, as its place among the distinct values in sorted order."""
    array = one_per_row(name, values, count)
    if array.dtype == object:
        for row, value in enumerate(array):
            if value is None or (isinstance(value, float) and value != value):
                raise ValueError(
                    f"`{name}` needs a value for each row, but row {row:,} has {value}."
                )
    try:
        return np.unique(array, return_inverse=True)[1].astype(np.int64)
    except TypeError as error:
        raise TypeError(f"`{name}` must be all numbers or all text: {error}.") from None


def row_numbers(index: Any, count: int) -> range | NDArray[np.int64]:
    """The rows that a slice, mask or index list picks from `count`, as NumPy would read it."""
    if isinstance(index, slice):
        return range(count)[index]
    if isinstance(index, range) and index and all(0 <= i < count for i in (index[0], index[-1])):
        return index
    rows = np.asarray(index)
    if rows.dtype == bool:
        if rows.shape != (count,):
            raise IndexError(
                f"A mask must hold one value for each of the {count:,} rows, "
                f"but has shape {rows.shape}."
            )
        return np.flatnonzero(rows).astype(np.int64, copy=False)
    if rows.size == 0:
        return rows.astype(np.int64)
    if rows.dtype.kind not in "iu" and not (
        rows.dtype == object and all(map(is_integer, rows.flat))
    ):
        raise IndexError(
            f"Rows are picked by an integer, slice, mask or list of integers, not {index!r:.80}."
        )
    low, high = int(rows.min()), int(rows.max())
    if low < -count or high >= count:
        bad, at = (high, rows.argmax()) if high >= count else (low, rows.argmin())
        where = f" (number {at:,} of those asked for)" * (rows.size > 1)
        raise IndexError(f"Row {bad}{where} is out of range for {count:,} rows.")
    rows = rows.astype(np.int64, copy=False)
    return rows % count if low < 0 else rows
