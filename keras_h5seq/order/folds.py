"""Dealing rows out to folds. Each function returns the fold of each row."""

from __future__ import annotations

import heapq

import numpy as np

from keras_h5seq.order.splits import class_shares
from keras_h5seq.order.streams import order_by_class
from keras_h5seq.rows import Rows


def by_row(classes: Rows, count: int, rng: np.random.Generator | None) -> Rows:
    """Cut each class into stretches, or with `rng` at random. Folds differ by a row at most."""
    order = order_by_class(classes, rng)
    turns = np.arange(len(classes)) % count
    folds = np.empty(len(classes), np.int64)
    folds[order] = turns[np.lexsort((turns, classes[order]))]
    return folds


def by_group(
    groups: Rows,
    classes: Rows | None,
    count: int,
    rng: np.random.Generator | None,
    weights: Rows | None = None,
) -> Rows:
    """Deal out whole groups: the largest first, or with `rng` in a random order.

    With `weights`, each entry stands for so many rows.
    """
    sizes = np.bincount(groups, weights)
    if len(sizes) < count:
        raise ValueError(f"{count} folds need as many groups, but there are only {len(sizes):,}.")
    if rng is None:
        order = np.argsort(-sizes, kind="stable")
    else:
        order = rng.permutation(len(sizes))
    folds = np.empty(len(sizes), np.int64)
    if classes is None:  # each group goes to the smallest fold so far
        smallest_first = [(0.0, fold) for fold in range(count)]
        for group in order.tolist():
            size, fold = smallest_first[0]
            folds[group] = fold
            heapq.heapreplace(smallest_first, (size + sizes[group], fold))
        return folds[groups]

    # Each group goes to the fold that has least of its classes, or else to the smaller.
    shares_of = class_shares(groups, classes, weights)
    held_shares = np.zeros((classes.max() + 1, count))
    fold_sizes = np.zeros(count)
    for group in order.tolist():
        own_classes, shares = shares_of(group)
        fold = np.lexsort((fold_sizes, shares @ held_shares[own_classes]))[0]
        folds[group] = fold
        held_shares[own_classes, fold] += shares
        fold_sizes[fold] += sizes[group]
    return folds[groups]
