"""The stretch of a row order that one loop goes through, and where a loop stands in it."""

from __future__ import annotations

import dataclasses
from fractions import Fraction
from typing import NamedTuple

from keras_h5seq.order.row_order import RowOrder


@dataclasses.dataclass(frozen=True, order=True)
class Position:
    """Epochs finished, and the batches of the next that have been handed out.

    Attributes:
        steps: Steps taken in the present epoch of `fit`, which `fit(steps_per_epoch=)` sets apart
            from the loader's.
    """

    epoch: int
    batches: int = 0
    steps: int = 0


class Bookmark(NamedTuple):
    """A position, with the row order whose batches it counts."""

    row_order: RowOrder
    position: Position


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
    """`length` steps from `start`, running on into later epochs of `per_epoch` steps each."""

    row_order: RowOrder
    start: Position
    length: int
    per_epoch: int
    share: Share = Share()

    def place(self, step: int) -> tuple[int, int]:
        """The epoch and the index of the batch for a step."""
        epoch, step = self._epoch_and_step(step)
        return epoch, step * self.share.count + self.share.index

    def after(self, steps: int) -> Position:
        """Where `fit` stands after so many steps."""
        epoch, step = self._epoch_and_step(steps)
        position = Position(epoch, batches=step * self.share.count)
        if steps < self.length:
            position = dataclasses.replace(position, steps=self.start.steps + steps)
        return position

    def epochs_after(self, steps: int) -> Fraction:
        """How many epochs lie behind the loader after so many steps."""
        epoch, step = self._epoch_and_step(steps)
        return epoch + Fraction(step, self.per_epoch)

    def _epoch_and_step(self, steps: int) -> tuple[int, int]:
        epochs, step = divmod(self.start.batches // self.share.count + steps, self.per_epoch)
        return self.start.epoch + epochs, step
