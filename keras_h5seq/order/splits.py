"""Choosing the validation rows. Every function returns a mask that is true for them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Codes = NDArray[np.integer[Any]]


def training_count(size: int, fraction: float) -> int:
    """Rounded exactly as Keras's `validation_split` does."""
    return math.floor(size * (1.0 - fraction))


def by_row(classes: Codes, fraction: float, rng: np.random.Generator | None) -> Mask:
    """The last rows of each class, or random ones, in proportion to the class."""
    size = len(classes)
    counts = np.bincount(classes)
    held_out = size - training_count(size, fraction)
    shares = counts * (held_out / size)
    quotas = np.floor(shares).astype(np.int64)
    # The rows left over go to the classes nearest a whole one, but never take a class's last row.
    claims = np.where(quotas + 1 < counts, shares - quotas, -1)
    quotas[np.argsort(-claims, kind="stable")[: held_out - quotas.sum()]] += 1

    order = np.arange(size) if rng is None else rng.permutation(size)
    order = order[classes[order].argsort(kind="stable")]
    mask = np.zeros(size, bool)
    for stop, quota in zip(counts.cumsum().tolist(), quotas.tolist(), strict=True):
        mask[order[stop - quota : stop]] = True
    return mask


def by_group(
    groups: NDArray[Any], classes: Codes | None, fraction: float, rng: np.random.Generator | None
) -> Mask:
    """Whole groups, the last or random ones, that come nearest the fraction (of each class)."""
    _, firsts, codes, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    if len(sizes) < 2:
        raise ValueError("A split by `groups` needs at least two, but all rows are in one group.")
    order = firsts.argsort()[::-1] if rng is None else rng.permutation(len(sizes))
    chosen = np.zeros(len(sizes), bool)
    if classes is None:
        misses = np.abs(sizes[order].cumsum()[:-1] - fraction * len(groups))
        chosen[order[: misses.argmin() + 1]] = True
        return chosen[codes]

    totals = np.bincount(classes)
    members = np.split(classes[codes.argsort(kind="stable")], sizes.cumsum()[:-1])
    lacking = np.full(len(totals), fraction)
    for group in order:
        after = lacking - np.bincount(members[group], minlength=len(totals)) / totals
        if (after**2).sum() < (lacking**2).sum():
            chosen[group], lacking = True, after
    if chosen.all():
        chosen[order[-1]] = False
    elif not chosen.any():
        chosen[order[0]] = True
    return chosen[codes]
