"""Choosing the validation rows. Every function returns a mask that is true for them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_h5seq.order.streams import order_by_class

Mask = NDArray[np.bool_]
ClassCodes = NDArray[np.integer[Any]]

# A gain nearer to 0 than this is a tie. With up to so many classes, it is worked out again in full.
_TIE = 1e-9
_FEW_CLASSES = 4096


def training_count(size: int, fraction: float) -> int:
    """Rounded exactly as Keras's `validation_split` does."""
    return math.floor(size * (1.0 - fraction))


def by_row(classes: ClassCodes, fraction: float, rng: np.random.Generator | None) -> Mask:
    """The last rows of each class, or random ones, in proportion to the class."""
    size = len(classes)
    counts = np.bincount(classes)
    held_out = size - training_count(size, fraction)
    shares = counts * (held_out / size)
    quotas = np.floor(shares).astype(np.int64)
    # The rows left over go to the classes nearest a whole one, but never take a class's last row.
    claims = np.where(quotas + 1 < counts, shares - quotas, -1)
    quotas[np.argsort(-claims, kind="stable")[: held_out - quotas.sum()]] += 1

    order = order_by_class(classes, rng)
    mask = np.zeros(size, bool)
    for stop, quota in zip(counts.cumsum().tolist(), quotas.tolist(), strict=True):
        mask[order[stop - quota : stop]] = True
    return mask


def by_group(
    groups: ClassCodes,
    classes: ClassCodes | None,
    fraction: float,
    rng: np.random.Generator | None,
    weights: ClassCodes | None = None,
) -> Mask:
    """Whole groups, the last or random ones, that come nearest the fraction (of each class).

    With `weights`, each entry stands for so many rows.
    """
    sizes = np.bincount(groups, weights)
    if len(sizes) < 2:
        raise ValueError("A split by `groups` needs at least two, but all rows are in one group.")
    if rng is None:
        _, first_rows = np.unique(groups, return_index=True)
        order = first_rows.argsort()[::-1]
    else:
        order = rng.permutation(len(sizes))
    chosen = np.zeros(len(sizes), bool)
    if classes is None:
        misses = np.abs(sizes[order].cumsum()[:-1] - fraction * sizes.sum())
        chosen[order[: misses.argmin() + 1]] = True
        return chosen[groups]

    shares_of = class_shares(groups, classes, weights)
    lacking = np.full(classes.max() + 1, fraction)  # the share of each class still to hold out
    for group in order.tolist():
        own_classes, shares = shares_of(group)
        if _gain(lacking, own_classes, shares) > 0:
            chosen[group] = True
            lacking[own_classes] -= shares
    if chosen.all():
        chosen[order[-1]] = False
    elif not chosen.any():
        chosen[order[0]] = True
    return chosen[groups]


def _gain(lacking: NDArray[Any], own_classes: ClassCodes, shares: NDArray[Any]) -> float:
    """How much the sum of the squares of `lacking` would fall, were this group held out."""
    gain = shares @ (2 * lacking[own_classes] - shares)
    if abs(gain) < _TIE and len(lacking) <= _FEW_CLASSES:
        # Rounding settles a tie, and users' splits depend on its doing so in just this way.
        after = lacking.copy()
        after[own_classes] -= shares
        gain = (lacking**2).sum() - (after**2).sum()
    return float(gain)


def class_shares(
    groups: ClassCodes, classes: ClassCodes, weights: ClassCodes | None
) -> Callable[[int], tuple[ClassCodes, NDArray[Any]]]:
    """A function from a group to the classes in it, and the fraction of each that it holds."""
    totals = np.bincount(classes, weights)
    pairs, pair_of_row = np.unique(groups * len(totals) + classes, return_inverse=True)
    group_of_pair, class_of_pair = np.divmod(pairs, len(totals))
    shares = np.bincount(pair_of_row, weights) / totals[class_of_pair]
    bounds = group_of_pair.searchsorted(np.arange(group_of_pair[-1] + 2)).tolist()

    def shares_of(group: int) -> tuple[ClassCodes, NDArray[Any]]:
        own_pairs = slice(bounds[group], bounds[group + 1])
        return class_of_pair[own_pairs], shares[own_pairs]

    return shares_of
