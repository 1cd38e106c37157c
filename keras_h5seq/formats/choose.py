"""Choosing the convention by which an object is read."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable

from keras_h5seq.formats import columns, dense, frames, matlab, netcdf, references, sparse
from keras_h5seq.formats.alignment import genes
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.index.dataset import Dataset, Group, holds_references
from keras_h5seq.index.keys import not_a_dataset
from keras_h5seq.index.manifest import ScannedFile


def part_of(
    record: Dataset | Group,
    file: ScannedFile,
    options: ReadOptions,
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
        if record.rank == 2 and not record.dtype.names and genes.may_have_genes(record.key):
            return _matrix(functools.partial(dense.read, record, file), record.key, file, options)
        return dense.read(record, file, options)
    if frames.is_frame(record):
        return frames.read(record, file, options, expected)
    if options.fields is not None and genes.axis_of(record.key, file) is None:
        return columns.read(record, file, options, part_of)
    if matrix := sparse.layout_of(record, file):
        return _matrix(
            functools.partial(sparse.read, matrix, record, file), record.key, file, options
        )
    if options.fields is not None:
        return columns.read(record, file, options, part_of)
    raise not_a_dataset(file.tree, record.key)


def _matrix(
    read: Callable[[ReadOptions], Part], key: str, file: ScannedFile, options: ReadOptions
) -> Part:
    """A matrix, with its genes matched by name if a sample is a cell."""
    is_asked = options.fields is not None or options.alignment.is_needed
    axis = genes.axis_of(key, file) if is_asked else None
    if axis != (1 if options.stack else 1 - options.axis % 2):
        if axis is not None and options.fields is not None:
            raise ValueError(
                f"`fields` picks genes of {key!r} in {file.file.path}, so each sample must be a "
                f"cell. Pass axis={1 - axis}."
            )
        return read(options)
    part = read(dataclasses.replace(options, fields=None))
    return dataclasses.replace(
        part, readers=[genes.aligned(e, key, file, options) for e in part.readers]
    )
