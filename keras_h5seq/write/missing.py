"""Missing values among text. pandas reads an empty cell as NaN, which HDF5 cannot hold as text."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np

REMEDY = 'HDF5 has no missing text. Fill such values in, as with table.fillna(""), or drop them.'


def name_if_missing(value: Any) -> str | None:
    """How messages name a value that marks a missing one, such as NaN; None for any other."""
    if isinstance(value, float | np.floating) and math.isnan(value):
        return "NaN"
    if value is None or type(value).__name__ == "NAType":
        return str(value)
    return None


def require_no_missing_text(values: Collection[Any], name: str) -> None:
    """Raise if a value of a column of text is missing. `name` is the column's."""
    if set(map(type, values)) <= {str, bytes}:
        return
    for row, value in enumerate(values):
        if missing := name_if_missing(value):
            raise TypeError(f"{name!r} holds text, but row {row:,} is {missing}. {REMEDY}")
