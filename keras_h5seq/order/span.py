"""The stretch of a row order that one loop goes through, and where a loop stands in it."""

from __future__ import annotations

import dataclasses
import functools
import random

from keras_h5seq.order.row_order import RowOrder


@dataclasses.dataclass(frozen=True)
class Position:
    """Epochs finished, and the batches of the next that have been handed out.

    Attributes:
        steps: Steps taken in the present epoch of `fit`, which `fit(steps_per_epoch=)` sets apart
            from the loader's.
        permuted: If those batches came in a random order, how many the epoch had; else 0.
    """

    epoch: int
    batches: int = 0
    steps: int = 0
    permuted: int = 0


@dataclasses.dataclass(frozen=True)
class Share:
    """This process's part of the data under `keras.distribution`, split over its `devices`."""

    index: int = 0
    count: int = 1
    devices: int = 1

    def can_split(self, short_rows: int) -> bool:
        """Whether a last, short batch of so many rows can be divided among the devices."""
        return self.count == 1 and short_rows % self.devices == 0


@dataclasses.dataclass(frozen=True)
class Span:
    """`length` steps from `start`, running on into later epochs of `per_epoch` steps each.

    Attributes:
        is_permuted: Whether an epoch's batches come in a random order, as `fit(shuffle=True)` asks
            of an unshuffled loader.
    """

    row_order: RowOrder
    start: Position
    length: int
    per_epoch: int
    share: Share = Share()
    is_permuted: bool = False

    def place(self, step: int) -> tuple[int, int]:
        """The epoch and the index of the batch for a step."""
        epoch, step = self._epoch_and_step(step)
        if self.is_permuted:
            step = _batch_order(self.per_epoch, epoch)[step]
        return epoch, step * self.share.count + self.share.index

    def after(self, steps: int) -> Position:
        """Where `fit` stands after so many steps."""
        epoch, step = self._epoch_and_step(steps)
        position = Position(epoch, batches=step * self.share.count)
        if steps < self.length:
            position = dataclasses.replace(position, steps=self.start.steps + steps)
        if self.is_permuted and step > 0:
            position = dataclasses.replace(position, permuted=self.per_epoch)
        return position

    def _epoch_and_step(self, steps: int) -> tuple[int, int]:
        epochs, step = divmod(self.start.batches // self.share.count + steps, self.per_epoch)
        return self.start.epoch + epochs, step


@functools.lru_cache(maxsize=2)
def _batch_order(count: int, epoch: int) -> list[int]:
    order = list(range(count))
    random.Random(epoch + 1).shuffle(order)  # the order that Keras itself gives a new run
    return order
