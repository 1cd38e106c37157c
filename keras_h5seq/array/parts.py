"""The rows that one dataset or one pandas frame adds: `fields`, `unpack`, `axis` and `stack`."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import h5py
import numpy as np

from keras_h5seq.array import packing
from keras_h5seq.array.fields import (
    Columns,
    Field,
    Piece,
    column_dtype,
    find_field,
    no_such_field,
    record_columns,
)
from keras_h5seq.array.frames import Block, Frame, describe_frame
from keras_h5seq.array.names import listing
from keras_h5seq.array.request import Request
from keras_h5seq.storage.choose import readers_for
from keras_h5seq.storage.composed import Derived, as_one_row, join, through
from keras_h5seq.storage.files import file_of
from keras_h5seq.storage.guard import Zone
from keras_h5seq.storage.reader import Reader
from keras_h5seq.storage.stored import Address, Stored, describe


@dataclasses.dataclass(frozen=True)
class Part:
    """Rows to be joined to others. `columns` holds a frame's labels, if all were asked for."""

    reader: Reader
    zones: list[Zone]
    is_packed: bool = False
    columns: list[Hashable] | None = None

    def stacked(self) -> Part:
        files = tuple(file for _, files in self.zones for file in files)
        return dataclasses.replace(self, reader=as_one_row(self.reader), zones=[(1, files)])


def dataset_part(dataset: h5py.Dataset, address: Address, request: Request) -> Part | None:
    """None if the dataset has no rows."""
    stored, label = describe(dataset, address), address.label
    if stored.rank == 0 and not request.stack:
        raise ValueError(
            f"{label} is a scalar, so it has no rows. If each file or group holds one sample, "
            "pass stack=True; otherwise name another dataset."
        )
    if stored.shape == (0,) and not request.stack:  # an empty shard, whatever its type
        return None
    is_list = isinstance(request.fields, list | tuple)
    names = request.fields if isinstance(request.fields, list | tuple) else [request.fields]
    fields = [] if request.fields is None else [find_field(stored.dtype, n, label) for n in names]
    columns = record_columns(fields, stored.dtype, len(stored.shape), label) if is_list else None
    axis = _sample_axis(stored, columns or (fields[0] if fields else Field()), request.axis)
    if stored.shape[axis] == 0 and not request.stack:
        return None

    reader, zones = _read(dataset, stored, axis, fields)
    if columns:
        reader = Derived([reader], columns)
    elif fields:
        reader = through(reader, fields[0])
    if request.unpack and (unpack := packing.unpacking(dataset, reader.dtype, label)):
        reader = Derived([reader], unpack)
    part = Part(reader, zones, request.unpack is None and packing.is_packed(dataset))
    return part.stacked() if request.stack and stored.rank else part


def frame_part(
    group: h5py.Group, address: Address, request: Request, expected: list[Hashable] | None
) -> Part | None:
    """None if the frame has no rows. `expected` holds the columns of the frames before it."""
    label = address.label
    if request.axis != 0:
        raise ValueError(
            f"{label} is a pandas frame, whose rows are the samples. Leave out `axis`."
        )
    frame = describe_frame(group, label)
    if frame.num_rows == 0 and not request.stack:
        return None
    wanted, is_single = _wanted_columns(frame, label, request.fields, expected)

    places = {name: (block, position) for name, block, position in frame.columns}
    picks: dict[Block, tuple[list[int], list[int]]] = {}
    for target, name in enumerate(wanted):
        if name not in places:
            raise no_such_field(name, frame.labels, label)
        block, position = places[name]
        if block.is_pickled:
            raise TypeError(
                f"The column {name!r} of {label} holds pickled Python objects, and loading them "
                "could run code from the file. Leave it out with `fields`, or save the frame with "
                "format='table', which stores strings plainly."
            )
        picked, placed = picks.setdefault(block, ([], []))
        picked.append(position)
        placed.append(target)

    inputs: dict[str, Reader] = {}
    pieces, dtypes = [], []
    for block, (picked, placed) in picks.items():
        if block.dataset not in inputs:
            dataset = group[block.dataset]
            used = [other.field for other in picks if other.field.names]
            stored = describe(dataset, Address(address.file, f"{address.key}/{block.dataset}"))
            inputs[block.dataset] = _read(dataset, stored, block.axis, used)[0]
        source = list(inputs).index(block.dataset)
        pieces.append(Piece(source, block.field, _compact(picked), _compact(placed), block.convert))
        dtypes.append(block.dtype_from(inputs[block.dataset].dtype))
    if any(reader.shape[0] != frame.num_rows for reader in inputs.values()):
        raise ValueError(f"The columns of {label} differ in length. Save the frame again.")

    columns = Columns(tuple(pieces), len(wanted), column_dtype(dtypes, label), 1, is_single)
    reader = Derived(list(inputs.values()), columns)
    is_whole = request.fields is None and not frame.is_series
    part = Part(
        reader,
        [(frame.num_rows, (file_of(group, request.locking),))],
        columns=wanted if is_whole else None,
    )
    return part.stacked() if request.stack else part


def _read(
    dataset: h5py.Dataset, stored: Stored, axis: int, fields: list[Field]
) -> tuple[Reader, list[Zone]]:
    readers = readers_for(dataset, stored, axis, {field.names[0] for field in fields} or None)
    zones = [(reader.shape[0], (stored.file, *reader.files)) for reader in readers]
    return join(readers, stored.dtype), zones


def _sample_axis(stored: Stored, pick: Columns | Field, axis: int) -> int:
    """`axis` counts among the axes left by `fields`, but must be one of the dataset's own."""
    if axis == 0:
        return 0
    ndim = pick(np.empty((0, *stored.shape[1:]), stored.dtype)).ndim
    if not -ndim <= axis < ndim or axis % ndim >= stored.rank:
        raise ValueError(
            f"`axis` must be one of the {stored.rank} axes of {stored.label}, which has shape "
            f"{stored.shape[: stored.rank]}, but got {axis}. Pass the axis that counts samples."
        )
    return axis % ndim


def _wanted_columns(
    frame: Frame, label: str, fields: Hashable | list[Hashable], expected: list[Hashable] | None
) -> tuple[list[Hashable], bool]:
    """The labels to read, and whether they make a 1-D result."""
    if fields is None:
        if expected and not frame.is_series and set(expected) != set(frame.labels):
            raise ValueError(
                f"Frames that are joined must have the same columns, but {label} has "
                f"{listing(frame.labels)} and the first has {listing(expected)}. Name those to "
                "read with `fields`."
            )
        if not frame.labels:
            raise ValueError(f"{label} is an empty pandas frame. Leave it out.")
        return (frame.labels if frame.is_series else expected or frame.labels), frame.is_series
    has_tuples = any(isinstance(name, tuple) for name in frame.labels)
    if isinstance(fields, list) or (isinstance(fields, tuple) and not has_tuples):
        return list(fields), False
    return [fields], True


def _compact(positions: list[int]) -> list[int] | slice:
    """A slice if the positions follow one another, since NumPy copies that faster."""
    run = range(positions[0], positions[0] + len(positions))
    return slice(run.start, run.stop) if positions == list(run) else positions
