"""Which rows make each batch."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_h5seq.order.buckets import Buckets, Cut
from keras_h5seq.order.members import Members, member_rows, take
from keras_h5seq.order.mixing import Mix
from keras_h5seq.order.permutation import PermutationCache
from keras_h5seq.order.streams import Stream, generator
from keras_h5seq.properties import cached_property
from keras_h5seq.rows import Array, Rows, ceil_div

# Positions in the order of rows are 64-bit integers, and reading ahead adds to them.
_MOST_ROWS_SERVED = 2**60


@dataclasses.dataclass(frozen=True, eq=False)
class Draw:
    """Draws with replacement: position `start + i` has chance `cumulative[i] - cumulative[i-1]`."""

    start: int
    cumulative: NDArray[np.float64]

    def positions(self, rng: np.random.Generator, count: int) -> Rows:
        return self.start + self.cumulative.searchsorted(rng.random(count), side="right")


class Bucketing(NamedTuple):
    """The size of each row of the sources, and how many buckets are wanted."""

    sizes: Array
    bucket_count: int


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
        steps: The batches in an epoch, cut from an endless chain of passes; None for one pass.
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
    bucketing: Bucketing | None = None
    mix: Mix | None = None
    recut: Recut | None = None
    permutations: PermutationCache = dataclasses.field(default_factory=PermutationCache, repr=False)

    def replace(self, **changes: Any) -> RowOrder:
        """A row order with these changes. It has a recut only if it is given one."""
        changes.setdefault("recut", None)
        return dataclasses.replace(self, **changes)

    def without_recut(self) -> RowOrder:
        """The same rows, cut into batches from the top of the epoch again."""
        return self.replace(recut=None)

    def ordered(self, drop_remainder: bool = False) -> RowOrder:
        return self.replace(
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
        """A row order that draws by `weights`, which are for all members or for the partition."""
        cumulative = np.cumsum(weights / weights.max())
        start = 0 if len(weights) == len(self.members) else self.partition.start
        return self.replace(
            draw=Draw(start, cumulative / cumulative[-1]), mix=None, is_ordered=False
        )

    @cached_property
    def buckets(self) -> Buckets | None:
        if self.bucketing is None:
            return None
        sizes, count = self.bucketing
        return Buckets.of(sizes[member_rows(self.members, "bucket()")], count)

    def bucket_of(self, row: int) -> int:
        """The bucket of a row that is a member."""
        assert self.bucketing is not None
        assert self.buckets is not None
        return int(self.buckets.edges.searchsorted(self.bucketing.sizes[row]))

    @property
    def is_random(self) -> bool:
        return self.shuffle or self.draw is not None or self.mix is not None

    @cached_property
    def partition(self) -> range:
        """The positions in `members` that `ordered()` serves."""
        part = range(len(self.members))
        for index, count in self.shards:
            start = len(part) * index // count
            stop = len(part) * (index + 1) // count
            part = part[start:stop]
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
            return self.buckets.step_count(self._cut)
        if self.drop_remainder:
            return self.num_samples // self.batch_size
        return int(ceil_div(self.num_samples, self.batch_size))

    def __len__(self) -> int:
        return self.num_batches

    def rows(self, epoch: int, index: int) -> Rows:
        """The rows of batch `index`, which is in `range(len(self))`. They must not be changed."""
        if self._is_plain:
            start = index * self.batch_size
            return self._plain_rows(epoch, start, start + self.batch_size)
        if self.buckets and self.draw is None:
            return take(self.members, self._positions_in_bucket(self.buckets, epoch, index))
        return take(self.members, self._positions(epoch, index))

    def rows_of_batches(self, epoch: int, indices: range) -> list[Rows]:
        """`rows` for several batches. Where they follow one another, they are found together."""
        if indices.step != 1 or self.draw or self.mix or self.bucketing or self.recut:
            return [self.rows(epoch, index) for index in indices]
        size = self.batch_size
        if self._is_plain:
            rows = self._plain_rows(epoch, indices.start * size, indices.stop * size)
        else:
            rows = take(self.members, self._positions(epoch, indices.start, len(indices)))
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    @property
    def chain_steps(self) -> int | None:
        """The batches in an epoch, if they are cut from an endless chain and so are all full."""
        if self.steps:
            return self.steps
        if self.mix:
            return self.num_batches
        return None

    def require_reachable(self, epoch: int) -> None:
        """Raise if the rows up to the end of `epoch` are too many to number."""
        epoch_rows = len(self.members)
        if self.chain_steps:
            epoch_rows = self.chain_steps * self.step_rows
        if epoch_rows * (epoch + 1) > _MOST_ROWS_SERVED:
            raise ValueError(
                f"A loader can serve at most {_MOST_ROWS_SERVED:,} rows in all its epochs, but "
                f"would be in epoch {epoch:,}, with {epoch_rows:,} rows in each. Lower `epoch` or "
                "`steps_per_epoch`."
            )

    def chances(self) -> Array | None:
        """Each member's share of the draws in training; None if each comes once a pass."""
        if self.draw:
            return np.diff(self._cumulative_chances, prepend=0)
        if self.mix:
            return self.mix.chances()
        return None

    @cached_property
    def step_rows(self) -> int:
        """The rows that one step takes, over all shards."""
        if self.is_ordered:
            return self.batch_size
        return self.batch_size * self._cut.shards

    @property
    def bucket_pass_rows(self) -> int:
        """How far one pass over all buckets takes the chain, with short batches counted as full."""
        assert self.buckets is not None
        return self.buckets.step_count(self._cut) * self.step_rows

    def rows_left(self, position: int) -> int:
        """This shard's rows from a position in an epoch's order to its end."""
        if self.is_ordered:
            return max(0, len(self.partition) - position)
        return max(0, len(self.members) - position) // self._cut.shards

    def served(self, epoch: int, batches: int) -> int:
        """The position in the epoch's order of rows, or in the chain, after so many batches."""
        if self.recut and self.is_recut_at(epoch, batches):
            since_recut = self._batches_since(self.recut, epoch, batches)
            return self.recut.position + since_recut * self.step_rows
        return self._batch_number(epoch, batches) * self.step_rows

    def is_recut_at(self, epoch: int, index: int) -> bool:
        recut = self.recut
        if recut is None or (epoch, index) < (recut.epoch, recut.batch):
            return False
        return bool(self.chain_steps) or epoch == recut.epoch

    def preprocess_rng(self, epoch: int, index: int) -> np.random.Generator:
        return self._rng(Stream.PREPROCESS, epoch, index)

    @property
    def has_batches(self) -> bool:
        if self.buckets and self.draw is None and not self.buckets.step_count(self._cut):
            return False
        return self.num_samples > 0 and len(self) > 0

    @cached_property
    def _is_plain(self) -> bool:
        """Whether each batch is just a slice of the members or of their shuffle, as is usual."""
        return not (
            self.steps or self.shards or self.draw or self.mix or self.bucketing or self.recut
        )

    @cached_property
    def _cut(self) -> Cut:
        """How batches are cut, with shards of shards counted as one set."""
        shard = 0
        shard_count = 1
        for index, count in self.shards:
            shard = shard * count + index
            shard_count *= count
        return Cut(self.batch_size, self.drop_remainder, shard, shard_count)

    @cached_property
    def _cumulative_chances(self) -> Array:
        """The draw's running total of chances, over all members."""
        assert self.draw is not None
        after = len(self.members) - self.draw.start - len(self.draw.cumulative)
        return np.pad(self.draw.cumulative, (self.draw.start, after), constant_values=(0, 1))

    def _rng(self, stream: Stream, epoch: int, index: int) -> np.random.Generator:
        key = [epoch, index, *itertools.chain.from_iterable(self.shards)]
        if self.is_recut_at(epoch, index):  # before the recut, this index stood for another batch
            key.append(self.served(epoch, index))
        return generator(self.seed, stream, *key)

    def _positions_in_bucket(self, buckets: Buckets, epoch: int, index: int) -> Rows:
        pass_number = epoch
        if self.steps:
            steps_before = self.served(epoch, index) // self.step_rows
            pass_number, index = divmod(steps_before, buckets.step_count(self._cut))
        seed = self.seed if self.shuffle else None
        return buckets.positions(self._cut, seed, pass_number, index)

    def _positions(self, epoch: int, index: int, batches: int = 1) -> Rows:
        """The positions in `members` of batches from `index` on, unless buckets are fixed."""
        origin, number = self._origin(epoch, index)
        start = number * self.batch_size
        stop = start + batches * self.batch_size
        if not self.chain_steps:
            stop = min(stop, self.rows_left(origin))
        if self.draw is not None:
            return self._drawn(self.draw, epoch, index, stop - start)
        positions = np.arange(start, stop, dtype=np.int64)
        if self.mix:
            first = origin + int(self._unsharded(positions[:1], origin)[0])
            return self.mix.positions(self.seed, self.batch_size, first // self.batch_size)
        if self.is_ordered:
            return positions + (self.partition.start + origin)
        positions = origin + self._unsharded(positions, origin)
        if self.chain_steps:
            return self._in_chain(positions)
        return self._shuffled(epoch, positions)

    def _drawn(self, draw: Draw, epoch: int, index: int, count: int) -> Rows:
        rng = self._rng(Stream.DRAW, epoch, index)
        if not self.buckets:
            return draw.positions(rng, count)
        # Shards that draw from all rows take the same bucket, so that their batches are alike.
        shared_rng = generator(self.seed, Stream.BUCKETS, epoch, index)
        return self.buckets.draw(self._cumulative_chances, shared_rng, rng, count)

    def _origin(self, epoch: int, index: int) -> tuple[int, int]:
        """The position from which batches are counted, and this batch's number from there."""
        if self.recut and self.is_recut_at(epoch, index):
            number = self._batches_since(self.recut, epoch, index)
            if self.chain_steps or number * self.batch_size < self.rows_left(self.recut.position):
                return self.recut.position, number
        return 0, self._batch_number(epoch, index)

    def _batch_number(self, epoch: int, index: int) -> int:
        """A batch's number in the endless chain; without one, in its epoch."""
        return epoch * (self.chain_steps or 0) + index

    def _batches_since(self, recut: Recut, epoch: int, index: int) -> int:
        return self._batch_number(epoch, index) - self._batch_number(recut.epoch, recut.batch)

    def _plain_rows(self, epoch: int, start: int, stop: int) -> Rows:
        """A slice of a plain order."""
        stop = min(stop, self.num_samples)
        if not self.shuffle:
            return take(self.members, np.arange(start, stop, dtype=np.int64))
        return take(self.members, self._shuffled(epoch, slice(start, stop)))

    def _in_chain(self, positions: Rows) -> Rows:
        """The positions in `members` behind some positions in the endless chain of passes."""
        size = len(self.members)
        number, start = divmod(int(positions[0]), size)
        if self.shuffle and not self.shards and start + len(positions) <= size:
            return self._shuffled(number, slice(start, start + len(positions)))
        passes, positions = np.divmod(positions, size)
        for number in range(passes[0], passes[-1] + 1):
            positions[passes == number] = self._shuffled(number, positions[passes == number])
        return positions

    def _shuffled(self, number: int, positions: Rows | slice) -> Rows:
        """The positions in `members` behind some positions in pass `number`."""
        if not self.shuffle:
            return np.asarray(positions)
        size = len(self.members)
        return self.permutations.permutation(size, self.block_size, self.seed, number)(positions)

    def _unsharded(self, positions: Rows, origin: int) -> Rows:
        """From positions in this shard's order to those in the order that all shards share.

        Shards take batches in turn, so together they step as one loader with a larger batch.
        """
        if not self.shards:
            return positions
        sizes = [len(self.members) - origin]
        for _, count in self.shards:
            sizes.append(sizes[-1] // count)
        for index, count in reversed(self.shards):
            size = sizes.pop()
            step_starts = positions - positions % self.batch_size
            batch_sizes: Rows | int = self.batch_size
            if not self.chain_steps:  # an endless chain has no short last step
                batch_sizes = np.minimum(self.batch_size, size - step_starts)
            positions = positions + step_starts * (count - 1) + index * batch_sizes
        return positions
