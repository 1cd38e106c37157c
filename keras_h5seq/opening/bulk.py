"""Many contiguous datasets of one type, made into one reader without a record for each."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from keras_h5seq.index.dataset import Dataset, bytes_are_values, label_of
from keras_h5seq.index.describe import Group, record_of
from keras_h5seq.io.file import File
from keras_h5seq.opening.request import ArrayRequest
from keras_h5seq.readers.contiguous import Contiguous, Extents
from keras_h5seq.readers.scattered import Scattered
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Rows


@dataclasses.dataclass(frozen=True)
class DatasetList:
    """The objects that an array's keys stand for: `keys[n]` in `files[owners[n]]`."""

    files: list[File]
    owners: Rows
    keys: list[str]
    forms: list[str]
    places: list[Any]
    is_matched: bool

    def record(self, number: int) -> Dataset | Group:
        file = self.files[self.owners[number]]
        return record_of(file, self.keys[number], self.forms[number], self.places[number])

    def label(self, number: int) -> str:
        return label_of(self.keys[number], self.files[self.owners[number]].path)

    def only(self, numbers: list[int]) -> DatasetList:
        keys, forms, places = (
            [e[n] for n in numbers] for e in (self.keys, self.forms, self.places)
        )
        return DatasetList(self.files, self.owners[numbers], keys, forms, places, self.is_matched)


def in_bulk(found: DatasetList, request: ArrayRequest) -> tuple[Source, Rows] | None:
    """The reader, and each dataset's rows. None for anything that takes a closer look."""
    is_simple = request.fields is None and request.axis == 0
    if len(found.keys) < 2 or not is_simple or set(map(type, found.places)) != {int}:
        return None
    firsts = dict(zip(reversed(found.forms), range(len(found.forms) - 1, -1, -1), strict=True))
    kinds = [each for each in map(found.record, firsts.values()) if isinstance(each, Dataset)]
    if len({str(each.attrs.get("units")) for each in kinds}) > 1:
        return None
    if any(
        each.attrs.keys() - {"units"} or not each.nbytes or not bytes_are_values(each.datatype)
        for each in kinds
    ):
        return None
    numbers = {form: number for number, form in enumerate(firsts)}
    kind_of = np.fromiter(map(numbers.__getitem__, found.forms), np.int64, len(found.forms))
    offsets, ends = np.array(found.places, np.int64), np.array([file.size for file in found.files])
    if (offsets + np.array([each.nbytes for each in kinds])[kind_of] > ends[found.owners]).any():
        return None

    holders, starts = zip(*(file.location() for file in found.files), strict=True)
    places = {file: number for number, file in enumerate(dict.fromkeys(holders))}
    files, owners = list(places), np.array([places[file] for file in holders])[found.owners]
    offsets += np.array(starts)[found.owners]
    ones, dtype = np.ones_like(offsets), kinds[0].dtype
    samples = [each.shape[not each.rank or not request.stack :] for each in kinds]
    is_ragged, is_one_type = request.ragged, len({each.datatype for each in kinds}) == 1
    is_opaque = all(each.dtype.kind == "V" and not each.dtype.names for each in kinds)
    if request.stack and is_opaque and not any(samples) and (is_ragged or not is_one_type):
        samples, dtype = [(each.nbytes,) for each in kinds], np.dtype(np.uint8)
        is_ragged = is_one_type = True
    if not is_one_type or not (request.stack or all(each.rank for each in kinds)):
        return None
    if not is_ragged and len(set(samples)) == 1:
        counts = ones if request.stack else np.array([each.shape[0] for each in kinds])[kind_of]
        return Contiguous(files, Extents(owners, offsets, counts), samples[0], dtype), counts
    if is_ragged and request.stack and request.select is None and len(set(map(len, samples))) == 1:
        shapes = np.array(samples, np.int64)[kind_of]
        return Scattered(files, owners, offsets, shapes, dtype), ones
    return None
