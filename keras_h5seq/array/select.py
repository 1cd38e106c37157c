"""Applying `sample[select]` to a whole batch at once."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from keras_h5seq.arguments import is_integer
from keras_h5seq.storage.composed import Derived, through
from keras_h5seq.storage.reader import Array, Reader


@dataclasses.dataclass(frozen=True)
class _Select:
    index: tuple[Any, ...]
    rows_land_at: int = 0

    def __call__(self, batch: Array) -> Array:
        picked = batch[(slice(None), *self.index)]
        return np.moveaxis(picked, self.rows_land_at, 0) if self.rows_land_at else picked


def is_basic(index: tuple[Any, ...]) -> bool:
    """Whether NumPy answers this index with a view."""
    return all(i is None or i is ... or isinstance(i, slice) or is_integer(i) for i in index)


def selected(reader: Reader, select: Any, label: str) -> Reader:
    index = select if isinstance(select, tuple) else (select,)
    try:
        np.broadcast_to(False, reader.shape[1:])[index]
    except (IndexError, TypeError, ValueError) as error:
        raise IndexError(
            f"`select` indexes one sample, and those of {label} have shape {reader.shape[1:]}, but "
            f"got {select!r}: {error}. Leave the sample axis out, and pick columns by name with "
            "`fields`."
        ) from None
    if is_basic(index):
        return through(reader, _Select(index))
    # Index lists that stand apart put their axes first, ahead of the rows.
    none, one = (_Select(index)(np.broadcast_to(False, (n, *reader.shape[1:]))) for n in (0, 1))
    return Derived([reader], _Select(index, int(np.argmax(np.not_equal(none.shape, one.shape)))))
