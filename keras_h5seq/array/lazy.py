"""What an `H5Array` holds: a reader that also knows where its rows come from."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np

from keras_h5seq.array.catalog import Catalog
from keras_h5seq.cache.config import CacheConfig
from keras_h5seq.io.file import File
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Coming, Rows


class Lazy(Source):
    """Its values are in native byte order, and it checks that their files are unchanged.

    Attributes:
        catalog: None for data that is in memory.
        cache_config: Where copies of it may go.
        classes: What its values stand for, if they came from `encode`.
    """

    catalog: Catalog | None
    cache_config: CacheConfig
    classes: Array | None = None

    @property
    def label(self) -> str:
        return self.catalog.label if self.catalog else "the array in memory"

    def locate(self, row: int) -> str:
        return self.catalog.locate(row) if self.catalog else f"row {row:,} of {self.label}"

    @abc.abstractmethod
    def verify(self, rows: Rows) -> None:
        """Raise if a file under these rows has changed. Reading does so itself."""

    @abc.abstractmethod
    def present_files(self) -> tuple[File, ...]:
        """The same tuple until the array has followed a change that its own program made."""

    def cuts(self) -> Rows:
        return self.catalog.cuts() if self.catalog else np.array([0, self.shape[0]])

    def overlaps(self) -> list[tuple[Any, Rows | None]]:
        """The windows and patches that its rows are, each with the picks that lead there."""
        return []

    def unpadded(self) -> Lazy | None:
        """If it is padded, the same rows as they were before, but cut to its shape."""
        return None

    def narrowed(self, rows: Rows) -> Lazy:
        """The same array with no more padding than these rows need."""
        return self

    def mask(self) -> Lazy:
        raise ValueError(f"{self.label} is not padded, so it has no mask. Call pad() first.")


class View(Lazy):
    """A transformation of `base`. By default its rows are those of `base`, one for one."""

    def __init__(self, base: Lazy, *step: object) -> None:
        """`step` is all that decides how its values differ from those of `base`."""
        self.base, self.inputs, self.catalog = base, (base,), base.catalog
        self.shape, self.dtype = base.shape, base.dtype
        self.cache_config = base.cache_config.then(type(self).__name__, *step)

    def under(self, rows: Rows) -> Rows:
        """The rows of `base` that these are made from."""
        return rows

    def verify(self, rows: Rows) -> None:
        self.base.verify(self.under(rows))

    def present_files(self) -> tuple[File, ...]:
        return self.base.present_files()

    def expect(self, coming: Coming) -> None:
        self.base.expect(coming)

    def overlaps(self) -> list[tuple[Any, Rows | None]]:
        return self.base.overlaps()
