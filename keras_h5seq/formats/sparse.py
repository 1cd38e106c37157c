"""Sparse matrices as AnnData, 10x Genomics, MATLAB and h5sparse store them in a group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import h5py
import numpy as np

from keras_h5seq import machine
from keras_h5seq.cache.decoded_copy import DecodedCopy
from keras_h5seq.cache.policy import is_costly
from keras_h5seq.cache.transposed import TransposedCopy
from keras_h5seq.formats.dense import sample_axis, stacked
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.formats.values import whole
from keras_h5seq.index.dataset import Group
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.tree import Tree, is_own_dataset
from keras_h5seq.names import as_text
from keras_h5seq.readers.composed import ArraySource, Derived, join
from keras_h5seq.readers.layouts import readers_for
from keras_h5seq.readers.source import Source, files_of
from keras_h5seq.readers.sparse import Sparse
from keras_h5seq.rows import Array

_USUAL_NAMES = ("indptr", "indices", "data")


class SparseLayout(NamedTuple):
    """How a sparse matrix is stored.

    Attributes:
        shape: The shape as the user sees it.
        axis: The axis that is compressed.
        names: The datasets of the pointers, the indices and the data. None stands for an empty one.
    """

    shape: list[int]
    axis: int
    names: Sequence[str | None]


def layout_of(group: Group, file: ScannedFile) -> SparseLayout | None:
    """How `group` stores a sparse matrix; None if it stores none."""
    found = file.ask(MetadataQuery.of(sparse_layout, group.key))
    if found is None:
        return None
    return SparseLayout(*found)


def sparse_layout(tree: Tree, key: str) -> SparseLayout | None:
    """The metadata query behind `layout_of`."""

    def has(*names: str) -> bool:
        return all(isinstance(tree.get(f"{key}/{name}"), h5py.Dataset) for name in names)

    attrs = tree.get(key).attrs
    if "MATLAB_sparse" in attrs and has("jc"):
        # With its axes reversed, as HDF5 shows MATLAB's dense arrays.
        shape = [len(tree.get(f"{key}/jc")) - 1, int(attrs["MATLAB_sparse"])]
        if has("ir", "data"):
            return SparseLayout(shape, 0, ("jc", "ir", "data"))
        return SparseLayout(shape, 0, ("jc", None, None))  # a matrix of zeros has only pointers
    if not has(*_USUAL_NAMES):
        return None

    encoding = attrs.get("encoding-type", attrs.get("h5sparse_format", ""))
    kind = str(as_text(encoding))[:3]
    declared_shape = attrs.get("shape", attrs.get("h5sparse_shape"))
    if kind in ("csr", "csc") and np.shape(declared_shape) == (2,):
        shape = np.asarray(declared_shape).astype(int).tolist()
        return SparseLayout(shape, ("csr", "csc").index(kind), _USUAL_NAMES)

    stored = tree.get(f"{key}/shape")
    if is_own_dataset(stored) and stored.shape == (2,):
        shape = stored[()].astype(int).tolist()
        if has("barcodes"):  # 10x: features by cells, compressed by cell
            return SparseLayout(shape[::-1], 0, _USUAL_NAMES)
        line_count = len(tree.get(f"{key}/indptr")) - 1
        if shape.count(line_count) == 1:
            return SparseLayout(shape, shape.index(line_count), _USUAL_NAMES)
    raise TypeError(
        f"{key!r} in {tree.path} is a sparse matrix, but does not say both its shape and which "
        "axis is compressed. Give it the attributes shape and encoding-type ('csr_matrix' or "
        "'csc_matrix'), as AnnData does."
    )


def read(group: Group, file: ScannedFile, options: ReadOptions) -> Part:
    """The dense rows of a group that stores a sparse matrix."""
    layout = layout_of(group, file)
    assert layout is not None
    label = group.label
    machine.require_memory(8 * max(layout.shape), f"One line of {label}", "Check its shape.")
    pointer_source, indices, data = _open_arrays(layout, group, file)
    pointers = whole(pointer_source).astype(np.int64)
    value_count = min(indices.shape[0], data.shape[0])
    require_ascending(pointers, value_count, f"The pointers of the sparse matrix {label}")

    width = layout.shape[1 - layout.axis]
    cache_config = options.cache_config.then(group.origin.key, group.key)
    files = tuple(dict.fromkeys([group.origin, *files_of([pointer_source, indices, data])]))
    matrix: Source
    if sample_axis(tuple(layout.shape), 0, 2, options.axis, label) == layout.axis:
        if is_costly(indices):
            indices = DecodedCopy(indices, cache_config.then("indices"), files, label)
        if is_costly(data):
            data = DecodedCopy(data, cache_config.then("data"), files, label)
        matrix = Sparse(pointers, indices, data, width, label)
    else:
        stored = Sparse(pointers, indices, data, width, label)
        matrix = TransposedCopy(stored, cache_config.path_for(files))
    matrix.files = files
    if options.stack:
        matrix = stacked([matrix])
    return Part([matrix])


def _open_arrays(
    layout: SparseLayout, group: Group, file: ScannedFile
) -> tuple[Source, Source, Source]:
    """The pointers, the indices and the data, checked for their types and lengths."""

    def open_array(name: str | None, dtype_if_empty: str) -> Source:
        if name is None:
            return ArraySource(np.zeros(0, dtype_if_empty))
        dataset = file.dataset(f"{group.key}/{name}")
        if len(dataset.shape) != 1:
            raise ValueError(f"{dataset.label} must have one axis, as part of a sparse matrix.")
        return join(readers_for(dataset), dataset.dtype)

    pointers, indices, data = map(open_array, layout.names, ("i8", "i8", "f8"))
    if data.dtype.names == ("real", "imag"):
        data = Derived([data], _complex)
    pointer_count = layout.shape[layout.axis] + 1
    fits_shape = pointers.shape[0] == pointer_count and min(layout.shape) >= 0
    are_integers = pointers.dtype.kind in "iu" and indices.dtype.kind in "iu"
    if not (fits_shape and are_integers and data.dtype.kind in "biufc"):
        raise ValueError(
            f"The sparse matrix {group.label} of shape {tuple(layout.shape)} needs "
            f"{pointer_count:,} integer pointers, integer indices and numbers, but has "
            f"{pointers.shape[0]:,} of {pointers.dtype}, {indices.dtype} and {data.dtype}. Write "
            "it again."
        )
    return pointers, indices, data


def require_ascending(offsets: Array, end: int, what: str) -> None:
    """Raise unless `offsets` never fall and lie from 0 to `end`. `what` names them."""
    falls = np.flatnonzero(np.diff(offsets, prepend=0, append=end) < 0)
    if len(falls):
        at = min(int(falls[0]), len(offsets) - 1)
        raise ValueError(
            f"{what} must never fall, and must lie from 0 to {end:,}, but number {at:,} (the end "
            f"of row {max(0, at - 1):,}) is {offsets[at]:,}. Check them, and write them again."
        )


def _complex(pairs: Array) -> Array:
    values: Array = pairs["real"] + 1j * pairs["imag"]
    return values
