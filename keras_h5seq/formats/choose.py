"""Choosing the convention by which an object is read."""

from __future__ import annotations

from collections.abc import Hashable

from keras_h5seq.formats import columns, dense, frames, matlab, netcdf, references, sparse
from keras_h5seq.formats.part import Options, Part
from keras_h5seq.index.dataset import Dataset, holds_references
from keras_h5seq.index.describe import Group
from keras_h5seq.index.keys import not_a_dataset
from keras_h5seq.index.manifest import ScannedFile


def part_of(
    record: Dataset | Group,
    file: ScannedFile,
    options: Options,
    expected: list[Hashable] | None = None,
) -> Part:
    """`expected` holds the columns of the frames that came before."""
    matlab.refuse_objects(record)
    if isinstance(record, Dataset):
        record = netcdf.variable_behind(record, file)
        if holds_references(record.dtype):
            return references.read(record, file, options, part_of)
        if matlab.is_empty(record):
            return dense.without_values(matlab.empty_array(record), record, options)
        return dense.read(record, file, options)
    if frames.is_frame(record):
        return frames.read(record, file, options, expected)
    if options.fields is not None:
        return columns.read(record, file, options, part_of)
    if matrix := sparse.layout_of(record, file):
        return sparse.read(matrix, record, file, options)
    raise not_a_dataset(file.tree, record.key)
