"""A lazy `array[rows]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.cache.paths import digest_of
from keras_h5seq.rows import Array, Box, Coming, Rows, as_rows


def taken(base: Lazy, rows: Any) -> Taken:
    try:
        picks = np.array(as_rows(arguments.row_numbers(rows, base.shape[0])))
    except IndexError as error:
        raise IndexError(f"{error} They were to be taken from {base.label}.") from None
    if picks.ndim == 0 or picks.size == 0:
        raise ValueError(f"take() needs one or more rows of {base.label}, but got {rows!r:.80}.")
    return Taken(base, picks, digest_of((picks.shape, picks.tobytes())))


class Taken(View):
    def __init__(self, base: Lazy, picks: Rows, digest: str) -> None:
        super().__init__(base, digest)
        self._picks, self._digest, self._width = picks, digest, picks[0].size
        self.shape, self.classes = (*picks.shape, *base.shape[1:]), base.classes
        self.catalog = base.catalog and base.catalog.taken(picks.reshape(len(picks), -1)[:, 0])
        if picks.ndim == 1:
            self.element, self.rank = base.element, base.rank
            self.cost, self.chunk, self.is_encoded = base.cost, base.chunk, base.is_encoded

    def read(self, rows: Rows) -> Array:
        return self.base.read(self.under(rows)).reshape(len(rows), *self.shape[1:])

    def peek(self, rows: Rows) -> Sequence[Any] | Array:
        return self.base.peek(self.under(rows)) if self._picks.ndim == 1 else self.read(rows)

    def read_box(self, rows: Rows, box: Box) -> Array:
        if self._picks.ndim > 1:
            return super().read_box(rows, box)
        return self.base.read_box(self.under(rows), box)

    def shapes(self) -> Rows:
        return super().shapes() if self.element is None else self.base.shapes()[self._picks]

    def under(self, rows: Rows) -> Rows:
        return self._picks[rows].ravel()

    def expect(self, coming: Coming) -> None:
        self.base.expect(coming.through(self.under, self._width, self._share))

    def prepare(self, share: float) -> None:
        self.base.prepare(share * self._share)

    def overlaps(self) -> list[tuple[Any, Rows | None]]:
        if self._picks.ndim > 1:
            return []
        return [
            (each, self._picks if picks is None else picks[self._picks])
            for each, picks in self.base.overlaps()
        ]

    def unpadded(self) -> Lazy | None:
        inner = self.base.unpadded() if self._picks.ndim == 1 else None
        return inner and self._over(inner)

    def narrowed(self, rows: Rows) -> Lazy:
        inner = self.base.narrowed(self.under(rows))
        return self if inner is self.base else self._over(inner)

    def mask(self) -> Lazy:
        return self._over(self.base.mask())

    @property
    def _share(self) -> float:
        return min(1, self._picks.size / self.base.shape[0])

    def _over(self, base: Lazy) -> Taken:
        return Taken(base, self._picks, self._digest)
