"""The rows of a plain dataset: `fields`, `unpack`, `axis` and `stack`."""

from __future__ import annotations

from typing import Any

from keras_h5seq.formats import netcdf, packing, steps
from keras_h5seq.formats.alignment import coordinates, dimensions
from keras_h5seq.formats.fields import Field, find_field, record_columns
from keras_h5seq.formats.joining import enum_meanings
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.index.dataset import Dataset
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.readers.composed import Derived, as_one_row, join, through
from keras_h5seq.readers.layouts import readers_for
from keras_h5seq.readers.source import Source


def read(dataset: Dataset, file: ScannedFile, options: ReadOptions) -> Part:
    label = dataset.label
    if dataset.rank == 0 and not options.stack:
        raise ValueError(
            f"{label} is a scalar, so it has no rows. If each file or group holds one sample, "
            "pass stack=True; otherwise name another dataset."
        )
    lacking_steps = netcdf.lacking_steps(dataset, file)
    if dataset.shape == (0,) and not (options.stack or lacking_steps):  # an empty shard of any type
        return Part([])
    fields = [find_field(dataset.dtype, name, label) for name in options.field_names]
    added_axes = 0  # by a field that is itself an array
    if fields and not options.has_field_list:
        added_axes = fields[0].empty_of(dataset.dtype).ndim - 1
    asked_axis = sample_axis(dataset.shape, added_axes, dataset.rank, options.axis, label)
    # `axis` counts in the first file's order of dimensions, which this file's may differ from.
    axis_order = dimensions.axis_order(dataset, file, options.alignment)
    axis = 0 if options.stack else axis_order[asked_axis]
    options.alignment.note_units(options.column, dataset)

    readers = readers_for(dataset, axis, {field.names[0] for field in fields} or None)
    readers += netcdf.filling(dataset, lacking_steps, axis)
    if fields:
        readers = _with_fields_picked(readers, fields, dataset, options.has_field_list)
    if options.unpack and (unpack := packing.unpacking(dataset.attrs, readers[0].dtype, label)):
        readers = [Derived([reader], unpack, len(reader.shape) - 1) for reader in readers]
    readers = [steps.shaped(reader, dataset) for reader in readers]
    if options.stack and dataset.rank:
        readers = [stacked(readers)]
    if "DIMENSION_LIST" in dataset.attrs:
        readers = [_aligned(reader, dataset, file, options, axis_order, axis) for reader in readers]
    if options.has_field_list:  # side by side, fields lose their own types
        meanings = _enum_meanings_of(fields, dataset)
        for reader in readers:
            reader.meanings = meanings
    return Part(readers)


def _with_fields_picked(
    readers: list[Source], fields: list[Field], dataset: Dataset, is_list: bool
) -> list[Source]:
    rank = len(dataset.shape)
    if is_list:
        columns = record_columns(fields, dataset.dtype, rank, dataset.label)
        return [Derived([reader], columns, kept_axes=rank - 1) for reader in readers]
    return [through(reader, fields[0], kept_axes=rank - 1) for reader in readers]


def _aligned(
    reader: Source,
    dataset: Dataset,
    file: ScannedFile,
    options: ReadOptions,
    axis_order: list[int],
    axis: int,
) -> Source:
    """`reader`, with the axes of its samples and their coordinates in the first file's order."""
    axes_in_sample = dataset.rank if options.stack else dataset.rank - 1
    if axes_in_sample < 1:
        return reader
    if options.stack:
        # A stacked sample has all the stored axes, behind a new one that is numbered -1 here.
        axis = -1
        axis_order = [-1, *axis_order]
    reader = dimensions.with_axes_in(axis_order, reader, axis)
    sample_axes = [stored for stored in axis_order if stored != axis]
    return coordinates.aligned(reader, dataset, file, options.alignment, sample_axes)


def _enum_meanings_of(fields: list[Field], dataset: Dataset) -> list[tuple[Any, Any]]:
    meanings = []
    for field in fields:
        meanings += enum_meanings(field.empty_of(dataset.dtype).dtype, field.names)
    return meanings


def stacked(readers: list[Source]) -> Source:
    """A source whose only row is all the readers' rows."""
    return as_one_row(join(readers, readers[0].dtype))


def sample_axis(shape: tuple[int, ...], added_axes: int, rank: int, axis: int, label: str) -> int:
    """The argument `axis`, checked and made positive.

    A negative one counts from the end of the axes that a field adds, but must still be one of the
    dataset's own `rank` axes.
    """
    ndim = len(shape) + added_axes
    if axis and (not -ndim <= axis < ndim or axis % ndim >= rank):
        raise ValueError(
            f"`axis` must be one of the {rank} axes of {label}, which has shape {shape[:rank]}, "
            f"but got {axis}. Pass the axis that counts samples."
        )
    return axis % ndim
