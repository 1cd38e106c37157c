"""Which rows make each batch."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_h5seq.order.permutation import Recent, Rows
from keras_h5seq.order.streams import Stream, generator

# Row numbers. A range costs no memory, however long.
Members = range | Rows


def pick(members: Members, positions: Members) -> Members:
    if isinstance(positions, range):
        # A range that counts down to 0 stops at -1, which a slice would read as the end.
        stop = positions.stop if positions.stop >= 0 else None
        return members[positions.start : stop : positions.step] if positions else range(0)
    return _take(members, positions)


def _take(members: Members, positions: Rows) -> Rows:
    if not isinstance(members, range):
        return members[positions]
    if members.start == 0 and members.step == 1:
        return positions
    return members.start + positions * members.step


@dataclasses.dataclass(frozen=True, eq=False)
class Draw:
    """Draws with replacement: position `start + i` has chance `cumulative[i] - cumulative[i-1]`."""

    start: int
    cumulative: NDArray[np.float64]

    def positions(self, rng: np.random.Generator, count: int) -> Rows:
        return self.start + self.cumulative.searchsorted(rng.random(count), side="right")


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A pure function from (epoch, index) to row numbers.

    Attributes:
        members: The view's rows, in its order.
        steps: Batches in an epoch, cut from an endless chain of passes; None for one pass.
        shards: Each (index, count) that was applied, in turn.
        is_ordered: Whether this is `ordered()`, whose shards are a fixed partition.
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
    recent: Recent = dataclasses.field(default_factory=Recent, repr=False)

    def but(self, **changes: Any) -> Plan:
        return dataclasses.replace(self, recent=Recent(), **changes)

    def ordered(self, drop_remainder: bool = False) -> Plan:
        return self.but(
            shuffle=False,
            drop_remainder=drop_remainder,
            steps=None,
            block_size=1,
            draw=None,
            is_ordered=True,
        )

    def resampled(self, weights: NDArray[np.float64]) -> Plan:
        cumulative = np.cumsum(weights / weights.max())
        return self.but(
            draw=Draw(self.partition.start, cumulative / cumulative[-1]), is_ordered=False
        )

    @property
    def is_random(self) -> bool:
        return self.shuffle or self.draw is not None

    @functools.cached_property
    def partition(self) -> range:
        """The positions in `members` that `ordered()` serves."""
        part = range(len(self.members))
        for index, count in self.shards:
            part = part[len(part) * index // count : len(part) * (index + 1) // count]
        return part

    @functools.cached_property
    def num_samples(self) -> int:
        if self.is_ordered:
            return len(self.partition)
        size = len(self.members)
        for _, count in self.shards:
            size //= count
        return size

    def __len__(self) -> int:
        if self.steps is not None:
            return self.steps
        full, rest = divmod(self.num_samples, self.batch_size)
        return full + (rest > 0 and not self.drop_remainder)

    def rows(self, epoch: int, index: int) -> Rows:
        """The rows of batch `index`, which is in `range(len(self))`."""
        if self.steps is None:
            start = index * self.batch_size
            stop = min(start + self.batch_size, self.num_samples)
        else:
            start = (epoch * self.steps + index) * self.batch_size
            stop = start + self.batch_size
        positions = np.arange(start, stop, dtype=np.int64)
        if self.draw is not None:
            positions = self.draw.positions(self._rng(Stream.DRAW, epoch, index), stop - start)
        elif self.is_ordered:
            positions += self.partition.start
        elif self.steps is None:
            positions = self._shuffled(epoch, self._unsharded(positions))
        else:
            passes, positions = np.divmod(self._unsharded(positions), len(self.members))
            for number in range(passes[0], passes[-1] + 1):
                positions[passes == number] = self._shuffled(number, positions[passes == number])
        return _take(self.members, positions)

    def preprocess_rng(self, epoch: int, index: int) -> np.random.Generator:
        return self._rng(Stream.PREPROCESS, epoch, index)

    def _rng(self, stream: Stream, epoch: int, index: int) -> np.random.Generator:
        return generator(
            self.seed, stream, epoch, index, *(n for pair in self.shards for n in pair)
        )

    def _shuffled(self, number: int, positions: Rows) -> Rows:
        if not self.shuffle:
            return positions
        size = len(self.members)
        return self.recent.permutation(size, self.block_size, self.seed, number)(positions)

    def _unsharded(self, positions: Rows) -> Rows:
        """Shards take batches in turn, so together they step as one loader with a larger batch."""
        if not self.shards:
            return positions
        sizes = [len(self.members)]
        for _, count in self.shards:
            sizes.append(sizes[-1] // count)
        for index, count in reversed(self.shards):
            size = sizes.pop()
            step_starts = positions - positions % self.batch_size
            # An endless chain has no short last step.
            widths = (
                self.batch_size if self.steps else np.minimum(self.batch_size, size - step_starts)
            )
            positions = positions + step_starts * (count - 1) + index * widths
        return positions
