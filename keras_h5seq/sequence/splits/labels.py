"""Reading classes out of targets."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_h5seq.rows import Array


def classes_of(y: Any, purpose: str) -> Array:
    """One class for each row, from integer, column or one-hot labels."""
    if not isinstance(y, np.ndarray):
        raise ValueError(f"{purpose} needs a single `y`, but this loader has several outputs.")
    long_axes = [size for size in y.shape[1:] if size != 1]
    if len(long_axes) < 2:  # such as Caffe's labels, of shape (n, 1, 1, 1)
        y = y.reshape(len(y), *long_axes)
    if y.ndim == 1 and y.dtype.kind not in "fb":
        return np.asarray(y)
    if y.ndim == 1 and _are_whole_numbers(y):
        return np.asarray(y, np.int64)
    if y.ndim == 2 and _are_one_hot(y):
        return np.asarray(y.argmax(axis=1))
    raise ValueError(
        f"{purpose} needs one class for each row: whole numbers, a column of them, or one-hot rows "
        f"that sum to 1. But `y` has rows of shape {y.shape[1:]}, starting with "
        f"{y.reshape(-1)[:4].tolist()}. Derive classes in `preprocess`, or weigh rows with "
        "`sample_weight` or `resample`."
    )


def are_masks(y: Any) -> bool:
    """Whether `y` has a class for each pixel or step, and not for each row."""
    if not isinstance(y, np.ndarray):
        return False
    long_axes = [size for size in y.shape[1:] if size != 1]
    return len(long_axes) > 1


def are_one_hot_masks(masks: Array) -> bool:
    pixels = masks.reshape(-1, masks.shape[-1])
    if masks.ndim > 3:  # whose padding may have no class. With fewer axes, these may be blank lines
        pixels = pixels[pixels.any(axis=1)]
    return masks.shape[-1] > 1 and len(pixels) > 0 and _are_one_hot(pixels)


def classes_of_pixels(masks: Array, is_one_hot: bool) -> Array:
    if is_one_hot:
        return np.asarray(masks.argmax(axis=-1))
    if masks.dtype.kind not in "biuf" or not _are_whole_numbers(masks):
        raise ValueError(
            "class_weight() needs a class for each pixel: whole numbers, or one-hot pixels that "
            f"sum to 1. But `y` has rows of shape {masks.shape[1:]}, starting with "
            f"{masks.reshape(-1)[:4].tolist()}. Derive classes in `preprocess`."
        )
    return masks if masks.dtype.kind in "iu" else masks.astype(np.int64)


def _are_whole_numbers(y: Array) -> bool:
    return y.dtype.kind == "b" or bool(np.isfinite(y).all() and (y == y.round()).all())


def _are_one_hot(y: Array) -> bool:
    """Whether each row is chances that sum to 1, as smoothed labels are too."""
    return y.dtype.kind in "biuf" and y.min() >= 0 and np.allclose(y.sum(axis=1), 1, atol=0.01)
