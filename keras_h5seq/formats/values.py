"""Columns whose stored numbers stand for something else: categories, missing values and text."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.names import decoded
from keras_h5seq.readers.composed import Derived, join
from keras_h5seq.readers.layouts import readers_for
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, objects


@dataclasses.dataclass(frozen=True, eq=False)
class Categories:
    """Turns codes into values. If some are missing, code -1 picks a last value, NaN or NaT."""

    values: Array
    count: int
    label: str

    @staticmethod
    def of(values: Array, has_gaps: bool, label: str) -> Categories:
        count = len(values)
        if has_gaps:
            gap = values.dtype.type("NaT") if values.dtype.kind in "Mm" else np.nan
            values = np.append(values, gap)
        return Categories(values, count, label)

    def __call__(self, codes: Array) -> Array:
        lowest = self.count - len(self.values)
        if codes.size and not lowest <= codes.min() <= codes.max() < self.count:
            raise ValueError(
                f"{self.label} has codes from {codes.min()} to {codes.max()}, but only "
                f"{self.count:,} categories. Write it again."
            )
        picked: Array = self.values[codes]
        return picked


@dataclasses.dataclass(frozen=True)
class Masked:
    """Puts NaN where a mask is true."""

    dtype: np.dtype[Any]

    @staticmethod
    def over(values: Source, mask: Source, label: str) -> Source:
        """`values` with NaN under `mask`. If nothing is masked, integers keep their type."""
        if mask.shape != values.shape:
            raise ValueError(f"The mask of {label} does not fit its values. Write it again.")
        if not any(mask[block].any() for block in mask.blocks()):
            return values
        can_hold_nan = values.dtype.kind in "fO"
        return Derived([values, mask], Masked(values.dtype if can_hold_nan else np.dtype(float)))

    def __call__(self, values: Array, mask: Array) -> Array:
        filled = values.astype(self.dtype)
        filled[mask.astype(bool)] = np.nan
        return filled


def decoded_text(values: Array) -> Array:
    """An object array with `str` in place of any bytes."""
    texts = (decoded(text) if isinstance(text, bytes) else text for text in values.flat)
    return objects(texts).reshape(values.shape)


def reader_of(file: ScannedFile, key: str) -> Source:
    dataset = file.dataset(key)
    return join(readers_for(dataset), dataset.dtype)


def whole(reader: Source) -> Array:
    """All the values of a small reader, such as one of codes or offsets."""
    machine.require_memory(
        reader.shape[0] * reader.row_bytes, "A list of codes or offsets", "Check the file."
    )
    blocks = [reader[block] for block in reader.blocks()]
    if not blocks:
        return np.empty(reader.shape, reader.dtype)
    return np.concatenate(blocks)
