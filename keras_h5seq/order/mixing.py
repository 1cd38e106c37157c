"""Batches that hold each label in its share.

A batch is cut into runs, each of one label. A cycle is the fewest batches in which every label's
share is a whole number of runs. Its runs are laid out label by label, in a random order of labels,
and dealt to its batches in turn, so each batch is within one run of every share. A label's rows
come from its own endless chain of shuffles, which are computed and never stored.
"""

from __future__ import annotations

import fractions
import math
from typing import NamedTuple

import numpy as np

from keras_h5seq.order.permutation import ROUNDS, encrypted
from keras_h5seq.order.recent import Recent
from keras_h5seq.order.streams import Stream, generator
from keras_h5seq.rows import Array, Rows, bounds_of

# Shares that are no simple fractions are rounded to so many parts of the whole.
_FINEST = 2**14
_LARGEST_SIMPLE_DENOMINATOR = 1000
_MOST_SIMPLE_SHARES = 1000
# About so many rows are worked out at a time, since that takes over a hundred NumPy calls.
_BLOCK = 2**12


class _MixSchedule(NamedTuple):
    """For each run of each batch: its label, and how many runs of that label came before."""

    labels: Array
    ranks: Array


class Mix:
    """The endless sequence of mixed batches.

    Args:
        labels: The number of the label at each position in a view.
        shares: One for each label.
        together: The rows in a run.

    Attributes:
        by_label: All positions, label by label.
        bounds: Where each label's positions begin in `by_label`.
        weights: The shares as small whole numbers.
    """

    def __init__(self, labels: Rows, shares: Array, together: int) -> None:
        self.by_label = labels.argsort(kind="stable").astype(np.min_scalar_type(len(labels)))
        self.bounds = bounds_of(np.bincount(labels))
        self.weights = _whole_numbers(shares)
        self.together = together
        self._blocks = Recent[Rows](4)
        self._schedules = Recent[_MixSchedule](2)

    def chances(self) -> Array:
        """The share of all draws that each position gets."""
        counts = np.diff(self.bounds)
        chances = np.empty(len(self.by_label))
        chances[self.by_label] = (self.weights / self.weights.sum() / counts).repeat(counts)
        return chances

    def cycle_rows(self, batch_size: int) -> int:
        """The rows in a cycle. After whole cycles, each label has had exactly its share."""
        runs = batch_size // self.together
        return math.lcm(int(self.weights.sum()), runs) * self.together

    def positions(self, seed: int, batch_size: int, number: int) -> Rows:
        """The positions of batch `number` of the endless sequence."""
        runs = batch_size // self.together
        total_weight = int(self.weights.sum())
        batches_in_cycle = self.cycle_rows(batch_size) // batch_size
        batches_in_block = max(1, _BLOCK // batch_size)
        # A schedule is a whole number of cycles, and a block is a part of one schedule.
        cycles = max(1, batches_in_block // batches_in_cycle)
        batches_in_schedule = cycles * batches_in_cycle
        turn, index = divmod(number, batches_in_schedule)
        first = index - index % batches_in_block

        block = self._blocks.get((seed, runs, turn, first))
        if block is None:
            schedule = self._schedules.get((seed, runs, turn))
            if schedule is None:
                schedule = self._make_schedule(seed, runs, turn, batches_in_cycle, cycles)
                self._schedules.add((seed, runs, turn), schedule)
            labels = schedule.labels[first : first + batches_in_block].astype(np.int64)
            ranks = schedule.ranks[first : first + batches_in_block].astype(np.int64)
            runs_in_schedule = batches_in_schedule * runs * self.weights // total_weight
            block = self._positions_of_runs(seed, labels, ranks + turn * runs_in_schedule[labels])
            self._blocks.add((seed, runs, turn, first), block)
        positions: Rows = block[index - first]
        return positions

    def _make_schedule(
        self, seed: int, runs: int, turn: int, batches_in_cycle: int, cycles: int
    ) -> _MixSchedule:
        rng = generator(seed, Stream.MIX, turn)
        quotas = self.weights * batches_in_cycle * runs // self.weights.sum()  # runs in a cycle
        all_labels = np.tile(np.arange(len(quotas), dtype=np.int32), (cycles, 1))
        label_orders = rng.permuted(all_labels, axis=1).ravel()
        laid_out = label_orders.repeat(quotas[label_orders])
        dealt = laid_out.reshape(cycles, runs, batches_in_cycle).transpose(0, 2, 1)
        batch_orders = rng.permuted(np.tile(np.arange(batches_in_cycle), (cycles, 1)), axis=1)
        labels = dealt[np.arange(cycles)[:, None], batch_orders].reshape(-1, runs)

        run_counts = quotas * cycles
        label_starts = bounds_of(run_counts)[:-1].repeat(run_counts)
        ranks = np.empty(labels.size, np.int32)
        ranks[labels.argsort(axis=None, kind="stable")] = np.arange(labels.size) - label_starts
        return _MixSchedule(labels, ranks.reshape(labels.shape))

    def _positions_of_runs(self, seed: int, labels: Rows, ranks: Rows) -> Rows:
        """The positions for the runs with these labels, each the `rank`-th of its label."""
        draws = (ranks[..., None] * self.together + np.arange(self.together)).ravel()
        label_of_row = labels.repeat(self.together)
        label_starts = self.bounds[label_of_row]
        sizes = self.bounds[label_of_row + 1] - label_starts
        passes, places = np.divmod(draws, sizes)
        # Each pass of each label is encrypted with keys of its own.
        rng = generator(seed, Stream.MIX)
        odd_factors = rng.integers(2**64, size=(ROUNDS, 1), dtype=np.uint64) | np.uint64(1)
        pass_numbers = passes * len(self.weights) + label_of_row + 1
        keys = pass_numbers.astype(np.uint64) * odd_factors
        keys ^= keys >> np.uint64(29)
        bases = np.ceil(np.sqrt(sizes)).astype(np.uint64)
        shuffled = encrypted(places, sizes.astype(np.uint64), bases, keys)
        positions: Rows = self.by_label[label_starts + shuffled].astype(np.int64)
        return positions.reshape(len(labels), -1)


def _whole_numbers(shares: Array) -> Rows:
    """Small whole numbers in the ratio of `shares`. A share above 0 stays above 0."""
    distinct, inverse = np.unique(shares / shares.max(), return_inverse=True)
    rounded = np.round(distinct * _common_denominator(distinct))
    weights: Rows = np.maximum(rounded, distinct > 0).astype(np.int64)[inverse]
    return weights // int(np.gcd.reduce(weights))


def _common_denominator(shares: Array) -> int:
    """What makes whole numbers of `shares`, if they are simple fractions; else `_FINEST`."""
    if len(shares) > _MOST_SIMPLE_SHARES:
        return _FINEST
    nearest = [
        fractions.Fraction(share).limit_denominator(_LARGEST_SIMPLE_DENOMINATOR)
        for share in shares.tolist()
    ]
    if not np.allclose(np.array(nearest, float), shares, rtol=1e-9, atol=0):
        return _FINEST
    return min(_FINEST, math.lcm(*(fraction.denominator for fraction in nearest)))
