"""What a read asks for: rows, spans of neighbouring rows, or a box inside each."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_h5seq.rows import Array, Box, Rows, as_rows, box_at, spanned


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Selection:
    """Item `i` is `lengths[i]` rows from `starts[i]`, each cut to the box at `corners[i]`.

    There is at least one item, and none is empty or out of range. Items may come in any order, and
    repeat. A read gives their rows end to end.

    Attributes:
        lengths: One for each item, or one for all.
        corners: A line for each item; None without a box.
        size: The size of every box, over the leading axes of a sample.
    """

    starts: Rows
    lengths: Any = 1
    corners: Any = None
    size: tuple[int, ...] = ()

    @staticmethod
    def of(rows: range | Rows) -> Selection:
        """Whole rows. Consecutive ones make a single item, which needs no number for each row."""
        if isinstance(rows, range) and rows.step == 1:
            return Selection(np.array([rows.start], np.int64), len(rows))
        return Selection(as_rows(rows))

    @property
    def is_one_span(self) -> bool:
        """Whether the only item has several rows, as in a pass in stored order."""
        return len(self.starts) == 1 and len(self) > 1

    @property
    def is_rows(self) -> bool:
        """Whether each item is one whole row, which is by far the commonest case."""
        return type(self.lengths) is int and self.lengths == 1 and not self.size

    @property
    def has_one_length(self) -> bool:
        """Whether `lengths` is one number for all items, and not an array."""
        return type(self.lengths) is int

    @property
    def has_spans(self) -> bool:
        """Whether an item may be longer than one row."""
        return not self.has_one_length or self.lengths > 1

    @property
    def rows(self) -> Rows:
        """The number of every row, in the order of the result."""
        if not self.has_one_length:
            return spanned(self.starts, self.lengths)
        if self.lengths == 1:
            return self.starts
        return (self.starts[:, None] + np.arange(self.lengths)).ravel()

    def __len__(self) -> int:
        """The number of rows."""
        if self.has_one_length:
            return int(len(self.starts) * self.lengths)
        return int(self.lengths.sum())

    def has_like_spans_within(self, limits: Rows) -> bool:
        """Whether all items have one length, and each ends by its own row among `limits`."""
        return self.has_one_length and bool((self.starts + self.lengths <= limits).all())

    def by_row(self) -> Selection:
        """The same selection, with an item for each row."""
        if not self.has_spans:
            return self
        if not self.size:
            return Selection(self.rows)
        return Selection(self.rows, 1, self.corners.repeat(self.lengths, axis=0), self.size)

    def moved(self, starts: Rows, items: Rows | slice = slice(None)) -> Selection:
        """Some or all of the items, at other rows."""
        lengths = self.lengths
        if not self.has_one_length:
            lengths = lengths[items]
        if not self.size:
            return Selection(starts, lengths)
        return Selection(starts, lengths, self.corners[items], self.size)

    def limited(self, axes: int) -> Selection:
        """The same rows, with boxes that cut only the first `axes` axes of a sample."""
        if len(self.size) <= axes:
            return self
        if not axes:
            return Selection(self.starts, self.lengths)
        return Selection(self.starts, self.lengths, self.corners[:, :axes], self.size[:axes])

    def corners_over(self, rank: int) -> Rows:
        """The corner of each box over `rank` axes, with 0 for those that the boxes keep whole."""
        corners = np.zeros((len(self.starts), rank), np.int64)
        corners[:, : len(self.size)] = self.corners
        return corners

    def shape_from(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the result, from a dense source of that shape."""
        return (len(self), *self.size, *shape[1 + len(self.size) :])

    def by_box(self, shape: tuple[int, ...]) -> Iterator[tuple[int, range | Rows, Box]]:
        """Each run of rows that share a box, in a source of that shape.

        It gives the run's first position in the result, its rows, and its box over all axes.
        """
        whole_axes = tuple(slice(0, size) for size in shape[1 + len(self.size) :])
        if len(self.starts) == 1:
            start = self.starts.item()
            box = box_at(self.corners[0].tolist(), self.size) if self.size else ()
            yield 0, range(start, start + len(self)), (*box, *whole_axes)
            return
        rows = self.rows
        if not self.size:
            yield 0, rows, whole_axes
            return
        corners = self.by_row().corners
        is_new_box = (corners[1:] != corners[:-1]).any(axis=1)
        changes = np.flatnonzero(is_new_box) + 1
        for first, stop in itertools.pairwise([0, *changes.tolist(), len(rows)]):
            box = box_at(corners[first].tolist(), self.size)
            yield first, rows[first:stop], (*box, *whole_axes)

    def crop(self, values: Array, axes_done: int = 0, is_ragged: bool = False) -> Array:
        """Cut the boxes out of `values`, which were read with `self.limited(axes_done)`."""
        if len(self.size) <= axes_done:
            return values
        corners = self.corners.copy()
        corners[:, :axes_done] = 0
        if not is_ragged and (corners == corners[0]).all():
            return np.ascontiguousarray(values[(slice(None), *box_at(corners[0], self.size))])
        pairs = zip(values, corners.repeat(self.lengths, axis=0).tolist(), strict=True)
        boxes = [sample[box_at(corner, self.size)] for sample, corner in pairs]
        return np.stack(boxes, dtype=boxes[0].dtype)  # else records would lose their padding
