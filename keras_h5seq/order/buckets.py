"""Batches of rows that are alike in size."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from keras_h5seq.order.streams import Stream, generator, order_by_class
from keras_h5seq.rows import Array, Rows, bounds_of


class Buckets:
    """`numbers` holds the bucket of each position in a view, `edges` the largest size in each."""

    def __init__(self, numbers: Rows, edges: Array) -> None:
        self.numbers, self.edges, self.counts = numbers, edges, np.bincount(numbers)
        self._schedule = functools.lru_cache(maxsize=2)(self._make_schedule)
        self._chances: tuple[Array, list[Rows], list[Array]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Buckets, (self.numbers, self.edges)

    @staticmethod
    def of(sizes: Array, count: int) -> Buckets:
        """At most `count`, each with about as many rows. Equal sizes stay together."""
        count = min(count, len(sizes))
        edges = np.unique(np.sort(sizes)[np.arange(1, count + 1) * len(sizes) // count - 1])
        return Buckets(edges.searchsorted(sizes), edges)

    def lengths(self, cut: Cut) -> tuple[Rows, Rows]:
        """The whole steps in each bucket, and what each shard gets of the rest."""
        whole, rest = np.divmod(self.counts, cut.batch_size * cut.shards)
        return whole, rest // cut.shards * (not cut.drop_remainder)

    def count(self, cut: Cut) -> int:
        whole, rest = self.lengths(cut)
        return int(whole.sum() + np.count_nonzero(rest))

    def positions(self, cut: Cut, seed: int | None, number: int, index: int) -> Rows:
        """Those of batch `index` in pass `number`. Without a seed, buckets follow one another."""
        order, starts, widths = self._schedule(cut, seed, number)
        start = starts[index] + cut.shard * widths[index]
        positions: Rows = order[start : start + widths[index]].copy()
        return positions

    def drawn(
        self, cumulative: Array, shared: np.random.Generator, own: np.random.Generator, count: int
    ) -> Rows:
        """A bucket by its rows' chances, alike for all shards, and then rows in it by theirs."""
        bucket = self.numbers[cumulative.searchsorted(shared.random(), side="right")]
        if self._chances is None or self._chances[0] is not cumulative:
            order = self.numbers.argsort(kind="stable")
            chances, cuts = np.diff(cumulative, prepend=0)[order], bounds_of(self.counts)[1:-1]
            self._chances = (
                cumulative,
                np.split(order, cuts),
                [c.cumsum() for c in np.split(chances, cuts)],
            )
        members, running = self._chances[1][bucket], self._chances[2][bucket]
        positions: Rows = members[
            (running / running[-1]).searchsorted(own.random(count), side="right")
        ]
        return positions

    def _make_schedule(self, cut: Cut, seed: int | None, number: int) -> tuple[Rows, Rows, Rows]:
        """Positions by bucket, and for each step where it starts there and a shard's share."""
        rng = None if seed is None else generator(seed, Stream.BUCKETS, number)
        order = order_by_class(self.numbers, rng)
        starts, widths = [], []
        for first, whole, rest in zip(bounds_of(self.counts), *self.lengths(cut), strict=False):
            starts.append(first + np.arange(whole + (rest > 0)) * cut.batch_size * cut.shards)
            widths.append(np.repeat([cut.batch_size, rest], [whole, rest > 0]))
        turns = rng.permutation(self.count(cut)) if rng else slice(None)
        return order, np.concatenate(starts)[turns], np.concatenate(widths)[turns]


@dataclasses.dataclass(frozen=True)
class Cut:
    """How buckets are cut into steps, of which this process takes share `shard` of `shards`."""

    batch_size: int
    drop_remainder: bool
    shard: int
    shards: int
