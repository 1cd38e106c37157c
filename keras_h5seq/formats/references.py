"""Datasets of object references, such as MATLAB's cells and the fields of its struct arrays."""

from __future__ import annotations

import dataclasses
import math

import h5py
import numpy as np

from keras_h5seq import machine
from keras_h5seq.formats.dense import sample_axis, stacked
from keras_h5seq.formats.joining import joined
from keras_h5seq.formats.part import Part, PartReader, ReadOptions
from keras_h5seq.index.dataset import Dataset, holds_references
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.tree import Tree
from keras_h5seq.names import decoded
from keras_h5seq.readers.source import Source


def applies(dataset: Dataset, file: ScannedFile, options: ReadOptions) -> bool:
    return holds_references(dataset.dtype)


def read(dataset: Dataset, file: ScannedFile, options: ReadOptions, part_of: PartReader) -> Part:
    """A vector of references gives a row for each. A table gives rows that are stacks of them."""
    label = dataset.label
    if h5py.check_ref_dtype(dataset.dtype) is not h5py.Reference or dataset.rank == 0:
        raise TypeError(
            f"{label} holds region references, or just one reference, which NumPy cannot hold as "
            "values. Name the datasets they point to."
        )
    axis = sample_axis(dataset.shape, 0, dataset.rank, options.axis, label)
    keys = file.ask(MetadataQuery.of(targets, dataset.key))
    if None in keys:
        raise ValueError(
            f"Row {keys.index(None):,} of {label} is a null or dangling reference: it points to "
            "nothing. Write the file again, or name the datasets that are there."
        )
    readers: list[Source] = []
    as_one_row = dataclasses.replace(options, stack=True, axis=0)
    for row, target in enumerate(file.records(keys)):
        if not isinstance(target, Dataset) or holds_references(target.dtype):
            raise TypeError(
                f"Row {row:,} of {label} refers to {target.key!r}, which is a group or holds more "
                "references (a struct, a sparse matrix or a nested cell). Name the arrays inside."
            )
        readers += part_of(target, file, as_one_row).readers
    if not readers:
        return Part([])
    is_table = max(dataset.shape) < math.prod(dataset.shape)
    if is_table:
        readers = _stacked_by_line(readers, dataset, axis)
    if options.stack:
        rows = joined(readers, lambda number: f"reference {number:,} of {label}")
        return Part([stacked([rows])])
    return Part(readers)


def _stacked_by_line(readers: list[Source], table: Dataset, axis: int) -> list[Source]:
    """One reader for each line of a table of references, given one for each reference."""
    numbers = np.arange(math.prod(table.shape)).reshape(table.shape)
    lines = np.moveaxis(numbers, axis, 0).reshape(table.shape[axis], -1)
    stacks = []
    for line in lines.tolist():
        rows = joined(
            [readers[number] for number in line], lambda _: f"a reference in {table.label}"
        )
        stacks.append(stacked([rows]))
    return stacks


def targets(tree: Tree, key: str) -> list[str | None]:
    """The name of each reference's object. Asking HDF5 would search the whole file for each."""
    dataset = tree.get(key)
    names: dict[int, str] = {}  # by address
    if tree.home_of(dataset.id):
        raise ValueError(
            f"{key!r} in {tree.path} is a link to references in another file. Name that file."
        )

    def note(name: bytes, info: h5py.h5l.LinkInfo) -> None:
        if info.type == h5py.h5l.TYPE_HARD:
            names.setdefault(info.u, decoded(name))

    machine.require_memory(100 * dataset.size, f"Following {key!r} in {tree.path}", "Split it up.")
    tree.id.links.visit(note, info=True)
    addresses = np.zeros(dataset.shape, np.uint64)
    if addresses.size:
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, addresses, mtype=h5py.h5t.STD_REF_OBJ)
    return [names.get(address) for address in addresses.ravel().tolist()]
