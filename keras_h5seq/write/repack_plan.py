"""Deciding what `repack` writes, and refusing whatever would give wrong rows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from keras_h5seq import notify
from keras_h5seq.formats.alignment.dimensions import stored_dimensions
from keras_h5seq.formats.alignment.units import canonical_units
from keras_h5seq.formats.fields import common_dtype
from keras_h5seq.formats.frames import is_frame
from keras_h5seq.formats.joining import enum_meanings
from keras_h5seq.formats.pandas import describe_frame
from keras_h5seq.index.dataset import Dataset, Group, axis_first, holds_references
from keras_h5seq.index.keys import refuse_keras_model
from keras_h5seq.index.listing import list_objects
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.walk import walk
from keras_h5seq.io.bitfields import read_attribute, read_box
from keras_h5seq.io.file import File
from keras_h5seq.readers.layouts import readers_for
from keras_h5seq.write import scales

# Attributes that give stored values their meaning. Only the first file's are kept.
_DECISIVE = re.compile(
    r"scale_factor|add_offset|_FillValue|missing_value|_Unsigned|units|value_type"
    r"|keras_h5seq_step_shape|.*_(kind|dtype|meta|nan_rep)"
)
# The datasets of a pandas frame that have a row for each of its rows.
_FRAME_ROWS = re.compile(r"table|values|(index|axis1)(_label\d+)?|block\d+_values")


@dataclasses.dataclass
class Output:
    """One dataset of the new file.

    Attributes:
        axis: The sources' sample axis, which comes out first; None if each source is one row.
        is_joined: False for what every source repeats, and is copied from the first.
        meaning: What must be the same in all sources.
        is_pandas: Whether PyTables must still be able to read it.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axis: int | None
    is_joined: bool
    meaning: dict[str, str]
    label: str
    is_pandas: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class InputFile(NamedTuple):
    """A file that has data, and its dataset for each output."""

    file: File
    datasets: dict[str, Dataset]


@dataclasses.dataclass(frozen=True)
class RepackSelection:
    """Which datasets to take from each file, and where their samples lie."""

    keys: list[str] | None
    stack: bool
    axis: int
    locking: bool | None
    storage_options: dict[str, Any] | None = None


def plan_outputs(
    files: list[File], selection: RepackSelection
) -> tuple[dict[str, Output], list[InputFile]]:
    """The datasets to write, by name, and the files to take them from."""
    outputs: dict[str, Output] = {}
    inputs: list[InputFile] = []
    with notify.progress("Scanning files", len(files)) as advance:
        for file in files:
            with contextlib.closing(ScannedFile(file, {})) as scanned:
                refuse_keras_model(scanned.tree)
                pairs = list(_outputs_of(scanned, selection))
            if pairs:
                found = {dataset.key: planned for dataset, planned in pairs}
                if inputs:
                    _merge(outputs, found, file.path, inputs[0].file.path)
                else:
                    outputs = found
                inputs.append(InputFile(file, {dataset.key: dataset for dataset, _ in pairs}))
            advance(1)
    if not outputs:
        raise ValueError(f"{files[0].path} holds no datasets, so there is nothing to repack.")
    return outputs, inputs


def _outputs_of(file: ScannedFile, selection: RepackSelection) -> Iterator[tuple[Dataset, Output]]:
    """Each dataset to take from one file, and the output that it would make on its own."""
    if not len(file.tree.root):
        return
    names = [
        name
        for key in selection.keys or ["/"]
        for name in file.ask(MetadataQuery.of(list_objects, key)).keys
    ]
    names = list(dict.fromkeys(_expanded(file, names)))
    sample_axis = None if selection.stack else selection.axis
    sampled, fixed = scales.dimensions_of(file.tree, names, sample_axis)
    for name in dict.fromkeys([*names, *sampled, *fixed]):
        record = _record(file, name)
        if isinstance(record, Dataset):
            yield record, _output_for(record, file, selection, is_fixed=name in fixed)
        elif selection.stack or selection.axis:
            raise ValueError(f"{record.label} is a pandas frame: leave out --stack and --axis.")
        elif describe_frame(file.group(name), record.label).num_rows:
            for inner in _datasets_in(file.group(name)):
                dataset = file.dataset(f"{name}/{inner}")
                is_fixed = not _FRAME_ROWS.fullmatch(inner)  # column names and categories
                planned = _output_for(dataset, file, selection, is_fixed=is_fixed)
                yield dataset, dataclasses.replace(planned, is_pandas=True)


def _record(file: ScannedFile, name: str) -> Dataset | Group:
    try:
        (record,) = file.records([name])
        if isinstance(record, Dataset) and holds_references(record.dtype):
            raise TypeError(f"{record.label} holds references, which mean nothing in another file.")
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error} To leave it out, list the others with --keys.") from None
    return record


def _output_for(
    record: Dataset, file: ScannedFile, selection: RepackSelection, *, is_fixed: bool
) -> Output:
    readers_for(record)  # raises if it cannot be read
    dataset = file.tree.get(record.key)
    shape = dataset.shape
    names = filter(_DECISIVE.fullmatch, dataset.attrs)
    meaning = {name: _text_of(read_attribute(dataset, name)) for name in names}
    if isinstance(units := record.attrs.get("units"), str):
        meaning["units"] = canonical_units(units)
    if named := [dimension.name for dimension in stored_dimensions(record, file)]:
        meaning["order of dimensions"] = repr(named)
    meaning["enum table"] = repr(sorted(enum_meanings(record.dtype), key=repr))
    output = functools.partial(Output, dtype=dataset.dtype, meaning=meaning, label=record.label)
    if is_fixed or not (shape or selection.stack):
        meaning["values" if shape else "value"] = _text_of(read_box(dataset))
        return output(shape, axis=0, is_joined=False)
    if selection.stack:
        return output((1, *shape), axis=None, is_joined=True)
    axis = selection.axis if len(shape) > 1 else 0
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{record.label} has shape {shape}, so --axis cannot be {axis}.")
    axis %= len(shape)
    return output(axis_first(shape, axis), axis=axis, is_joined=True)


def _text_of(values: Any) -> str:
    """Values as text that is equal where they are, NaN included."""
    return repr([np.asarray(value).tolist() for value in np.ravel(values)])


def _expanded(file: ScannedFile, names: list[str]) -> Iterator[str]:
    """The names, with each plain group replaced by everything in it."""
    for name in names:
        record = _record(file, name)
        if isinstance(record, Group) and not is_frame(record):
            yield from walk(file.tree, name, aliases=True)
        else:
            yield name


def _datasets_in(frame: h5py.Group) -> list[str]:
    """The datasets of a frame and of its categories, but not of PyTables' search indexes."""
    names: list[str] = []
    frame.visit(names.append)
    return [
        name for name in names if "/_i_" not in f"/{name}" and isinstance(frame[name], h5py.Dataset)
    ]


def _merge(outputs: dict[str, Output], found: dict[str, Output], path: str, first: str) -> None:
    """Add the rows of the file at `path` to `outputs`. Raises if they cannot be merged."""
    if odd := sorted(outputs.keys() ^ found.keys()):
        raise ValueError(
            f"Merged files must hold the same datasets, but only one of {first} and {path} "
            f"has {odd[0]!r}. Name those they share with --keys."
        )
    for key, new in found.items():
        old = outputs[key]
        if old.is_joined and new.shape[:1] == (0,):
            continue
        if old.is_joined and old.shape[:1] == (0,):
            outputs[key] = new
            continue
        old.dtype = _merged_dtype(old, new)
        if old.is_joined:
            old.shape = (old.shape[0] + new.shape[0], *old.shape[1:])


def _merged_dtype(old: Output, new: Output) -> np.dtype[Any]:
    """The dtype for the rows of both. Raises if their rows differ in shape, type or meaning."""
    if old.is_pandas and old.is_joined and old.dtype.hasobject:
        raise TypeError(
            f"{old.label} holds pickled columns, which cannot be merged. Save the frames with "
            "format='table'."
        )
    dtype = common_dtype([old.dtype, new.dtype])
    changes_pandas_type = old.is_pandas and old.dtype != new.dtype
    if dtype is None or old.shape[1:] != new.shape[1:] or changes_pandas_type:
        raise ValueError(
            f"{old.label} has rows of {old.dtype} {old.shape[1:]} and {new.label} of "
            f"{new.dtype} {new.shape[1:]}, so they cannot be merged. Leave it out with --keys."
        )
    if differing := sorted(name for name, _ in old.meaning.items() ^ new.meaning.items()):
        raise ValueError(
            f"{old.label} and {new.label} differ in their {differing[0]}, and merged data can "
            "have only one. Repack the files one by one, leave it out with --keys, or if each "
            "file is one sample, pass --stack."
        )
    return dtype
