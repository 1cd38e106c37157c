"""Batches that hold each label in its share.

A batch is cut into runs, each of one label. A cycle is the fewest batches in which every label's
share is a whole number of runs. Its runs are laid out label by label, in a random order of labels,
and dealt to its batches in turn, so each batch is within one run of every share. A label's rows
come from its own endless chain of shuffles, which are computed and never stored.
"""

from __future__ import annotations

import fractions
import math
from typing import Any

import numpy as np

from keras_h5seq.order.permutation import ROUNDS, encrypted
from keras_h5seq.order.streams import Stream, generator
from keras_h5seq.rows import Array, Rows, bounds_of

# Shares that are no simple fractions are rounded to so many parts of the whole.
_FINEST = 2**14
# About so many rows are worked out at a time, since that takes over a hundred NumPy calls.
_BLOCK = 2**12


class Mix:
    """`labels` numbers the label of each position in a view. `shares` has one a label."""

    def __init__(self, labels: Rows, shares: Array, together: int) -> None:
        self.by_label = labels.argsort(kind="stable").astype(np.min_scalar_type(len(labels)))
        self.bounds, self.together = bounds_of(np.bincount(labels)), together
        self.weights = _whole_numbers(shares)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._blocks: dict[tuple[int, ...], Rows] = {}
        self._schedules: dict[tuple[int, ...], tuple[Array, Array]] = {}

    def chances(self) -> Array:
        """The share of all draws that each position gets."""
        counts, chances = np.diff(self.bounds), np.empty(len(self.by_label))
        chances[self.by_label] = (self.weights / self.weights.sum() / counts).repeat(counts)
        return chances

    def positions(self, seed: int, batch_size: int, number: int) -> Rows:
        """Those of batch `number` of the endless sequence."""
        runs, total = batch_size // self.together, int(self.weights.sum())
        cycle, step = total // math.gcd(total, runs), max(1, _BLOCK // batch_size)
        # A schedule is a whole number of cycles, and a block is a part of one schedule.
        length = max(1, step // cycle) * cycle
        turn, index = divmod(number, length)
        key, first = (seed, runs, turn), index - index % step
        if (block := self._blocks.get((*key, first))) is None:
            schedule = self._schedules.get(key) or self._schedule(
                seed, runs, turn, cycle, length // cycle
            )
            self._schedules = dict([*list(self._schedules.items())[-1:], (key, schedule)])
            labels, ranks = (each[first : first + step].astype(np.int64) for each in schedule)
            block = self._rows(
                seed, labels, ranks + turn * (length * runs * self.weights // total)[labels]
            )
            self._blocks = dict([*list(self._blocks.items())[-3:], ((*key, first), block)])
        positions: Rows = block[index - first]
        return positions

    def _schedule(
        self, seed: int, runs: int, turn: int, cycle: int, count: int
    ) -> tuple[Array, Array]:
        """For each run of `count` cycles: its label, and how many of that label precede it."""
        rng = generator(seed, Stream.MIX, turn)
        quotas = self.weights * cycle * runs // self.weights.sum()
        orders = rng.permuted(
            np.tile(np.arange(len(quotas), dtype=np.int32), (count, 1)), axis=1
        ).ravel()
        dealt = orders.repeat(quotas[orders]).reshape(count, runs, cycle).transpose(0, 2, 1)
        turns = rng.permuted(np.tile(np.arange(cycle), (count, 1)), axis=1)
        labels = dealt[np.arange(count)[:, None], turns].reshape(-1, runs)
        ranks = np.empty(labels.size, np.int32)
        firsts = bounds_of(quotas * count)[:-1].repeat(quotas * count)
        ranks[labels.argsort(axis=None, kind="stable")] = np.arange(labels.size) - firsts
        return labels, ranks.reshape(labels.shape)

    def _rows(self, seed: int, labels: Rows, ranks: Rows) -> Rows:
        """The positions for the runs with these labels, each the `rank`-th of its label."""
        draws = (ranks[..., None] * self.together + np.arange(self.together)).ravel()
        of_row = labels.repeat(self.together)
        sizes = self.bounds[of_row + 1] - self.bounds[of_row]
        passes, places = np.divmod(draws, sizes)
        # Each pass of each label is encrypted with keys of its own.
        odd = generator(seed, Stream.MIX).integers(
            2**64, size=(ROUNDS, 1), dtype=np.uint64
        ) | np.uint64(1)
        keys = (passes * len(self.weights) + of_row + 1).astype(np.uint64) * odd
        keys ^= keys >> np.uint64(29)
        bases = np.ceil(np.sqrt(sizes)).astype(np.uint64)
        shuffled = encrypted(places, sizes.astype(np.uint64), bases, keys)
        positions: Rows = self.by_label[self.bounds[of_row] + shuffled].astype(np.int64)
        return positions.reshape(len(labels), -1)


def _whole_numbers(shares: Array) -> Rows:
    """Small whole numbers in the ratio of `shares`. A share above 0 stays above 0."""
    distinct, inverse = np.unique(shares / shares.max(), return_inverse=True)
    simple = [fractions.Fraction(each).limit_denominator(1000) for each in distinct[:1000].tolist()]
    scale = math.lcm(*(each.denominator for each in simple))
    is_simple = len(simple) == len(distinct) and np.allclose(
        np.array(simple, float), distinct, 1e-9, 0
    )
    if not is_simple or scale > _FINEST:
        scale = _FINEST
    weights: Rows = np.maximum(np.round(distinct * scale), distinct > 0).astype(np.int64)[inverse]
    return weights // int(np.gcd.reduce(weights))
