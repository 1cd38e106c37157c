"""Making sure that what leaves the loader is something Keras can take."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_h5seq import buffers
from keras_h5seq.array.adapters import is_sparse
from keras_h5seq.sequence import nests

Batch = tuple[Any, ...]
_dtype = functools.cache(np.dtype)


def validate_batch(result: Any, part_count: int, num_rows: int | None, *, may_grow: bool) -> Batch:
    """What `preprocess` returned for a batch of that many parts and rows, as a batch of arrays.

    With None for `num_rows`, each array may have any number of rows.
    """
    if part_count == 1 and isinstance(result, np.ndarray | dict):
        result = (result,)
    if not isinstance(result, tuple | list) or not 1 <= len(result) <= 3:
        raise TypeError(
            "`preprocess` must return (x,), (x, y) or (x, y, sample_weight), but returned "
            f"{result!r:.80}."
        )
    if all(type(part) is np.ndarray and part.shape[:1] == (num_rows,) for part in result):
        return tuple(result)  # the usual case, in a tenth of the time
    batch: Batch = nests.mapped(lambda leaf: leaf if is_sparse(leaf) else np.asarray(leaf), result)
    wanted = None
    for name, leaf in nests.batch_leaves(batch):
        if not leaf.ndim:
            raise ValueError(
                f"Keras needs an axis of rows in each array of a batch, but `preprocess` returned "
                f"the scalar {leaf} as `{name}`. Return one value for each row."
            )
        if num_rows is None:
            continue
        wanted = wanted or (max(num_rows, leaf.shape[0]) if may_grow else num_rows)
        if leaf.shape[0] != wanted:
            raise ValueError(
                f"`preprocess` must keep the row count, so that inputs and targets are of equal "
                f"length, but it was given {num_rows:,} rows and returned `{name}` with shape "
                f"{leaf.shape}. Only `if training` may it add rows, and then to all parts alike. "
                "Drop rows with `subset`, and join a list of samples with np.stack."
            )
    return batch


def cast(batch: Batch, floatx: str) -> Batch:
    """Writable C-order arrays in native byte order, with floats cast as Keras casts arrays."""
    floats = _dtype(floatx)
    parts = []
    for part in batch:
        if isinstance(part, np.ndarray):
            dtype = floats if part.dtype.kind == "f" else part.dtype
            if not (part.dtype == dtype and dtype.isnative and part.flags.carray):
                part = buffers.converted(part, dtype.newbyteorder("="))
        elif isinstance(part, tuple | list):
            part = cast(tuple(part), floatx)
        elif isinstance(part, dict):
            part = dict(zip(part, cast(tuple(part.values()), floatx), strict=True))
        parts.append(part)
    return tuple(parts)


def require_numbers(batch: Any, label_of: Callable[[str], str]) -> None:
    """Raise if a batch holds anything but numbers. `label_of` names a source in the message."""
    if not isinstance(batch, tuple | list):
        batch = (batch,)
    if all(type(part) is np.ndarray and part.dtype.kind in "biufc" for part in batch):
        return  # the usual case, in a tenth of the time
    for name, leaf in nests.batch_leaves(batch):
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind in "biufc":
            continue
        if leaf.dtype.names:
            cause = f"records with the fields {', '.join(leaf.dtype.names)}"
            remedy = "Pick columns with H5Array(..., fields=[...])."
        elif leaf.dtype.kind in "OSUT":
            cause = "strings or variable-length rows (an object array)"
            remedy = (
                "Call pad() on a ragged H5Array, encode() on labels or images() on pictures, or "
                "turn them into numbers in a subclass's `preprocess`."
            )
        elif leaf.dtype.name.startswith(("bfloat", "float")):  # from ml_dtypes
            continue
        else:
            cause = f"{leaf.dtype} values"
            remedy = "Leave them out with `fields`, or convert them in a subclass's `preprocess`."
        raise TypeError(
            f"Keras cannot take `{name}`, from {label_of(name)}: it holds {cause}. {remedy}"
        )
