"""`keras-h5seq repack`: rewriting or merging files into a layout that shuffles fast."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.index.dataset import Dataset
from keras_h5seq.index.locating import open_files
from keras_h5seq.index.paths import find_files
from keras_h5seq.io.bitfields import read_box
from keras_h5seq.io.h5py_files import HDF5_ERRORS, damaged, open_hdf5
from keras_h5seq.names import counted, encoded
from keras_h5seq.opening.finding import require_no_index_beside_sources
from keras_h5seq.readers.bands import tiles_of
from keras_h5seq.readers.resolved_vds import needs_resolving, open_resolved
from keras_h5seq.rows import Array, Box, size_of
from keras_h5seq.write import output, scales
from keras_h5seq.write.repack_plan import InputFile, Output, RepackSelection, plan_outputs
from keras_h5seq.write.rows import write_rows

_BOX_BYTES = 64 * 2**20
# The size of a variable-length row is unknown, so few are copied at a time.
_OBJECTS_AT_ONCE = 1024
# These tie a dataset to others by addresses and numbers that mean nothing in another file.
_SCALE_MARKS = ("DIMENSION_LIST", "REFERENCE_LIST", "_Netcdf4Dimid", "_Netcdf4Coordinates")


def repack(
    sources: list[str],
    destination: str,
    selection: RepackSelection,
    compression: str | None,
    overwrite: bool,
) -> str:
    """Write `destination`, and say what it holds."""
    paths, is_matched = find_files(sources, selection.storage_options)
    destination = os.path.expanduser(destination)
    filters = output.filter_options(compression)
    with output.new_file(destination, overwrite, "--overwrite") as (target, check):
        files = open_files(paths, selection.locking, cache=False, is_matched=is_matched)
        outputs, inputs = plan_outputs(files, selection)
        datasets = [dataset for source in inputs for dataset in source.datasets.values()]
        if not selection.stack:
            for key in outputs:
                require_no_index_beside_sources([source.datasets[key] for source in inputs])
        linked_files = [file for dataset in datasets for file in dataset.files]
        output.require_not_a_source(destination, {*files, *linked_files})
        total = sum(planned.nbytes for planned in outputs.values())
        filled = dict.fromkeys(outputs, 0)
        with notify.progress("Repacking", total) as advance:
            for source in inputs:
                for nbytes in _copy_file(source, target, outputs, filled, filters):
                    check()
                    advance(nbytes)
        with inputs[0].file.hdf5() as root:
            scales.attach(root, target, outputs)
        for key, planned in outputs.items():
            if planned.shape and filled[key] != planned.shape[0]:
                raise OSError(f"{planned.label} changed while it was read. Run repack again.")
    size = machine.format_size(os.path.getsize(destination))
    return f"Wrote {counted(len(outputs), 'dataset')} to {destination} ({size})."


def _copy_file(
    source: InputFile,
    target: h5py.File,
    outputs: dict[str, Output],
    filled: dict[str, int],
    filters: dict[str, Any],
) -> Iterator[int]:
    """Add one file's rows after the `filled` ones of each output. Yields the bytes of each step."""
    with source.file.hdf5() as root:
        for key, planned in outputs.items():
            if key not in target:
                _create(target, root, key, planned, filters)
            elif not planned.is_joined:
                continue
            dataset = source.datasets[key]
            with _opened(root, dataset) as handle:
                yield from _copy(handle, dataset.label, target[key], filled[key], planned)
            if planned.axis is None or not dataset.rank:
                filled[key] += 1
            else:
                filled[key] += dataset.extent[planned.axis]


@contextlib.contextmanager
def _opened(root: h5py.File, dataset: Dataset) -> Iterator[h5py.Dataset]:
    if not needs_resolving(dataset):
        yield root[encoded(dataset.key)]
        return
    source = open_resolved(
        dataset, lambda file: file.hdf5(), lambda path: open_hdf5(path, dataset.origin.locking)
    )
    with source.file:
        yield source


def _create(
    file: h5py.File, root: h5py.File, key: str, planned: Output, filters: dict[str, Any]
) -> None:
    """Create an output, and the groups above it, with the attributes that they have in `root`."""
    source = root[key]
    if not len(file):
        _copy_attributes(root, file)
    parts = key.split("/")
    for depth in range(1, len(parts)):
        group = "/".join(parts[:depth])
        if group not in file:
            _copy_attributes(root[group], file.create_group(group))
    dtype = planned.dtype
    grows = False
    if planned.is_pandas:
        # PyTables needs its tables and pickles chunked, and its booleans in their own type.
        grows = source.maxshape[:1] == (None,)
        dtype = h5py.Datatype(source.id.get_type().copy())
    layout = output.fast_layout(planned.shape, planned.dtype, filters, grows=grows)
    dataset = file.create_dataset(key, planned.shape, dtype, **layout)
    _copy_attributes(source, dataset)
    if "NROWS" in dataset.attrs:
        dataset.attrs.modify("NROWS", planned.shape[0])


def _copy_attributes(source: h5py.HLObject, target: h5py.HLObject) -> None:
    for name in source.attrs:
        if name in _SCALE_MARKS:
            continue
        try:
            original = source.attrs.get_id(name)
            if original.get_type().detect_class(h5py.h5t.REFERENCE):
                raise TypeError("it refers to objects of the old file")
            if original.dtype.hasobject:
                target.attrs.create(name, source.attrs[name], dtype=original.dtype)
                continue
            # Byte for byte: PyTables tells text from pickles by the string type's details.
            datatype = original.get_type().copy()
            copy = h5py.h5a.create(target.id, name.encode(), datatype, original.get_space())
            if original.shape is not None:
                raw = np.empty(original.shape, original.dtype)
                original.read(raw, mtype=datatype)
                copy.write(raw, mtype=datatype)
        except HDF5_ERRORS as error:
            notify.warn(f"The attribute {name!r} of {source.name!r} was left out: {error}")


def _copy(
    source: h5py.Dataset,
    label: str,
    target: h5py.Dataset,
    start: int,
    planned: Output,
) -> Iterator[int]:
    """Copy all of `source` to the rows from `start`. Yields the bytes of each step."""
    axis = planned.axis
    for box in _boxes(source, axis or 0):
        try:
            values = np.asarray(read_box(source, box or ...))
        except HDF5_ERRORS as error:
            raise damaged(label, error) from error
        if axis is None:
            values = values[None]
            box = (slice(start, start + 1), *box)
        elif box:
            values = np.moveaxis(values, axis, 0)
            rows = slice(start + box[axis].start, start + box[axis].stop)
            box = (rows, *box[:axis], *box[axis + 1 :])
        _write(target, box, values, planned.is_pandas)
        yield values.nbytes


def _write(target: h5py.Dataset, box: Box, values: Array, is_pandas: bool) -> None:
    """Write `values` to `box`, which is empty for a scalar."""
    if values.dtype.kind == "O" or (values.dtype.hasobject and box):
        # Plain assignment would merge variable-length rows that are of equal length.
        target.write_direct(np.asarray(values, target.dtype, "C"), dest_sel=box or None)
    elif is_pandas and box:
        _write_unconverted(target, box, values)
    elif box and values.shape[1:] == target.shape[1:]:
        write_rows(target, box[0].start, values.astype(target.dtype.base, copy=False))
    else:
        target[box or ...] = values.astype(target.dtype.base, copy=False)


def _write_unconverted(target: h5py.Dataset, box: Box, values: Array) -> None:
    """Write bytes as they are. Converting to PyTables' type would cut a full string short."""
    size = size_of(box)
    space = target.id.get_space()
    space.select_hyperslab(tuple(cut.start for cut in box), size)
    raw = np.ascontiguousarray(values, target.dtype)
    target.id.write(h5py.h5s.create_simple(size), space, raw, mtype=target.id.get_type())


def _boxes(source: h5py.Dataset, axis: int) -> list[Box]:
    """Pieces made of whole chunks, so that each is decoded once, and of whole rows if they fit."""
    if not source.size:
        return []
    most_values = _BOX_BYTES // source.dtype.itemsize
    if source.dtype.hasobject:
        most_values = _OBJECTS_AT_ONCE
    size = list(source.chunks or [1] * source.ndim)
    # A piece grows along the last axis first, and along that of the samples last.
    other_axes = [other for other in reversed(range(source.ndim)) if other != axis]
    for growing in [*other_axes, axis][: source.ndim]:
        factor = max(1, most_values // math.prod(size))
        size[growing] = min(source.shape[growing], size[growing] * factor)
    return tiles_of(source.shape, size)
