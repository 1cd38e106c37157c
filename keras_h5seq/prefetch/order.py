"""The order in which a loop will ask for rows, and what that asks of the stored arrays."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator

import numpy as np

from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Rows


@dataclasses.dataclass(frozen=True)
class ReadOrder:
    """An endless sequence of batches, numbered on from epoch to epoch.

    Attributes:
        rows: From an epoch and the indices of some of its batches to the rows of each.
        per_epoch: The batches that this process takes in an epoch.
        per_pass: The batches that it takes to go through the loader's rows once.
        is_random: Whether each epoch has an order of its own.
        is_predictable: Whether the loop asks for the batches in the order of their numbers.
        first_index: The index of this process's first batch in each epoch.
        index_step: From the index of one of this process's batches to that of its next.
        processes: How many shards or processes divide each epoch's rows among them.
    """

    rows: Callable[[int, range], list[Rows]]
    per_epoch: int
    per_pass: int
    is_random: bool
    is_predictable: bool = True
    first_index: int = 0
    index_step: int = 1
    processes: int = 1

    def number_of(self, epoch: int, index: int) -> int | None:
        """The number of an epoch's batch, or None if another process takes that batch."""
        step, first_index = divmod(index, self.index_step)
        if first_index != self.first_index or step >= self.per_epoch:
            return None
        return epoch * self.per_epoch + step

    def rows_of(self, number: int) -> Rows:
        return self.rows_of_batches(range(number, number + 1))[0]

    def rows_of_batches(self, numbers: range) -> list[Rows]:
        """The rows of consecutive batches of one epoch."""
        epoch, step = divmod(numbers.start, self.per_epoch)
        first = self.first_index + step * self.index_step
        indices = range(first, first + len(numbers) * self.index_step, self.index_step)
        return self.rows(epoch, indices)

    def end_of_epoch(self, number: int) -> int:
        """The number of the first batch of the epoch after that of batch `number`."""
        return (number // self.per_epoch + 1) * self.per_epoch


@dataclasses.dataclass(frozen=True)
class Grouping:
    """Cuts each epoch of `batches` into groups of `size` batches. The last may be shorter."""

    batches: ReadOrder
    size: int

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.batches.per_epoch / self.size)

    def as_order(self) -> ReadOrder:
        """The order in which each group is one large batch."""
        groups_in_a_pass = self.batches.per_pass * self.per_epoch / self.batches.per_epoch
        return dataclasses.replace(
            self.batches,
            rows=self._rows,
            per_epoch=self.per_epoch,
            per_pass=math.ceil(groups_in_a_pass),
            first_index=0,
            index_step=1,
        )

    def group_of(self, number: int) -> int:
        epoch, step = divmod(number, self.batches.per_epoch)
        return epoch * self.per_epoch + step // self.size

    def position_of(self, number: int) -> float:
        """The group of a batch, plus the fraction of a group that comes before the batch."""
        step = number % self.batches.per_epoch
        return self.group_of(number) + step % self.size / self.size

    def batches_in(self, group: int) -> range:
        epoch, groups_before = divmod(group, self.per_epoch)
        first = epoch * self.batches.per_epoch + groups_before * self.size
        return range(first, min(first + self.size, self.batches.end_of_epoch(first)))

    def _rows(self, epoch: int, indices: range) -> list[Rows]:
        groups = (self.batches_in(epoch * self.per_epoch + index) for index in indices)
        return [np.concatenate(self.batches.rows_of_batches(numbers)) for numbers in groups]


def requests_to(
    targets: Collection[Source], sources: Collection[Source], selection: Selection
) -> Iterator[tuple[Source, Selection]]:
    """What reading `selection` from each of `sources` asks of `targets`, in the order of asking."""
    for source in sources:
        if source in targets:
            yield source, selection
        else:
            for inner, asked in source.translate(selection):
                yield from requests_to(targets, [inner], asked)
