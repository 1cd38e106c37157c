"""What can be wrong with the values themselves. Each check yields a message for each problem."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from keras_h5seq.diagnosis.sample import Sample
from keras_h5seq.names import counted, listing
from keras_h5seq.rows import Array

# Root mean squares beyond which default initialisers and learning rates stop working.
_LARGEST_INPUT = 20
_SMALLEST_INPUT = 1e-3
_LARGEST_TARGET = 100
_WORST_IMBALANCE = 10
# What Keras's `preprocess_input` subtracts for ResNet and VGG, from blue, green and red.
_IMAGENET_MEANS = np.array([103.939, 116.779, 123.68])


def features(values: Array) -> Array:
    """One column for each position along the last axis."""
    if values.ndim == 1:
        return values.reshape(-1, 1)
    return values.reshape(-1, values.shape[-1])


def finite(values: Array) -> Array:
    """`values` with 0 in place of NaN and infinity."""
    if values.dtype.kind != "f":
        return values
    return np.where(np.isfinite(values), values, 0)


def classes_in(y: Array) -> Array | None:
    """Each row's class, if `y` looks like class labels and not like measurements."""
    if y.ndim == 2 and y.shape[1] > 1:
        sums_to_one = np.isclose(y.sum(axis=1), 1, atol=0.01)
        if y.min() >= 0 and sums_to_one.mean() >= 0.75:
            return np.asarray(y.argmax(axis=1))
        return None
    if y.size != len(y) or not np.isfinite(y).all() or (y != y.astype(np.int64)).any():
        return None
    classes = y.reshape(-1).astype(np.int64)
    distinct = np.unique(classes)
    has_few_gaps = abs(distinct[0]) <= 1 and distinct[-1] <= 2 * len(distinct) + 1
    if has_few_gaps and len(distinct) <= max(20, len(y) // 10):
        return classes
    return None


def joined_samples_not_finite(sample: Sample) -> Iterator[str]:
    for name, values in sample.joined_samples.items():
        if not np.isfinite(values).all():
            yield (
                f"`{name}` holds NaN or infinity. One is enough to make the loss NaN: replace them "
                "in `preprocess`."
            )


def all_zero(name: str, weights: Array) -> Iterator[str]:
    if not weights.any():
        yield f"`{name}` is 0 in every row sampled, so the loss is 0 too. Check the weights."


def unscaled(name: str, values: Array) -> Iterator[str]:
    columns = features(finite(values))
    mean_squares = np.einsum("ij,ij->j", columns, columns, dtype=np.float64) / len(columns)
    size = np.sqrt(mean_squares).max()
    remedy = "Scale them in `preprocess`"
    if name.startswith("x"):
        is_unscaled = size > _LARGEST_INPUT or 0 < size < _SMALLEST_INPUT
        remedy += (
            "; or start the model with a Normalization layer, set from "
            "loader.stats(preprocessed=True)"
        )
    else:
        is_unscaled = size > _LARGEST_TARGET
    if is_unscaled:
        yield (
            f"`{name}` is unscaled: it runs from {columns.min():.4g} to {columns.max():.4g}. A "
            f"network needs values near 1 in size, or its loss jumps or stalls. {remedy}."
        )


def is_centred_for_imagenet(x: Array) -> bool:
    """Whether these are pictures as ResNet and VGG take them: less their means, but not scaled."""
    if x.ndim < 4 or x.dtype.kind != "f":
        return False
    if x.shape[-1] != 3:
        x = np.moveaxis(x, 1, -1)  # channels first
    if x.shape[-1] != 3 or x.min() > -_LARGEST_INPUT:
        return False
    positions = tuple(range(x.ndim - 1))
    darkest = x.min(axis=positions) + _IMAGENET_MEANS
    brightest = x.max(axis=positions) + _IMAGENET_MEANS
    return bool(darkest.min() > -0.5 and brightest.max() < 255.5)


def looks_like_ids(values: Array) -> bool:
    """Whether these may be token numbers for an Embedding, which are large and rightly so."""
    is_wide_integer = values.dtype.kind in "iu" and values.dtype.itemsize >= 2
    return bool(is_wide_integer and values.ndim <= 2 and values.min() >= 0 and values.max() > 255)


def constant(name: str, values: Array) -> Iterator[str]:
    columns = features(values)
    fixed = np.flatnonzero(columns.min(axis=0) == columns.max(axis=0)).tolist()
    if not fixed or len(values) < 2 or values.dtype == bool:
        return
    if len(fixed) < columns.shape[1]:
        # The last axis of a plain image is its width, and a blank margin is no fault.
        is_image = values.ndim > 2 and values.shape[-2] == values.shape[-1] > 4
        # In sparse data, a feature that the sample happens to lack is no fault either.
        is_sparse = np.count_nonzero(values) < values.size / 4
        if is_image or (is_sparse and not columns[0, fixed].any()):
            return
    yield (
        f"`{name}` has {counted(len(fixed), 'constant feature')} of "
        f"{columns.shape[1]:,} along its last axis: {listing(fixed)}. A constant teaches "
        "nothing, and dividing by its deviation gives NaN. Check how it was written, or leave "
        "it out with `select` or `fields`."
    )


def unwritten(sample: Sample) -> Iterator[str]:
    """Rows that hold one value throughout, as those that were never written do."""
    for name, values in sample.stored.items():
        rows = values.reshape(len(values), -1)
        is_mask = values.dtype == bool and rows[:, 0].all()
        is_flat = rows.min(axis=1) == rows.max(axis=1)
        if is_mask or not is_flat.any():
            continue
        levels, counts = np.unique(rows[is_flat, 0], return_counts=True)
        fill = levels[counts.argmax()]
        is_blank = is_flat & (rows[:, 0] == fill)
        if is_blank.all() or _is_beyond_chance(rows, is_flat, is_blank, fill):
            yield (
                f"`{name}` has {is_blank.sum():,} of {len(rows):,} rows sampled that hold only "
                f"{fill:g}, as unwritten rows do, first in {sample.first(name, is_blank)}. Finish "
                "writing the file, or leave those rows out with `subset`."
            )


def _is_beyond_chance(rows: Array, is_flat: Array, is_blank: Array, fill: float) -> bool:
    """Whether blank rows are suspect. Sparse or coarse data has some, but not as a long tail."""
    chance_of_fill = (rows[~is_blank] == fill).mean()
    chance_of_blank = max(chance_of_fill ** rows.shape[1], is_flat[~is_blank].mean())
    if chance_of_blank * len(rows) < 0.01:
        return True
    tail_length = int(np.argmin(is_blank[::-1]))
    rate_before_tail = (is_blank.sum() - tail_length + 1) / (len(rows) - tail_length + 1)
    return bool(tail_length >= 5 and rate_before_tail**tail_length < 1e-6)


def counts_from_one(name: str, classes: Array) -> Iterator[str]:
    if classes.min() == 1 < classes.max():
        yield (
            f"The labels in `{name}` start at 1 (they run to {classes.max()}), but Keras numbers "
            "classes from 0. Return y - 1 from `preprocess`."
        )


def imbalanced(name: str, classes: Array) -> Iterator[str]:
    distinct, counts = np.unique(classes, return_counts=True)
    if len(distinct) == 1 and len(classes) > 1:
        yield f"Every row sampled from `{name}` is of class {distinct[0]}. Check the labels."
    # The margin keeps chance, among many small classes, from counting.
    elif counts.max() > _WORST_IMBALANCE * counts.min() + 20:
        yield (
            f"The classes in `{name}` are imbalanced: class {distinct[counts.argmax()]} has "
            f"{counts.max():,} rows sampled and class {distinct[counts.argmin()]} has "
            f"{counts.min():,}, so accuracy will mislead. Pass class_weight=loader.class_weight() "
            "to fit(), or train on loader.resample('balanced')."
        )


def is_sorted(classes: Array) -> bool:
    """Whether neighbours share a class far more often than chance would have it."""
    _, counts = np.unique(classes, return_counts=True)
    chance_of_same = ((counts / len(classes)) ** 2).sum()
    expected_changes = (1 - chance_of_same) * (len(classes) - 1)
    return bool(np.count_nonzero(np.diff(classes)) < expected_changes / 4)
