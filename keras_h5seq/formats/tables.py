"""The tables of formats, and choosing the one by which an object is read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_h5seq.formats import (
    columns,
    dense,
    frames,
    matlab,
    matrices,
    netcdf,
    old_anndata,
    references,
)
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.index.dataset import Dataset, Group
from keras_h5seq.index.keys import not_a_dataset
from keras_h5seq.index.manifest import ScannedFile


class Format(NamedTuple):
    """A convention of other software. Both functions take the object, its file and the options."""

    applies: Callable[[Any, ScannedFile, ReadOptions], bool]
    read: Callable[[Any, ScannedFile, ReadOptions], Part]


def part_of(record: Dataset | Group, file: ScannedFile, options: ReadOptions) -> Part:
    """The rows that an object gives, by the first format that applies to it."""
    if isinstance(record, Group):
        formats = _GROUP_FORMATS
    elif record.attrs:
        formats = _MARKED_DATASET_FORMATS + _DATASET_FORMATS
    else:
        formats = _DATASET_FORMATS
    for applies, read in formats:
        if applies(record, file, options):
            return read(record, file, options)
    if isinstance(record, Group):
        raise not_a_dataset(file.tree, record.key)
    return dense.read(record, file, options)


def _read_variable_behind(dimension: Dataset, file: ScannedFile, options: ReadOptions) -> Part:
    return part_of(netcdf.variable_behind(dimension, file), file, options)


# These are asked only about a dataset with one of the attributes in `CONVENTION_ATTRS`.
_MARKED_DATASET_FORMATS = [
    Format(matlab.is_object, matlab.refuse_object),
    Format(netcdf.hides_variable, _read_variable_behind),
    Format(matlab.is_empty, matlab.read_empty),
]
# These show in a dataset's type or name.
_DATASET_FORMATS = [
    Format(references.applies, functools.partial(references.read, part_of=part_of)),
    Format(matrices.is_dense_matrix, matrices.read_dense),
    Format(old_anndata.applies, old_anndata.read),
]
_GROUP_FORMATS = [
    Format(matlab.is_object, matlab.refuse_object),
    Format(frames.applies, frames.read),
    Format(matrices.is_sparse_matrix, matrices.read_sparse),
    Format(columns.applies, functools.partial(columns.read, part_of=part_of)),
]
