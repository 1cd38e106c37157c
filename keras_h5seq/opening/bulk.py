"""Many contiguous datasets of one type, made into one reader without a record for each.

This makes start-up 1.8 times as quick, where there are very many datasets.
"""

from __future__ import annotations

import numpy as np

from keras_h5seq.index.dataset import Dataset, bytes_are_values
from keras_h5seq.io.file import File
from keras_h5seq.opening.finding import DatasetList
from keras_h5seq.opening.request import ArrayRequest
from keras_h5seq.readers.contiguous import Contiguous, Extents
from keras_h5seq.readers.scattered import Scattered
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Rows


def in_bulk(found: DatasetList, request: ArrayRequest) -> tuple[Source, Rows] | None:
    """The reader, and the rows of each dataset. None for anything that takes a closer look."""
    is_plain_request = request.fields is None and request.axis == 0
    are_all_offsets = set(map(type, found.locations)) == {int}
    if len(found.keys) < 2 or not is_plain_request or not are_all_offsets:
        return None
    # Datasets of one form differ only in their offsets, so one record stands for each form.
    kinds, kind_of = _kinds(found)
    if not _are_plain(kinds) or not _lie_within_files(found, kinds, kind_of):
        return None
    if not request.stack and not all(kind.rank for kind in kinds):
        return None

    dtype = kinds[0].dtype
    sample_shapes = [_sample_shape(kind, request.stack) for kind in kinds]
    is_ragged = request.ragged
    is_one_type = len({kind.datatype for kind in kinds}) == 1
    if request.stack and all(map(_is_opaque_scalar, kinds)) and (is_ragged or not is_one_type):
        # Such as encoded pictures: each becomes one row of bytes.
        dtype = np.dtype(np.uint8)
        sample_shapes = [(kind.nbytes,) for kind in kinds]
        is_ragged = True
    elif not is_one_type:
        return None

    files, owners, offsets = _in_holding_files(found)
    counts = np.ones_like(offsets)
    if not is_ragged and len(set(sample_shapes)) == 1:
        if not request.stack:
            counts = np.array([kind.shape[0] for kind in kinds])[kind_of]
        extents = Extents(owners, offsets, counts)
        return Contiguous(files, extents, sample_shapes[0], dtype), counts
    is_one_rank = len(set(map(len, sample_shapes))) == 1
    if is_ragged and request.stack and request.select is None and is_one_rank:
        shapes = np.array(sample_shapes, np.int64)[kind_of]
        return Scattered(files, owners, offsets, shapes, dtype), counts
    return None


def _kinds(found: DatasetList) -> tuple[list[Dataset], Rows]:
    """The first dataset of each form, and for every dataset the position of its form's."""
    count = len(found.forms)
    # Going backwards, an earlier dataset overwrites a later one.
    first_of_form = dict(zip(reversed(found.forms), reversed(range(count)), strict=True))
    records = map(found.record, first_of_form.values())
    kinds = [record for record in records if isinstance(record, Dataset)]
    positions = {form: position for position, form in enumerate(first_of_form)}
    return kinds, np.fromiter(map(positions.__getitem__, found.forms), np.int64, count)


def _are_plain(kinds: list[Dataset]) -> bool:
    """Whether the stored bytes are the values, with no convention or units to attend to."""
    if len({str(kind.attrs.get("units")) for kind in kinds}) > 1:
        return False
    return all(
        kind.attrs.keys() <= {"units"} and kind.nbytes and bytes_are_values(kind.datatype)
        for kind in kinds
    )


def _lie_within_files(found: DatasetList, kinds: list[Dataset], kind_of: Rows) -> bool:
    sizes = np.array([kind.nbytes for kind in kinds])[kind_of]
    file_sizes = np.array([file.size for file in found.files])[found.owners]
    return bool((np.array(found.locations, np.int64) + sizes <= file_sizes).all())


def _sample_shape(dataset: Dataset, stack: bool) -> tuple[int, ...]:
    if stack and dataset.rank:
        return dataset.shape
    return dataset.shape[1:]  # a scalar's shape has one row too


def _is_opaque_scalar(dataset: Dataset) -> bool:
    is_opaque = dataset.dtype.kind == "V" and not dataset.dtype.names
    return is_opaque and not _sample_shape(dataset, stack=True)


def _in_holding_files(found: DatasetList) -> tuple[list[File], Rows, Rows]:
    """The files that hold the bytes, such as archives, and each dataset's file and offset there."""
    holders, starts = zip(*(file.location() for file in found.files), strict=True)
    numbers = {holder: number for number, holder in enumerate(dict.fromkeys(holders))}
    owners = np.array([numbers[holder] for holder in holders])[found.owners]
    offsets = np.array(found.locations, np.int64) + np.array(starts)[found.owners]
    return list(numbers), owners, offsets
