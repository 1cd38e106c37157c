"""Dealing rows out to folds. Each function returns the fold of each row."""

from __future__ import annotations

import heapq

import numpy as np

from keras_h5seq.order.splits import class_shares
from keras_h5seq.order.streams import order_by_class
from keras_h5seq.rows import Rows


def by_row(classes: Rows, count: int, rng: np.random.Generator | None) -> Rows:
    """Each class is cut into stretches, or dealt at random; folds differ by one row at most."""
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
    """Each group, the largest or any first, goes to the fold that most lacks its like."""
    sizes = np.bincount(groups, weights)
    if len(sizes) < count:
        raise ValueError(f"{count} folds need as many groups, but there are only {len(sizes):,}.")
    order = np.argsort(-sizes, kind="stable") if rng is None else rng.permutation(len(sizes))
    folds = np.empty(len(sizes), np.int64)
    if classes is None:
        loads = [(0.0, fold) for fold in range(count)]
        for group in order.tolist():
            load, folds[group] = loads[0]
            heapq.heapreplace(loads, (load + sizes[group], loads[0][1]))
        return folds[groups]
    shares = class_shares(groups, classes, weights)
    held = np.zeros((classes.max() + 1, count))
    totals = np.zeros(count)
    for group in order.tolist():
        own, share = shares(group)
        folds[group] = fold = np.lexsort((totals, share @ held[own]))[0]
        held[own, fold] += share
        totals[fold] += sizes[group]
    return folds[groups]
