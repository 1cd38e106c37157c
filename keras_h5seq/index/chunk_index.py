"""Where each chunk of a dataset lies in its file."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from keras_h5seq.rows import Array, Rows


@dataclasses.dataclass(frozen=True)
class ChunkIndex:
    """The chunks that were written, by ascending number (their C-order place in `grid`).

    Attributes:
        masks: For each chunk, a bit for each filter that was skipped when it was written.
        fill: The bytes of one element of a chunk that was never written.
    """

    grid: tuple[int, ...]
    numbers: Rows
    offsets: Rows
    sizes: Rows
    masks: Array
    fill: bytes = b""

    @property
    def is_complete(self) -> bool:
        return len(self.numbers) == math.prod(self.grid)

    def find(self, numbers: Rows) -> Rows:
        """The position of each chunk in this index, or -1 if it was never written."""
        if self.is_complete:
            return numbers
        places = self.numbers.searchsorted(numbers).clip(max=len(self.numbers) - 1)
        return np.where(self.numbers[places] == numbers, places, -1)

    def first_unwritten(self) -> tuple[int, ...]:
        """The position in `grid` of the first chunk that was never written."""
        gaps = np.flatnonzero(self.numbers != np.arange(len(self.numbers)))
        number = gaps[0] if len(gaps) else len(self.numbers)
        return tuple(map(int, np.unravel_index(number, self.grid)))
