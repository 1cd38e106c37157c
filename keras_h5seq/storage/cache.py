"""Deciding when rows come from a decoded copy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

import numpy as np

from keras_h5seq import notify
from keras_h5seq.storage.copies import NoRoomError, Place, open_copy, write_copy
from keras_h5seq.storage.reader import Array, Reader, Rows

# A layout is costly if a shuffled row takes this many times its size to decode.
COSTLY = 4
# A larger copy waits until reads have wasted a fair part of what making it would take.
_SMALL_COPY = 64 * 2**20
_FAIR_PART = 1 / 8


def waste_of(reader: Reader) -> float:
    """How many times its own size one shuffled row takes to decode."""
    return reader.cost / reader.row_bytes if reader.row_bytes else 0


def is_costly(reader: Reader) -> bool:
    return waste_of(reader) >= COSTLY and not reader.dtype.hasobject


class Cache:
    """Stands in front of a costly reader. Results are the same with or without the copy.

    Args:
        place: Where the copy goes; None if the user wants none.
        label: The source, as messages name it.
        repack: The command that would rewrite the source in a fast layout.
    """

    def __init__(self, source: Reader, place: Place | None, label: str, repack: str) -> None:
        self._source, self._place, self._label, self._repack = source, place, label, repack
        self._copy: Reader | None = None
        self._wasted = 0.0
        self._is_declined = self._has_warned = False

    def read(
        self, starts: Rows, length: int | None, check: Callable[[], None], seen: set[str]
    ) -> Array:
        """As `Reader.fetch`. `check` raises if any file of the source has changed."""
        copy = self._copy
        if copy is None or not copy.files[0].is_unchanged():
            if not self._is_declined and (copy or self._has_earned_copy(starts, length or 1)):
                self._settle(check, seen)
            copy = self._copy
        if copy is not None:
            with contextlib.suppress(OSError):  # another thread may just have called `close`
                return copy.fetch(starts, length)
        return self._source.fetch(starts, length)

    def prepare(self, num_rows: int, check: Callable[[], None], seen: set[str]) -> None:
        """Make the copy now if shuffled reads of `num_rows` rows would come to need it."""
        if self._is_declined or (self._copy and self._copy.files[0].is_unchanged()):
            return
        if self._wasted + num_rows * self._source.cost >= self._price:
            self._settle(check, seen)

    @property
    def _price(self) -> float:
        return (self._source.shape[0] * self._source.row_bytes - _SMALL_COPY) * _FAIR_PART

    def _settle(self, check: Callable[[], None], seen: set[str]) -> None:
        """Get the copy, or decide that there will be none."""
        self._copy, reason = None, "cache=False"
        if self._place:
            try:
                self._copy = open_copy(self._place, self._source) or self._make(self._place, check)
                return
            except NoRoomError as error:
                reason = str(error)
        self._is_declined = True
        if not self._has_warned and "warned" not in seen:
            notify.warn(
                f"Each shuffled row of {self._label} takes about {waste_of(self._source):,.0f} "
                f"times its size to decode, and no decoded copy is kept ({reason}). Results are "
                "the same, but reading is slow. Pass cache=<a folder with room>, or rewrite the "
                f"data once: {self._repack}"
            )
        self._has_warned = True
        seen.add("warned")

    def close(self) -> None:
        copy, self._copy, self._wasted, self._is_declined = self._copy, None, 0.0, False
        if copy is not None:
            copy.files[0].close()
        if self._place:
            self._place.release()

    def _make(self, place: Place, check: Callable[[], None]) -> Reader | None:
        write_copy(place, self._source, self._label, check)
        copy = open_copy(place, self._source)
        if copy is None and os.path.exists(place.path):
            raise NoRoomError(f"{place.path} cannot be mapped or did not stay as written")
        return copy

    def _has_earned_copy(self, starts: Rows, length: int) -> bool:
        """A look at a few rows of a huge dataset, or one pass in order, is not worth a copy."""
        source, place = self._source, self._place
        if place and (not place.is_private or open_copy(place, source)):
            return True
        decoded = (1 + np.count_nonzero(np.diff(starts) != 1)) * source.cost
        if decoded < COSTLY * len(starts) * length * source.row_bytes:
            return False
        self._wasted += float(decoded)
        return self._wasted >= self._price
