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

_TIE, _FEW_CLASSES = 1e-9, 4096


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

    order, mask = order_by_class(classes, rng), np.zeros(size, bool)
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
    firsts, sizes = np.unique(groups, return_index=True)[1], np.bincount(groups, weights)
    if len(sizes) < 2:
        raise ValueError("A split by `groups` needs at least two, but all rows are in one group.")
    order = firsts.argsort()[::-1] if rng is None else rng.permutation(len(sizes))
    chosen = np.zeros(len(sizes), bool)
    if classes is None:
        misses = np.abs(sizes[order].cumsum()[:-1] - fraction * sizes.sum())
        chosen[order[: misses.argmin() + 1]] = True
        return chosen[groups]

    shares, lacking = class_shares(groups, classes, weights), np.full(classes.max() + 1, fraction)
    for group in order.tolist():
        own, share = shares(group)
        gain = share @ (2 * lacking[own] - share)
        if abs(gain) < _TIE and len(lacking) <= _FEW_CLASSES:
            # Rounding settles a tie, and users' splits depend on its doing so in just this way.
            after = lacking.copy()
            after[own] -= share
            gain = (lacking**2).sum() - (after**2).sum()
        if gain > 0:
            chosen[group] = True
            lacking[own] -= share
    if chosen.all():
        chosen[order[-1]] = False
    elif not chosen.any():
        chosen[order[0]] = True
    return chosen[groups]


def class_shares(
    groups: ClassCodes, classes: ClassCodes, weights: ClassCodes | None
) -> Callable[[int], tuple[ClassCodes, NDArray[Any]]]:
    """From a group to the classes in it, and the fraction of each that it holds."""
    totals = np.bincount(classes, weights)
    pairs, places = np.unique(groups * len(totals) + classes, return_inverse=True)
    owners, own = np.divmod(pairs, len(totals))
    shares = np.bincount(places, weights) / totals[own]
    cuts = owners.searchsorted(np.arange(owners[-1] + 2)).tolist()
    return lambda group: (own[(run := slice(cuts[group], cuts[group + 1]))], shares[run])
