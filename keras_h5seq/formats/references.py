"""Datasets of object references, such as MATLAB's cells and the fields of its struct arrays."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from keras_h5seq import machine
from keras_h5seq.formats.dense import sample_axis, stacked
from keras_h5seq.formats.joining import joined
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.index.dataset import Dataset, holds_references
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.tree import Tree
from keras_h5seq.names import decoded
from keras_h5seq.readers.source import Source


def read(
    dataset: Dataset, file: ScannedFile, options: ReadOptions, part_of: Callable[..., Part]
) -> Part:
    """A vector gives a row for each reference. A table gives rows that are stacks of them."""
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
    for row, target in enumerate(file.records(keys)):
        if not isinstance(target, Dataset) or holds_references(target.dtype):
            raise TypeError(
                f"Row {row:,} of {label} refers to {target.key!r}, which is a group or holds more "
                "references (a struct, a sparse matrix or a nested cell). Name the arrays inside."
            )
        readers += part_of(target, file, dataclasses.replace(options, stack=True, axis=0)).readers

    def name(number: int) -> str:
        return f"reference {number:,} of {label}"

    numbers = np.moveaxis(np.arange(len(keys)).reshape(dataset.shape), axis, 0)
    if readers and max(dataset.shape) < math.prod(dataset.shape):
        lines = numbers.reshape(len(numbers), -1).tolist()
        readers = [
            stacked([joined([readers[n] for n in line], lambda _: f"a reference in {label}")])
            for line in lines
        ]
    return Part([stacked([joined(readers, name)])] if options.stack and readers else readers)


def targets(tree: Tree, key: str) -> list[str | None]:
    """The name of each reference's object. Asking HDF5 would search the file for each."""
    dataset, names = tree.get(key), dict[int, str]()
    if tree.home_of(dataset.id):
        raise ValueError(
            f"{key!r} in {tree.path} is a link to references in another file. Name that file."
        )

    def note(name: bytes, info: Any) -> None:
        if info.type == h5py.h5l.TYPE_HARD:
            names.setdefault(info.u, decoded(name))

    machine.require_memory(100 * dataset.size, f"Following {key!r} in {tree.path}", "Split it up.")
    tree.id.links.visit(note, info=True)
    addresses = np.zeros(dataset.shape, np.uint64)
    if addresses.size:
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, addresses, mtype=h5py.h5t.STD_REF_OBJ)
    return [names.get(address) for address in addresses.ravel().tolist()]
