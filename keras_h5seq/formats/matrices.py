"""Dense and sparse matrices that may be of cells by genes, as in AnnData, 10x and loom files."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from keras_h5seq.formats import dense, sparse
from keras_h5seq.formats.alignment import genes
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.index.dataset import Dataset, Group
from keras_h5seq.index.manifest import ScannedFile


def is_dense_matrix(dataset: Dataset, file: ScannedFile, options: ReadOptions) -> bool:
    return dataset.rank == 2 and not dataset.dtype.names and genes.may_have_genes(dataset.key)


def is_sparse_matrix(group: Group, file: ScannedFile, options: ReadOptions) -> bool:
    if options.fields is not None and genes.axis_of(group.key, file) is None:
        return False  # the fields then name the group's own members
    return sparse.layout_of(group, file) is not None


def read_dense(dataset: Dataset, file: ScannedFile, options: ReadOptions) -> Part:
    return _with_genes(functools.partial(dense.read, dataset, file), dataset.key, file, options)


def read_sparse(group: Group, file: ScannedFile, options: ReadOptions) -> Part:
    return _with_genes(functools.partial(sparse.read, group, file), group.key, file, options)


def _with_genes(
    read: Callable[[ReadOptions], Part], key: str, file: ScannedFile, options: ReadOptions
) -> Part:
    """The matrix that `read` gives. If a sample is a cell, its genes are matched by name."""
    if options.fields is None and not options.alignment.is_needed:
        return read(options)
    gene_axis = genes.axis_of(key, file)
    if gene_axis is None:
        return read(options)
    cell_axis = 1 - gene_axis
    sample_axis = 0 if options.stack else options.axis % 2
    if sample_axis != cell_axis:
        if options.fields is not None:
            raise ValueError(
                f"`fields` picks genes of {key!r} in {file.file.path}, so each sample must be a "
                f"cell. Pass axis={cell_axis}."
            )
        return read(options)
    part = read(dataclasses.replace(options, fields=None))
    readers = []
    for reader in part.readers:
        if options.fields is not None:
            readers.append(genes.picked(reader, key, file, options.fields))
        else:
            readers.append(genes.aligned(reader, key, file, options.alignment, options.ragged))
    return dataclasses.replace(part, readers=readers)
