"""Lazy and in-memory arrays end to end."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq.array.lazy import Lazy
from keras_h5seq.io.file import File
from keras_h5seq.opening.catalog import concatenated
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.composed import Joined
from keras_h5seq.readers.selection import Selection
from keras_h5seq.rows import Array, Rows


class Concatenated(Joined, Lazy):
    def __init__(self, parts: Sequence[Lazy]) -> None:
        first, is_ragged = parts[0], any(each.element is not None for each in parts)
        for part in parts:
            forms = [
                e.shape[1:]
                if not is_ragged
                else (len(e.shape) - 1 if e.element is None else e.rank)
                for e in (first, part)
            ]
            if forms[0] != forms[1]:
                raise ValueError(
                    "concatenate() needs samples of one "
                    f"{'number of axes' if is_ragged else 'shape'}, but those of {first.label} "
                    f"have {forms[0]} and those of {part.label} have {forms[1]}. Make them alike "
                    "with pad(), transpose() or reshape()."
                )
        coded = [each for each in parts if each.classes is not None]
        for part in coded:
            if not np.array_equal(part.classes, coded[0].classes):  # type: ignore[arg-type]
                raise ValueError(
                    f"{coded[0].label} and {part.label} were encoded with different classes, so "
                    "the same number would mean two things. Concatenate first, and then encode()."
                )
        dtype = np.result_type(*(e.dtype if e.element is None else e.element for e in parts))
        super().__init__(parts, *((np.dtype(object), dtype) if is_ragged else (dtype, None)))
        self.parts, self.classes = list(parts), first.classes if len(coded) == len(parts) else None
        catalogs = [each.catalog for each in parts if each.catalog]
        self.catalog = concatenated(catalogs) if len(catalogs) == len(parts) else None
        self.cache_config = next((e for e in parts if e.catalog), first).cache_config.for_this_run()

    @property
    def label(self) -> str:
        return super().label if self.catalog else " and ".join(e.label for e in self.parts[:2])

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        return self.read_with(lambda part, asked: part.read(asked, context), selection)

    def locate(self, row: int) -> str:
        number = int(self.bounds.searchsorted(row, "right")) - 1
        return self.parts[number].locate(row - int(self.bounds[number]))

    def present_files(self) -> tuple[File, ...]:
        return tuple(file for each in self.parts for file in each.present_files())

    def cuts(self) -> Rows:
        return np.unique(
            np.concatenate([e.cuts() + at for e, at in zip(self.parts, self.bounds, strict=False)])
        )

    def overlaps(self) -> list[tuple[Any, Any]]:
        return [
            (pieces, _Shifted(int(start), part.shape[0], picks))
            for part, start in zip(self.parts, self.bounds, strict=False)
            for pieces, picks in part.overlaps()
        ]

    def unpadded(self) -> Lazy | None:
        parts = [each.unpadded() for each in self.parts]
        return Concatenated([each for each in parts if each]) if all(parts) else None

    def mask(self) -> Lazy:
        return Concatenated([each.mask() for each in self.parts])


@dataclasses.dataclass(frozen=True)
class _Shifted:
    """Indexes as an array of picks would: each row's place in one part, and -1 outside of it."""

    start: int
    count: int
    picks: Any

    def __getitem__(self, rows: Rows) -> Rows:
        inside = (rows - self.start).clip(0, self.count - 1)
        picked = inside if self.picks is None else self.picks[inside]
        return np.where(inside == rows - self.start, picked, -1)
