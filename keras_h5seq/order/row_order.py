"""Which rows make each batch."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_h5seq.order.buckets import Buckets, Cut
from keras_h5seq.order.members import Members, listed, take
from keras_h5seq.order.mixing import Mix
from keras_h5seq.order.permutation import PermutationCache
from keras_h5seq.order.streams import Stream, generator
from keras_h5seq.properties import cached_property
from keras_h5seq.rows import Array, Rows


@dataclasses.dataclass(frozen=True, eq=False)
class Draw:
    """Draws with replacement: position `start + i` has chance `cumulative[i] - cumulative[i-1]`."""

    start: int
    cumulative: NDArray[np.float64]

    def positions(self, rng: np.random.Generator, count: int) -> Rows:
        return self.start + self.cumulative.searchsorted(rng.random(count), side="right")


class Recut(NamedTuple):
    """From `batch` of `epoch` on, batches are cut from `position` in the order of rows.

    It lets a run go on under another batch size or number of processes. It holds to the end of that
    epoch, or for good in an endless chain.
    """

    epoch: int
    batch: int
    position: int


@dataclasses.dataclass(frozen=True, eq=False)
class RowOrder:
    """A pure function from (epoch, index) to row numbers.

    Attributes:
        members: The view's rows, in its order.
        steps: Batches in an epoch, cut from an endless chain of passes; None for one pass.
        shards: Each (index, count) that was applied, in turn.
        is_ordered: Whether this is `ordered()`, whose shards are a fixed partition.
        bucketing: The size of each row of the sources, and how many buckets are wanted.
        name: Equal for copies of this plan in other processes, and for no other.
    """

    members: Members
    batch_size: int
    shuffle: bool = True
    seed: int = 0
    drop_remainder: bool = False
    steps: int | None = None
    block_size: int = 1
    shards: tuple[tuple[int, int], ...] = ()
    draw: Draw | None = None
    is_ordered: bool = False
    bucketing: tuple[Array, int] | None = None
    mix: Mix | None = None
    recut: Recut | None = None
    name: bytes = dataclasses.field(default_factory=lambda: os.urandom(12))
    permutations: PermutationCache = dataclasses.field(default_factory=PermutationCache, repr=False)

    def but(self, **changes: Any) -> RowOrder:
        """Another plan. A recut is of one loader's run, and does not carry over by itself."""
        fresh: dict[str, Any] = {
            "name": os.urandom(12),
            "recut": None,
        }
        return dataclasses.replace(self, **fresh | changes)

    def ordered(self, drop_remainder: bool = False) -> RowOrder:
        return self.but(
            shuffle=False,
            drop_remainder=drop_remainder,
            steps=None,
            block_size=1,
            draw=None,
            mix=None,
            bucketing=None,
            is_ordered=True,
        )

    def resampled(self, weights: NDArray[np.float64]) -> RowOrder:
        """`weights` are for all members, or for the partition."""
        cumulative = np.cumsum(weights / weights.max())
        start = 0 if len(weights) == len(self.members) else self.partition.start
        return self.but(draw=Draw(start, cumulative / cumulative[-1]), mix=None, is_ordered=False)

    @cached_property
    def buckets(self) -> Buckets | None:
        if self.bucketing is None:
            return None
        sizes, count = self.bucketing
        return Buckets.of(sizes[listed(self.members, "bucket()")], count)

    def bucket_of(self, row: int) -> int:
        """The bucket of a member."""
        assert self.bucketing and self.buckets  # noqa: PT018
        return int(self.buckets.edges.searchsorted(self.bucketing[0][row]))

    @property
    def is_random(self) -> bool:
        return self.shuffle or self.draw is not None or self.mix is not None

    @cached_property
    def partition(self) -> range:
        """The positions in `members` that `ordered()` serves."""
        part = range(len(self.members))
        for index, count in self.shards:
            part = part[len(part) * index // count : len(part) * (index + 1) // count]
        return part

    @cached_property
    def num_samples(self) -> int:
        if self.is_ordered:
            return len(self.partition)
        size = len(self.members)
        for _, count in self.shards:
            size //= count
        return size

    @cached_property
    def num_batches(self) -> int:
        if self.steps is not None:
            return self.steps
        if self.buckets and self.draw is None:
            return self.buckets.count(self._cut)
        full, rest = divmod(self.num_samples, self.batch_size)
        return full + (rest > 0 and not self.drop_remainder)

    def __len__(self) -> int:
        return self.num_batches

    def rows(self, epoch: int, index: int) -> Rows:
        """The rows of batch `index`, which is in `range(len(self))`. They must not be changed."""
        if self._is_plain_shuffle:
            start = index * self.batch_size
            return self._shuffled_rows(epoch, start, start + self.batch_size)
        if self.buckets and self.draw is None:
            count, seed = self.buckets.count(self._cut), self.seed if self.shuffle else None
            place = divmod(epoch * self.steps + index, count) if self.steps else (epoch, index)
            return take(self.members, self.buckets.positions(self._cut, seed, *place))
        origin, number = self._origin(epoch, index)
        start, chain = number * self.batch_size, self.chain_steps
        stop = (
            start + self.batch_size
            if chain
            else min(start + self.batch_size, self.rows_left(origin))
        )
        positions = np.arange(start, stop, dtype=np.int64)
        if self.draw is not None and self.buckets:
            # Shards that draw from all rows take the same bucket, so that their batches are alike.
            shared = generator(self.seed, Stream.BUCKETS, epoch, index)
            own = self._rng(Stream.DRAW, epoch, index)
            positions = self.buckets.drawn(self._all_chances, shared, own, stop - start)
        elif self.draw is not None:
            positions = self.draw.positions(self._rng(Stream.DRAW, epoch, index), stop - start)
        elif self.mix:
            first = origin + int(self._unsharded(positions[:1], origin)[0])
            positions = self.mix.positions(self.seed, self.batch_size, first // self.batch_size)
        elif self.is_ordered:
            positions += self.partition.start + origin
        elif not chain:
            positions = self._shuffled(epoch, origin + self._unsharded(positions, origin))
        else:
            positions = self._in_chain(origin + self._unsharded(positions, origin))
        return take(self.members, positions)

    def rows_of_each(self, epoch: int, indices: range) -> list[Rows]:
        """`rows` for several batches. In a plain shuffle, they are cut from one slice."""
        if not (self._is_plain_shuffle and indices.step == 1):
            return [self.rows(epoch, index) for index in indices]
        size = self.batch_size
        rows = self._shuffled_rows(epoch, indices.start * size, indices.stop * size)
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    @property
    def chain_steps(self) -> int | None:
        """The batches in an epoch, if they are cut from an endless chain and so are all full."""
        return self.steps or (self.num_batches if self.mix else None)

    def chances(self) -> Array | None:
        """Each member's share of the draws in training; None if each comes once a pass."""
        if self.draw:
            return np.diff(self._all_chances, prepend=0)
        return self.mix.chances() if self.mix else None

    @cached_property
    def step_rows(self) -> int:
        """The rows that one step takes, over all shards."""
        return self.batch_size * (1 if self.is_ordered else self._cut.shards)

    def rows_left(self, position: int) -> int:
        """This shard's rows from a position in an epoch's order to its end."""
        if self.is_ordered:
            return max(0, len(self.partition) - position)
        return max(0, len(self.members) - position) // self._cut.shards

    def served(self, epoch: int, batches: int) -> int:
        """The position in the epoch's order of rows, or in the chain, after so many batches."""
        origin, number = self._origin(epoch, batches, is_served=True)
        return origin + number * self.step_rows

    def is_recut_at(self, epoch: int, index: int) -> bool:
        recut = self.recut
        if recut is None or (epoch, index) < recut[:2]:
            return False
        return bool(self.chain_steps) or epoch == recut.epoch

    def preprocess_rng(self, epoch: int, index: int) -> np.random.Generator:
        return self._rng(Stream.PREPROCESS, epoch, index)

    @property
    def has_batches(self) -> bool:
        is_cut = self.buckets is None or self.draw is not None or self.buckets.count(self._cut) > 0
        return self.num_samples > 0 and len(self) > 0 and is_cut

    @cached_property
    def _is_plain_shuffle(self) -> bool:
        """Whether each batch is just a slice of the epoch's permutation, as is usual."""
        return self.shuffle and not (
            self.steps or self.shards or self.draw or self.mix or self.bucketing or self.recut
        )

    @cached_property
    def _cut(self) -> Cut:
        shard = functools.reduce(lambda number, pair: number * pair[1] + pair[0], self.shards, 0)
        return Cut(
            self.batch_size, self.drop_remainder, shard, math.prod(n for _, n in self.shards)
        )

    @cached_property
    def _all_chances(self) -> Array:
        assert self.draw is not None
        after = len(self.members) - self.draw.start - len(self.draw.cumulative)
        return np.pad(self.draw.cumulative, (self.draw.start, after), constant_values=(0, 1))

    def _rng(self, stream: Stream, epoch: int, index: int) -> np.random.Generator:
        # Before a recut, the same index may have stood for another batch.
        key = [self.served(epoch, index)] if self.is_recut_at(epoch, index) else []
        return generator(
            self.seed, stream, epoch, index, *(n for pair in self.shards for n in pair), *key
        )

    def _origin(self, epoch: int, index: int, is_served: bool = False) -> tuple[int, int]:
        """The position from which batches are counted, and this batch's number from there."""
        steps = self.chain_steps or 0
        if self.recut and self.is_recut_at(epoch, index):
            number = (epoch - self.recut.epoch) * steps + index - self.recut.batch
            if steps or is_served or number * self.batch_size < self.rows_left(self.recut.position):
                return self.recut.position, number
        return 0, epoch * steps + index

    def _shuffled_rows(self, epoch: int, start: int, stop: int) -> Rows:
        """A slice of the order of a plain shuffle."""
        order = self.permutations.permutation(self.num_samples, self.block_size, self.seed, epoch)
        return take(self.members, order(slice(start, min(stop, self.num_samples))))

    def _in_chain(self, positions: Rows) -> Rows:
        size = len(self.members)
        number, start = divmod(int(positions[0]), size)
        if self.shuffle and not self.shards and start + len(positions) <= size:
            return self._shuffled(number, slice(start, start + len(positions)))
        passes, positions = np.divmod(positions, size)
        for number in range(passes[0], passes[-1] + 1):
            positions[passes == number] = self._shuffled(number, positions[passes == number])
        return positions

    def _shuffled(self, number: int, positions: Any) -> Rows:
        if not self.shuffle:
            return np.asarray(positions)
        size = len(self.members)
        return self.permutations.permutation(size, self.block_size, self.seed, number)(positions)

    def _unsharded(self, positions: Rows, origin: int) -> Rows:
        """Shards take batches in turn, so together they step as one loader with a larger batch."""
        if not self.shards:
            return positions
        sizes = [len(self.members) - origin]
        for _, count in self.shards:
            sizes.append(sizes[-1] // count)
        for index, count in reversed(self.shards):
            size = sizes.pop()
            step_starts = positions - positions % self.batch_size
            # An endless chain has no short last step.
            widths = (
                self.batch_size
                if self.chain_steps
                else np.minimum(self.batch_size, size - step_starts)
            )
            positions = positions + step_starts * (count - 1) + index * widths
        return positions
