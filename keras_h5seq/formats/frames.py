"""The rows of a pandas frame."""

from __future__ import annotations

from collections.abc import Hashable

from keras_h5seq.formats.dense import stacked
from keras_h5seq.formats.fields import Columns, Piece, column_dtype, no_such_field
from keras_h5seq.formats.pandas import KINDS, Frame, FrameBlock, canonical, describe_frame
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.index.dataset import Group
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.names import listing
from keras_h5seq.readers.composed import Derived, join
from keras_h5seq.readers.layouts import readers_for
from keras_h5seq.readers.source import Source


def is_frame(group: Group) -> bool:
    return str(group.attrs.get("pandas_type")) in KINDS


def applies(group: Group, file: ScannedFile, options: ReadOptions) -> bool:
    return is_frame(group)


def read(group: Group, file: ScannedFile, options: ReadOptions) -> Part:
    label = group.label
    if options.axis != 0:
        raise ValueError(
            f"{label} is a pandas frame, whose rows are the samples. Leave out `axis`."
        )
    frame = describe_frame(file.group(group.key), label)
    if frame.num_rows == 0 and not options.stack:
        return Part([])
    wanted, is_single = _wanted_columns(frame, label, options.fields, options.expected_columns)
    picks = _picks_by_block(frame, wanted, label)

    used_fields = {block.field.names[0] for block in picks if block.field.names} or None
    inputs: dict[str, Source] = {}  # by the name of their dataset
    pieces = []
    dtypes = []
    for block, (picked, placed) in picks.items():
        if block.dataset not in inputs:
            dataset = file.dataset(f"{group.key}/{block.dataset}")
            readers = readers_for(dataset, block.axis, used_fields)
            inputs[block.dataset] = join(readers, dataset.dtype)
        source = list(inputs).index(block.dataset)
        pieces.append(Piece(source, block.field, _compact(picked), _compact(placed), block.convert))
        dtypes.append(block.dtype_from(inputs[block.dataset].dtype))
    if any(reader.shape[0] != frame.num_rows for reader in inputs.values()):
        raise ValueError(f"The columns of {label} differ in length. Save the frame again.")

    columns = Columns(tuple(pieces), len(wanted), column_dtype(dtypes, label), is_single=is_single)
    table: Source = Derived(list(inputs.values()), columns)
    if options.stack:
        table = stacked([table])
    if options.fields is None and not frame.is_series:
        return Part([table], columns=wanted)
    return Part([table])


def _picks_by_block(
    frame: Frame, wanted: list[Hashable], label: str
) -> dict[FrameBlock, tuple[list[int], list[int]]]:
    """For each block that has wanted columns: their positions in it, and in the result."""
    by_label = {column.label: column for column in frame.columns}
    picks: dict[FrameBlock, tuple[list[int], list[int]]] = {}
    for position_in_result, name in enumerate(wanted):
        if name not in by_label:
            raise no_such_field(name, frame.labels, label)
        column = by_label[name]
        if column.block.is_pickled:
            raise TypeError(
                f"The column {name!r} of {label} holds pickled Python objects, and loading them "
                "could run code from the file. Leave it out with `fields`, or save the frame with "
                "format='table', which stores strings plainly."
            )
        picked, placed = picks.setdefault(column.block, ([], []))
        picked.append(column.position)
        placed.append(position_in_result)
    return picks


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
        if frame.is_series:
            return frame.labels, True
        return expected or frame.labels, False
    has_tuples = any(isinstance(name, tuple) for name in frame.labels)
    if isinstance(fields, list) or (isinstance(fields, tuple) and not has_tuples):
        return list(map(canonical, fields)), False
    return [canonical(fields)], True


def _compact(positions: list[int]) -> list[int] | slice:
    """A slice if the positions follow one another, since NumPy copies that faster."""
    start = positions[0]
    stop = start + len(positions)
    if positions == list(range(start, stop)):
        return slice(start, stop)
    return positions
