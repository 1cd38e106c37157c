"""Lazy and in-memory arrays end to end."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from keras_h5seq.array.lazy import Lazy, RegionsBeneath
from keras_h5seq.array.regions import Regions
from keras_h5seq.io.file import File
from keras_h5seq.opening.catalog import concatenated
from keras_h5seq.opening.meaning import Meaning, require_alike
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.composed import Joined
from keras_h5seq.readers.selection import Selection
from keras_h5seq.rows import Array, Rows, grouped, run_of


class Concatenated(Joined, Lazy):
    """The result of `concatenate`. It is ragged if any part is."""

    keeps_row_numbers = False
    traces_boxes = True

    def __init__(self, parts: Sequence[Lazy]) -> None:
        is_ragged = any(part.is_ragged for part in parts)
        _require_like_samples(parts, is_ragged)
        _require_same_classes(parts)
        meanings = [part.meaning() for part in parts]
        self._meaning = require_alike(meanings, [part.label for part in parts])
        dtype = np.result_type(*(part.value_dtype for part in parts))
        if is_ragged:
            super().__init__(parts, np.dtype(object), element=dtype)
        else:
            super().__init__(parts, dtype)
        self.parts = list(parts)
        self.made_from = self.parts
        if all(part.classes is not None for part in parts):
            self.classes = parts[0].classes
        catalogs = [part.catalog for part in parts if part.catalog]
        self.catalog = concatenated(catalogs) if len(catalogs) == len(parts) else None
        first_stored = next((part for part in parts if part.catalog), parts[0])
        self.cache_config = first_stored.cache_config.for_this_run()

    @property
    def label(self) -> str:
        if self.catalog:
            return super().label
        return " and ".join(part.label for part in self.parts[:2])

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        return self.read_with(lambda part, asked: part.read(asked, context), selection)

    def locate(self, row: int) -> str:
        number = int(run_of(self.bounds, row))
        return self.parts[number].locate(row - int(self.bounds[number]))

    def present_files(self) -> tuple[File, ...]:
        return tuple(file for part in self.parts for file in part.present_files())

    def cuts(self) -> Rows:
        cuts = [start + part.cuts() for part, start in zip(self.parts, self.bounds, strict=False)]
        return np.unique(np.concatenate(cuts))

    def regions_beneath(self, regions: Regions) -> RegionsBeneath:
        numbers, cut = regions.cut_at(self.bounds)
        for number, where in grouped(numbers):
            yield self.parts[number], cut.pick(where).replace(branch=(*regions.branch, number))

    def keeps_samples_of(self, source: Lazy) -> bool:
        return True

    def meaning(self) -> Meaning:
        return self._meaning

    @property
    def columns(self) -> list[Hashable] | None:
        first = self.parts[0].columns
        return first if all(part.columns == first for part in self.parts) else None

    def with_fields(self, fields: Any) -> Lazy:
        return Concatenated([part.with_fields(fields) for part in self.parts])

    def unpadded(self) -> Lazy | None:
        parts = [part.unpadded() for part in self.parts]
        if not all(parts):
            return None
        return Concatenated([part for part in parts if part])

    def mask(self) -> Lazy:
        return Concatenated([part.mask() for part in self.parts])


def _require_like_samples(parts: Sequence[Lazy], is_ragged: bool) -> None:
    forms: list[object]
    if is_ragged:
        what = "number of axes"
        forms = [part.sample_rank for part in parts]
    else:
        what = "shape"
        forms = [part.shape[1:] for part in parts]
    for part, form in zip(parts, forms, strict=True):
        if form != forms[0]:
            raise ValueError(
                f"concatenate() needs samples of one {what}, but those of {parts[0].label} have "
                f"{forms[0]} and those of {part.label} have {form}. Make them alike with pad(), "
                "transpose() or reshape()."
            )


def _require_same_classes(parts: Sequence[Lazy]) -> None:
    encoded = [(part.label, part.classes) for part in parts if part.classes is not None]
    for label, classes in encoded:
        first_label, first_classes = encoded[0]
        if not np.array_equal(classes, first_classes):
            raise ValueError(
                f"{first_label} and {label} were encoded with different classes, so "
                "the same number would mean two things. Concatenate first, and then encode()."
            )
