"""`fields` on a group that has a dataset, or a small group, for each column or variable."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from keras_h5seq.formats import anndata, vaex
from keras_h5seq.formats.dense import stacked
from keras_h5seq.formats.fields import column_dtype, no_such_field
from keras_h5seq.formats.joining import enum_meanings, joined
from keras_h5seq.formats.part import Part, PartReader, ReadOptions
from keras_h5seq.index.dataset import Dataset, Group, label_of
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.tree import Tree
from keras_h5seq.readers.composed import Derived
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array


@dataclasses.dataclass(frozen=True)
class SideBySide:
    """Lays inputs of one shape along a new last axis. A column of shape (n, 1) counts as (n,)."""

    dtype: np.dtype[Any]
    rank: int

    def __call__(self, *inputs: Array) -> Array:
        table = np.empty((*inputs[0].shape[: self.rank], len(inputs)), self.dtype)
        for place, column in enumerate(inputs):
            table[..., place] = column.reshape(table.shape[:-1])
        return table


def applies(group: Group, file: ScannedFile, options: ReadOptions) -> bool:
    return options.fields is not None


def read(group: Group, file: ScannedFile, options: ReadOptions, part_of: PartReader) -> Part:
    """One member of the group, or several side by side. `part_of` reads an ordinary member."""
    return picked(group, options, lambda name: _member(group, name, file, options, part_of))


def picked(
    table: Dataset | Group, options: ReadOptions, column: Callable[[Hashable], Part]
) -> Part:
    """The one column that `fields` names, or several side by side. `column` reads one."""
    if not options.has_field_list:
        return column(options.fields)
    readers = []
    for name in options.field_names:
        part = column(name)
        if part.readers:
            label = label_of(_key_of(table, name), table.origin.path)
            readers.append(joined(part.readers, functools.partial(_row_of, label)))
    rank = len(_common_shape(readers, options.field_names, table.label))
    if not readers:
        return Part([])
    dtype = column_dtype([reader.dtype for reader in readers], table.label)
    side_by_side = Derived(readers, SideBySide(dtype.newbyteorder("="), rank), kept_axes=rank - 1)
    side_by_side.meanings = [
        meaning
        for position, reader in enumerate(readers)
        for meaning in enum_meanings(reader.dtype, (position,))
    ]
    return Part([side_by_side])


def _key_of(table: Dataset | Group, name: Hashable) -> str:
    return f"{table.key}/{name}".lstrip("/")


def _member(
    group: Group, name: Hashable, file: ScannedFile, options: ReadOptions, part_of: PartReader
) -> Part:
    present = file.ask(MetadataQuery.of(members, group.key))
    if name not in present:
        raise no_such_field(name, present, group.label)
    (record,) = file.records([_key_of(group, name)])
    reader = anndata.column(record, group, file) or vaex.column(record, file)
    if reader is None:
        own_options = dataclasses.replace(options, fields=None, column=name, expected_columns=None)
        return part_of(record, file, own_options)
    if options.axis not in (0, -1):
        raise ValueError(
            f"{record.label} is a column, whose rows are the samples. Leave out `axis`."
        )
    if options.stack:
        reader = stacked([reader])
    return Part([reader])


def _common_shape(readers: list[Source], names: list[Hashable], label: str) -> tuple[int, ...]:
    """The shape that all the named members have. Those that have no reader are empty."""
    shapes = [reader.shape for reader in readers]
    shapes += [(0,)] * (len(names) - len(readers))
    distinct = set(shapes)
    if len(distinct) > 1:
        distinct = {shape[:1] if shape[1:] == (1,) else shape for shape in shapes}
    if len(distinct) > 1:
        raise ValueError(
            f"The fields {names} of {label} must have one shape to lie side by "
            f"side, but have {shapes}. Load the odd ones as arrays of their own."
        )
    return distinct.pop()


def members(tree: Tree, key: str) -> list[str]:
    return [link.name for link in tree.links(tree.open(key), key)]


def _row_of(label: str, row: int) -> str:
    return f"row {row:,} of {label}"
