"""Batches of rows that are alike in size."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from keras_h5seq.order.streams import Stream, generator, order_by_class
from keras_h5seq.rows import Array, Rows, bounds_of


@dataclasses.dataclass(frozen=True)
class Cut:
    """How buckets are cut into steps, of which this process takes share `shard` of `shards`."""

    batch_size: int
    drop_remainder: bool
    shard: int
    shards: int


class _BucketSchedule(NamedTuple):
    """One pass over all buckets.

    Attributes:
        positions: All positions in the view, bucket by bucket.
        starts: Where each step starts among the positions.
        sizes: The rows that each shard takes in each step.
    """

    positions: Rows
    starts: Rows
    sizes: Rows


class _Chances(NamedTuple):
    """`cumulative` chances over all rows, split up: each bucket's positions and running totals."""

    cumulative: Array
    positions: list[Rows]
    totals: list[Array]


class Buckets:
    """`numbers` holds the bucket of each position in a view, `edges` the largest size in each."""

    def __init__(self, numbers: Rows, edges: Array) -> None:
        self.numbers = numbers
        self.edges = edges
        self.counts = np.bincount(numbers)
        self._schedule = functools.lru_cache(maxsize=2)(self._make_schedule)
        self._chances: _Chances | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Buckets, (self.numbers, self.edges)

    @staticmethod
    def of(sizes: Array, count: int) -> Buckets:
        """At most `count` buckets, each with about as many rows. Equal sizes stay together."""
        count = min(count, len(sizes))
        last_ranks = np.arange(1, count + 1) * len(sizes) // count - 1
        edges = np.unique(np.sort(sizes)[last_ranks])
        return Buckets(edges.searchsorted(sizes), edges)

    def step_count(self, cut: Cut) -> int:
        full_steps, short_sizes = self._steps_in_each(cut)
        return int(full_steps.sum() + np.count_nonzero(short_sizes))

    def positions(self, cut: Cut, seed: int | None, pass_number: int, index: int) -> Rows:
        """The positions of batch `index` in a pass. Without a seed, buckets follow one another."""
        schedule = self._schedule(cut, seed, pass_number)
        size = schedule.sizes[index]
        start = schedule.starts[index] + cut.shard * size
        positions: Rows = schedule.positions[start : start + size].copy()
        return positions

    def draw(
        self, cumulative: Array, shared: np.random.Generator, own: np.random.Generator, count: int
    ) -> Rows:
        """Draw a bucket by its rows' chances with `shared`, and then rows in it with `own`."""
        bucket = self.numbers[cumulative.searchsorted(shared.random(), side="right")]
        chances = self._chances
        if chances is None or chances.cumulative is not cumulative:
            chances = self._chances = self._split_chances(cumulative)
        totals = chances.totals[bucket]
        drawn = (totals / totals[-1]).searchsorted(own.random(count), side="right")
        positions: Rows = chances.positions[bucket][drawn]
        return positions

    def _split_chances(self, cumulative: Array) -> _Chances:
        by_bucket = self.numbers.argsort(kind="stable")
        chances = np.diff(cumulative, prepend=0)[by_bucket]
        cuts = bounds_of(self.counts)[1:-1]
        totals = [part.cumsum() for part in np.split(chances, cuts)]
        return _Chances(cumulative, np.split(by_bucket, cuts), totals)

    def _steps_in_each(self, cut: Cut) -> tuple[Rows, Rows]:
        """The full steps in each bucket, and the rows that each shard gets in a last, short one."""
        full_steps, rest = np.divmod(self.counts, cut.batch_size * cut.shards)
        if cut.drop_remainder:
            return full_steps, np.zeros_like(rest)
        return full_steps, rest // cut.shards

    def _make_schedule(self, cut: Cut, seed: int | None, pass_number: int) -> _BucketSchedule:
        rng = None
        if seed is not None:
            rng = generator(seed, Stream.BUCKETS, pass_number)
        positions = order_by_class(self.numbers, rng)
        starts = []
        sizes = []
        for bucket_start, full_steps, short_size in zip(
            bounds_of(self.counts), *self._steps_in_each(cut), strict=False
        ):
            own_sizes = np.full(full_steps, cut.batch_size)
            if short_size:
                own_sizes = np.append(own_sizes, short_size)
            sizes.append(own_sizes)
            starts.append(bucket_start + np.arange(len(own_sizes)) * cut.batch_size * cut.shards)
        turns = rng.permutation(self.step_count(cut)) if rng else slice(None)
        return _BucketSchedule(
            positions, np.concatenate(starts)[turns], np.concatenate(sizes)[turns]
        )
