"""Deciding what `repack` writes, and refusing whatever would give wrong rows."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.fields import common_dtype
from keras_h5seq.array.frames import describe_frame, is_frame
from keras_h5seq.array.keys import match_keys, open_node, refuse_keras_model, walk
from keras_h5seq.storage.choose import readers_for
from keras_h5seq.storage.files import file_of
from keras_h5seq.storage.opening import open_hdf5
from keras_h5seq.storage.stored import Address, axis_first, describe

# Attributes that give stored values their meaning. Only the first file's are kept.
_DECISIVE = re.compile(
    r"scale_factor|add_offset|_FillValue|missing_value|_Unsigned|units|value_type|.*_(kind|dtype|meta|nan_rep)"
)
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


@dataclasses.dataclass(frozen=True)
class Selection:
    """Which datasets to take from each file, and where their samples lie."""

    keys: list[str] | None
    stack: bool
    axis: int
    locking: bool | None


def plan_outputs(paths: list[str], selection: Selection) -> tuple[dict[str, Output], list[str]]:
    """The datasets to write by name, and the paths that hold them."""
    outputs: dict[str, Output] = {}
    used: list[str] = []
    with notify.progress("Scanning files", len(paths)) as advance:
        for path in paths:
            with open_hdf5(path, selection.locking) as root:
                refuse_keras_model(root, path)
                found = dict(_outputs_of(root, path, selection)) if len(root) else {}
            if found and outputs:
                _merge(outputs, found, path, used[0])
            outputs = outputs or found
            used += [path] * bool(found)
            advance(1)
    if not outputs:
        raise ValueError(f"{paths[0]} holds no datasets, so there is nothing to repack.")
    return outputs, used


def _outputs_of(root: h5py.File, path: str, selection: Selection) -> Iterator[tuple[str, Output]]:
    file = file_of(root, selection.locking)
    names = match_keys(root, path, tuple(selection.keys))[0] if selection.keys else ["/"]
    for name in _expanded(root, names):
        node, address = open_node(root, path, name), Address(file, name)
        if not is_frame(node):
            yield name, _output_for(node, address, selection)
        elif selection.stack or selection.axis:
            raise ValueError(f"{address.label} is a pandas frame: leave out --stack and --axis.")
        elif describe_frame(node, address.label).num_rows:
            for inner, dataset in _datasets_in(node):
                planned = _output_for(dataset, Address(file, f"{name}/{inner}"), selection)
                planned.is_pandas, planned.is_joined = True, bool(_FRAME_ROWS.fullmatch(inner))
                if not planned.is_joined:  # column names and categories
                    planned.meaning["values"] = _text_of(dataset[()])
                yield f"{name}/{inner}", planned


def _output_for(dataset: h5py.Dataset, address: Address, selection: Selection) -> Output:
    try:
        stored = describe(dataset, address)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error} To leave it out, list the others with --keys.") from None
    if dataset.is_virtual or dataset.external:
        readers_for(dataset, stored)  # raises if a source is missing
    attrs, shape, label = dataset.attrs, dataset.shape, address.label
    meaning = {name: _text_of(attrs[name]) for name in attrs if _DECISIVE.fullmatch(name)}
    if selection.stack:
        return Output((1, *shape), dataset.dtype, None, True, meaning, label)
    if not shape:
        meaning["value"] = _text_of(dataset[()])
        return Output((), dataset.dtype, 0, False, meaning, label)
    axis = selection.axis if len(shape) > 1 else 0
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{label} has shape {shape}, so --axis cannot be {axis}.")
    axis %= len(shape)
    return Output(axis_first(shape, axis), dataset.dtype, axis, True, meaning, label)


def _text_of(values: Any) -> str:
    return repr([np.asarray(each).tolist() for each in np.ravel(values)])


def _expanded(root: h5py.File, names: list[str]) -> Iterator[str]:
    """A group stands for everything in it."""
    for name in dict.fromkeys(names):
        node = root.get(name)
        if isinstance(node, h5py.Group) and not is_frame(node):
            yield from (inner for inner, _ in walk(node, f"{name}/".lstrip("/")))
        else:
            yield name


def _datasets_in(group: h5py.Group) -> Iterator[tuple[str, h5py.Dataset]]:
    for name, node in walk(group):
        if isinstance(node, h5py.Group):  # a frame's categories are a frame themselves
            yield from ((f"{name}/{inner}", dataset) for inner, dataset in _datasets_in(node))
        else:
            yield name, node


def _merge(outputs: dict[str, Output], found: dict[str, Output], path: str, first: str) -> None:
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
        if old.is_pandas and old.is_joined and old.dtype.hasobject:
            raise TypeError(
                f"{old.label} holds pickled columns, which cannot be merged. Save the frames with "
                "format='table'."
            )
        dtype = common_dtype([old.dtype, new.dtype])
        if (
            dtype is None
            or old.shape[1:] != new.shape[1:]
            or (old.is_pandas and old.dtype != new.dtype)
        ):
            raise ValueError(
                f"{old.label} has rows of {old.dtype} {old.shape[1:]} and {new.label} of "
                f"{new.dtype} {new.shape[1:]}, so they cannot be merged. Leave it out with --keys."
            )
        if odd := sorted(name for name, _ in old.meaning.items() ^ new.meaning.items()):
            raise ValueError(
                f"{old.label} and {new.label} differ in their {odd[0]}, and merged data can "
                "have only one. Repack the files one by one, leave it out with --keys, or if each "
                "file is one sample, pass --stack."
            )
        old.dtype = dtype
        if old.is_joined:
            old.shape = (old.shape[0] + new.shape[0], *old.shape[1:])
