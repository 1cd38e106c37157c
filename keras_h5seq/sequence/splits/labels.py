"""Reading classes out of targets."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_h5seq.rows import Array


def classes_of(y: Any, purpose: str) -> Array:
    """One class for each row, from integer, column or one-hot labels."""
    if not isinstance(y, np.ndarray):
        raise ValueError(f"{purpose} needs a single `y`, but this loader has several outputs.")
    wide = [size for size in y.shape[1:] if size != 1]
    y = y.reshape(len(y), *wide) if len(wide) < 2 else y  # as Caffe's (n, 1, 1, 1) are
    if y.ndim == 1 and (y.dtype.kind != "f" or (np.isfinite(y).all() and (y == y.round()).all())):
        whole: Array = y.astype(np.int64) if y.dtype.kind in "fb" else y
        return whole
    if (
        y.ndim == 2
        and y.dtype.kind in "biuf"
        and y.min() >= 0
        and np.allclose(y.sum(1), 1, atol=0.01)
    ):
        one_hot: Array = y.argmax(axis=1)
        return one_hot
    raise ValueError(
        f"{purpose} needs one class for each row: whole numbers, a column of them, or one-hot rows "
        f"that sum to 1. But `y` has rows of shape {y.shape[1:]}, starting with "
        f"{y.reshape(-1)[:4].tolist()}. Derive classes in `preprocess`, or weigh rows with "
        "`sample_weight` or `resample`."
    )
