"""The rows of a plain dataset: `fields`, `unpack`, `axis` and `stack`."""

from __future__ import annotations

import numpy as np

from keras_h5seq.formats import netcdf, packing, steps
from keras_h5seq.formats.alignment import dimensions
from keras_h5seq.formats.fields import Field, find_field, record_columns
from keras_h5seq.formats.joining import enum_meanings
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.index.dataset import Dataset, axis_first
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.readers.choose import readers_for
from keras_h5seq.readers.composed import Constant, Derived, as_one_row, join, through
from keras_h5seq.readers.source import Source


def read(dataset: Dataset, file: ScannedFile, options: ReadOptions) -> Part:
    label = dataset.label
    if dataset.rank == 0 and not options.stack:
        raise ValueError(
            f"{label} is a scalar, so it has no rows. If each file or group holds one sample, "
            "pass stack=True; otherwise name another dataset."
        )
    lacking = netcdf.lacking_steps(dataset, file)
    if dataset.shape == (0,) and not (options.stack or lacking):  # an empty shard of any type
        return Part([])
    fields = [find_field(dataset.dtype, name, label) for name in options.field_names]
    is_list = isinstance(options.fields, list | tuple)
    picked = fields[0] if fields and not is_list else Field()
    added = picked(np.empty(0, dataset.dtype)).ndim - 1
    axis = sample_axis(dataset.shape, added, dataset.rank, options.axis, label)

    order = dimensions.axis_order(dataset, file, options.alignment)
    axis = 0 if options.stack else order[axis]
    options.alignment.note_units(options.column, dataset)
    readers = readers_for(dataset, axis, {field.names[0] for field in fields} or None)
    readers += netcdf.filling(dataset, lacking, axis)
    kept = len(dataset.shape) - 1
    if is_list:
        columns = record_columns(fields, dataset.dtype, len(dataset.shape), label)
        readers = [Derived([each], columns, kept) for each in readers]
    elif fields:
        readers = [through(each, picked, kept) for each in readers]
    if options.unpack and (unpack := packing.unpacking(dataset.attrs, readers[0].dtype, label)):
        readers = [Derived([each], unpack, len(each.shape) - 1) for each in readers]
    readers = [steps.shaped(each, dataset) for each in readers]
    if options.stack and dataset.rank:
        readers = [stacked(readers)]
    if dataset.rank > 1 - options.stack and "DIMENSION_LIST" in dataset.attrs:
        # A stacked sample has all the stored axes, behind a new one that is numbered -1 here.
        inner, first = ([-1, *order], -1) if options.stack else (order, axis)
        sample_axes = [each for each in inner if each != first]
        readers = [dimensions.with_axes_in(inner, each, first) for each in readers]
        readers = [
            dimensions.with_coordinates_aligned(each, dataset, file, options.alignment, sample_axes)
            for each in readers
        ]
    if is_list:  # side by side, fields lose their own types
        for each in readers:
            each.meanings = [
                m
                for f in fields
                for m in enum_meanings(f(np.empty(0, dataset.dtype)).dtype, f.names)
            ]
    return Part(readers, options.unpack is None and packing.is_packed(dataset.attrs, dataset.dtype))


def without_values(empty: Constant, dataset: Dataset, options: ReadOptions) -> Part:
    """`axis` and `stack`, for an array that holds no values."""
    axis = sample_axis(empty.shape, 0, len(empty.shape), options.axis, dataset.label)
    shape = (1, *empty.shape) if options.stack else axis_first(empty.shape, axis)
    return Part([Constant(shape, empty.dtype)] if options.stack or all(shape[1:]) else [])


def stacked(readers: list[Source]) -> Source:
    return as_one_row(join(readers, readers[0].dtype))


def sample_axis(shape: tuple[int, ...], added: int, rank: int, axis: int, label: str) -> int:
    """`axis` counts among the axes that a field has `added` too, but must be a dataset's own."""
    ndim = len(shape) + added
    if axis and (not -ndim <= axis < ndim or axis % ndim >= rank):
        raise ValueError(
            f"`axis` must be one of the {rank} axes of {label}, which has shape {shape[:rank]}, "
            f"but got {axis}. Pass the axis that counts samples."
        )
    return axis % ndim
