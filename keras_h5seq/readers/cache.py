"""Rows that share their chunks with many others: decoded once, in order, into a copy."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Callable

import numpy as np

from keras_h5seq import notify
from keras_h5seq.cache.config import CacheConfig, Front
from keras_h5seq.cache.paths import NoRoomError
from keras_h5seq.io.file import File
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.copy_file import open_copy, write_copy
from keras_h5seq.readers.lookahead import Lookahead
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Box, Coming, Rows

# A layout is costly if a shuffled row takes this many times its size to decode.
COSTLY = 4
# A larger copy waits until reads have wasted a fair part of what making it would take.
_SMALL_COPY = 64 * 2**20
_FAIR_PART = 1 / 8

# A loader sets this to a list of its own, so that its arrays give one warning between them.
warned: contextvars.ContextVar[list[bool] | None] = contextvars.ContextVar("warned", default=None)


def waste_of(reader: Source) -> float:
    """How many times its own size one shuffled row takes to decode."""
    return reader.cost / reader.row_bytes if reader.row_bytes else 0


def is_costly(reader: Source) -> bool:
    return waste_of(reader) >= COSTLY and not reader.dtype.hasobject


class Cache(Front):
    """Results are the same with or without the copy.

    Args:
        files: All that the values depend on, those that only link to them included.
        label: The source, as messages name it.
    """

    def __init__(
        self, source: Source, cache_config: CacheConfig, files: tuple[File, ...], label: str
    ) -> None:
        super().__init__(source)
        self._place, self._label, self._repack = (
            cache_config.place(files),
            label,
            cache_config.repack,
        )
        self._copy: Source | None = None
        self._lookahead, self._wasted = Lookahead(source), 0.0
        self._is_declined, self._warned = False, list[bool]()

    def read(self, rows: Rows) -> Array:
        return self._served(rows, len(rows), lambda reader: reader.read(rows))

    def read_box(self, rows: Rows, box: Box) -> Array:
        return self._served(rows, len(rows), lambda reader: reader.read_box(rows, box))

    def read_boxes(self, corners: Rows, size: tuple[int, ...]) -> Array:
        count = len(corners) * size[0]
        return self._served(corners[:, 0], count, lambda reader: reader.read_boxes(corners, size))

    def read_spans(self, starts: Rows, lengths: Rows) -> Array:
        count = int(lengths.sum())
        return self._served(
            starts, count, lambda reader: reader.read_spans(starts, lengths), lengths
        )

    def ranges(self, rows: Rows | None = None) -> Ranges:
        return iter(()) if self._copy else super().ranges(rows)

    def expect(self, coming: Coming) -> None:
        if self._copy is None:
            self._lookahead.expect(coming)

    def prepare(self, share: float) -> None:
        super().prepare(share)
        has_copy = self._copy and self._copy.files[0].is_unchanged()
        is_due = self._wasted + share * self.shape[0] * self.cost >= self._price
        if is_due and not (has_copy or self._is_declined):
            self._settle()
        if self._is_declined:
            self._lookahead.prepare(share)

    def close(self) -> None:
        super().close()
        copy, self._copy, self._wasted, self._is_declined = self._copy, None, 0.0, False
        self._lookahead.close()
        if copy is not None:
            copy.files[0].close()
        if self._place:
            self._place.release()

    @property
    def _price(self) -> float:
        return (self.shape[0] * self.row_bytes - _SMALL_COPY) * _FAIR_PART

    def _served(
        self, starts: Rows, count: int, read: Callable[[Source], Array], lengths: Rows | None = None
    ) -> Array:
        copy = self._copy
        if copy is None or not copy.files[0].is_unchanged():
            if not self._is_declined and (copy or self._has_earned_copy(starts, count, lengths)):
                self._settle()
            copy = self._copy
        if copy is not None:
            with contextlib.suppress(OSError):  # another thread may just have called `close`
                return read(copy)
        return read(self._lookahead if self._is_declined else self.source)

    def _settle(self) -> None:
        """Get the copy, or decide that there will be none."""
        self._copy, place, reason = None, self._place, "cache=False"
        if place:
            try:
                if not open_copy(place, self.source):
                    write_copy(place, self.source, self._label)
                self._copy = open_copy(place, self.source)
                if self._copy or not os.path.exists(place.path):
                    return
                reason = f"{place.path} did not stay as written"
            except NoRoomError as error:
                reason = str(error)
        self._is_declined, shared = True, warned.get()
        if not (self._warned or shared):
            notify.warn(
                f"Each shuffled row of {self._label} takes about {waste_of(self):,.0f} "
                f"times its size to decode, and no decoded copy is kept ({reason}). Results are "
                "the same, but reading is slower. Pass cache=<a folder with room>, or rewrite the "
                f"data once: {self._repack}"
            )
        for each in (self._warned, [] if shared is None else shared):
            each.append(True)

    def _has_earned_copy(self, starts: Rows, count: int, lengths: Rows | None) -> bool:
        """A look at a few rows of a huge dataset, or one pass in order, is not worth a copy."""
        place = self._place
        if place and (not place.is_private or open_copy(place, self.source)):
            return True
        jumps = np.diff(starts) != (1 if lengths is None else lengths[:-1])
        decoded = (1 + np.count_nonzero(jumps)) * self.cost
        if decoded < COSTLY * count * self.row_bytes:
            return False
        self._wasted += float(decoded)
        return self._wasted >= self._price
