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
from keras_h5seq.io.h5py_files import HDF5_ERRORS, damaged, open_hdf5
from keras_h5seq.io.remote.urls import Url
from keras_h5seq.names import encoded
from keras_h5seq.readers.bands import tiles_of
from keras_h5seq.readers.resolved_vds import needs_resolving, open_resolved
from keras_h5seq.write import output, scales
from keras_h5seq.write.repack_plan import Output, RepackSelection, plan_outputs

_BOX_BYTES = 64 * 2**20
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
    paths = find_files(sources, selection.storage_options)[0]
    destination = os.path.expanduser(destination)
    if os.path.exists(destination) and any(
        not isinstance(path, Url) and os.path.samefile(destination, path) for path in paths
    ):
        raise ValueError(
            f"{destination} is one of the sources, which are never changed. Name another."
        )
    filters = output.filter_options(compression)
    with output.new_file(destination, overwrite, "--overwrite") as (file, check):
        outputs, files = plan_outputs(open_files(paths, selection.locking, False), selection)
        filled = dict.fromkeys(outputs, 0)
        total = sum(math.prod(each.shape) * each.dtype.itemsize for each in outputs.values())
        with notify.progress("Repacking", total) as advance:
            for origin, datasets in files:
                with origin.hdf5() as root:
                    for key, planned in outputs.items():
                        is_new, dataset = key not in file, datasets[key]
                        if is_new:
                            _create(file, root, key, planned, filters)
                        if is_new or planned.is_joined:
                            with _opened(root, dataset) as source:
                                for nbytes in _copy(
                                    source, dataset.label, file[key], filled[key], planned
                                ):
                                    check()
                                    advance(nbytes)
                            filled[key] += (
                                1
                                if planned.axis is None or not dataset.rank
                                else dataset.extent[planned.axis]
                            )
        with files[0][0].hdf5() as root:
            scales.attach(root, file, outputs)
        for key, planned in outputs.items():
            if planned.shape and filled[key] != planned.shape[0]:
                raise OSError(f"{planned.label} changed while it was read. Run repack again.")
    size = machine.format_size(os.path.getsize(destination))
    return f"Wrote {len(outputs):,} dataset{'s' * (len(outputs) > 1)} to {destination} ({size})."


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
    source, parts = root[key], key.split("/")
    if not len(file):
        _copy_attributes(root, file)
    for depth in range(1, len(parts)):
        if (group := "/".join(parts[:depth])) not in file:
            _copy_attributes(root[group], file.create_group(group))
    # PyTables reads tables and pickles only if they are chunked, and booleans by their own type.
    grows = planned.is_pandas and source.maxshape[:1] == (None,)
    layout = output.fast_layout(planned.shape, planned.dtype, filters, grows=grows)
    dtype = h5py.Datatype(source.id.get_type().copy()) if planned.is_pandas else planned.dtype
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
    """Copy all of `source` to the rows from `start`, giving the bytes of each step."""
    axis = planned.axis
    for box in _boxes(source, axis or 0):
        try:
            values = np.asarray(source[box or ...])
        except HDF5_ERRORS as error:
            raise damaged(label, error) from error
        if axis is None:
            values, box = values[None], (slice(start, start + 1), *box)
        elif box:
            rows = slice(start + box[axis].start, start + box[axis].stop)
            values, box = np.moveaxis(values, axis, 0), (rows, *box[:axis], *box[axis + 1 :])
        if (
            values.dtype.hasobject
            and values.dtype.shape == ()
            and (values.dtype.kind == "O" or box)
        ):  # plain assignment would merge rows of equal length
            target.write_direct(np.asarray(values, target.dtype, "C"), dest_sel=box or None)
        elif planned.is_pandas and box:
            _write_unconverted(target, box, values)
        else:
            target[box or ...] = values.astype(target.dtype.base, copy=False)
        yield values.nbytes


def _write_unconverted(target: h5py.Dataset, box: tuple[slice, ...], values: Any) -> None:
    """Converting to PyTables' string type would cut the last letter from a string that fills it."""
    space, counts = target.id.get_space(), tuple(cut.stop - cut.start for cut in box)
    space.select_hyperslab(tuple(cut.start for cut in box), counts)
    raw = np.ascontiguousarray(values, target.dtype)
    target.id.write(h5py.h5s.create_simple(counts), space, raw, mtype=target.id.get_type())


def _boxes(source: h5py.Dataset, axis: int) -> Iterator[tuple[slice, ...]]:
    """Pieces made of whole chunks, so that each is decoded once, and of whole rows if they fit."""
    if not source.size:
        return
    box = list(source.chunks or [1] * source.ndim)
    # The size of a variable-length row is unknown, so few are taken at a time.
    room = 1024 if source.dtype.hasobject else _BOX_BYTES // source.dtype.itemsize
    for k in sorted(range(source.ndim), key=lambda k: (k == axis, -k)):
        box[k] = min(source.shape[k], box[k] * max(1, room // math.prod(box)))
    yield from tiles_of(source.shape, box)
