"""`fields` on a group that has a dataset, or a small group, for each column or variable."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_h5seq.formats import anndata, vaex
from keras_h5seq.formats.dense import stacked
from keras_h5seq.formats.fields import column_dtype, no_such_field
from keras_h5seq.formats.joining import enum_meanings, joined
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.index.dataset import Group
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.tree import Tree
from keras_h5seq.readers.composed import Derived
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array


@dataclasses.dataclass(frozen=True)
class SideBySide:
    """Inputs of one shape, on a new last axis. A column of shape (n, 1) counts as (n,)."""

    dtype: np.dtype[Any]
    rank: int

    def __call__(self, *inputs: Array) -> Array:
        table = np.empty((*inputs[0].shape[: self.rank], len(inputs)), self.dtype)
        for place, column in enumerate(inputs):
            table[..., place] = column.reshape(table.shape[:-1])
        return table


def read(
    group: Group, file: ScannedFile, options: ReadOptions, part_of: Callable[..., Part]
) -> Part:
    present = file.ask(MetadataQuery.of(members, group.key))
    is_list, readers, is_packed = isinstance(options.fields, list | tuple), list[Source](), False
    for name in options.field_names:
        if name not in present:
            raise no_such_field(name, present, group.label)
        (record,) = file.records([f"{group.key}/{name}".lstrip("/")])
        if reader := anndata.column(record, group, file) or vaex.column(record, file):
            if options.axis not in (0, -1):
                raise ValueError(
                    f"{record.label} is a column, whose rows are the samples. Leave out `axis`."
                )
            part = Part([stacked([reader]) if options.stack else reader])
        else:
            part = part_of(record, file, dataclasses.replace(options, fields=None, column=name))
        if not is_list:
            return part
        is_packed |= part.is_packed
        if part.readers:
            readers.append(joined(part.readers, functools.partial(_row_of, record.label)))
    shapes = [each.shape for each in readers] + [(0,)] * (len(options.field_names) - len(readers))
    distinct = {
        shape[:1] if shape[1:] == (1,) and len(set(shapes)) > 1 else shape for shape in shapes
    }
    if len(distinct) > 1:
        raise ValueError(
            f"The fields {options.field_names} of {group.label} must have one shape to lie side by "
            f"side, but have {shapes}. Load the odd ones as arrays of their own."
        )
    if not readers:
        return Part([])
    rank, dtype = len(distinct.pop()), column_dtype([each.dtype for each in readers], group.label)
    table = Derived(readers, SideBySide(dtype.newbyteorder("="), rank), rank - 1)
    table.meanings = [m for n, each in enumerate(readers) for m in enum_meanings(each.dtype, (n,))]
    return Part([table], is_packed)


def members(tree: Tree, key: str) -> list[str]:
    return [link.name for link in tree.links(tree.open(key), key)]


def _row_of(label: str, row: int) -> str:
    return f"row {row:,} of {label}"
