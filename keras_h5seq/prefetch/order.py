"""The order in which a loop will ask for rows, as the prefetcher is given it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator

from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Rows


@dataclasses.dataclass(frozen=True)
class Order:
    """An endless sequence of batches, numbered on from epoch to epoch.

    Attributes:
        name: Equal for the same order, in any process.
        rows: The rows of batch `index` in `epoch`.
        per_epoch: The batches that this process takes in an epoch.
        per_pass: The batches that it takes to go through the loader's rows once.
        is_random: Whether each epoch has an order of its own.
        share: This process takes the indices `share[0]`, `share[0] + share[1]` and so on.
    """

    name: Hashable
    rows: Callable[[int, int], Rows]
    per_epoch: int
    per_pass: int
    is_random: bool
    share: tuple[int, int] = (0, 1)

    def number_of(self, epoch: int, index: int) -> int | None:
        """None for a batch that is another process's."""
        step, owner = divmod(index, self.share[1])
        return (
            epoch * self.per_epoch + step
            if owner == self.share[0] and step < self.per_epoch
            else None
        )

    def rows_of(self, number: int) -> Rows:
        epoch, step = divmod(number, self.per_epoch)
        return self.rows(epoch, step * self.share[1] + self.share[0])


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
