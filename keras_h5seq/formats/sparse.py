"""Sparse matrices as AnnData, 10x Genomics, MATLAB and h5sparse store them in a group."""

from __future__ import annotations

import dataclasses
from typing import Any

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
from keras_h5seq.index.tree import Tree
from keras_h5seq.readers.choose import readers_for
from keras_h5seq.readers.composed import ArraySource, Derived, join
from keras_h5seq.readers.source import Source, files_of
from keras_h5seq.readers.sparse import Sparse
from keras_h5seq.rows import Array


@dataclasses.dataclass(frozen=True)
class SparseLayout:
    """`shape` is as the user sees it, and `axis` the one that is compressed."""

    shape: list[int]
    axis: int
    names: list[str | None]  # of the pointers, the indices and the data


def layout_of(group: Group, file: ScannedFile) -> SparseLayout | None:
    found = file.ask(MetadataQuery.of(sparse_layout, group.key))
    return found and SparseLayout(*found)


def sparse_layout(tree: Tree, key: str) -> list[Any] | None:
    def has(*names: str) -> bool:
        return all(isinstance(tree.get(f"{key}/{name}"), h5py.Dataset) for name in names)

    attrs, usual = tree.get(key).attrs, ["indptr", "indices", "data"]
    if "MATLAB_sparse" in attrs and has("jc"):
        # With its axes reversed, as HDF5 shows MATLAB's dense arrays. Zeros have only pointers.
        shape = [len(tree.get(f"{key}/jc")) - 1, int(attrs["MATLAB_sparse"])]
        return [shape, 0, ["jc", "ir", "data"] if has("ir", "data") else ["jc", None, None]]
    if not has(*usual):
        return None
    kind = attrs.get("encoding-type", attrs.get("h5sparse_format", ""))
    kind = (kind.decode() if isinstance(kind, bytes) else str(kind))[:3]
    shape = attrs.get("shape", attrs.get("h5sparse_shape"))
    stored = tree.get(f"{key}/shape") if has("shape") else None
    if kind in ("csr", "csc") and np.shape(shape) == (2,):
        return [np.asarray(shape).astype(int).tolist(), int(kind == "csc"), usual]
    if stored is not None and stored.shape == (2,) and not (stored.is_virtual or stored.external):
        if has("barcodes"):  # 10x: features by cells, compressed by cell
            return [stored[()].astype(int).tolist()[::-1], 0, usual]
        shape, count = stored[()].astype(int).tolist(), len(tree.get(f"{key}/indptr")) - 1
        if shape.count(count) == 1:
            return [shape, shape.index(count), usual]
    raise TypeError(
        f"{key!r} in {tree.path} is a sparse matrix, but does not say both its shape and which "
        "axis is compressed. Give it the attributes shape and encoding-type ('csr_matrix' or "
        "'csc_matrix'), as AnnData does."
    )


def read(layout: SparseLayout, group: Group, file: ScannedFile, options: ReadOptions) -> Part:
    label, count = group.label, layout.shape[layout.axis]
    machine.require_memory(8 * max(layout.shape), f"One line of {label}", "Check its shape.")

    def flat(name: str | None, dtype: str) -> Source:
        if name is None:
            return ArraySource(np.zeros(0, dtype))
        dataset = file.dataset(f"{group.key}/{name}")
        if len(dataset.shape) != 1:
            raise ValueError(f"{dataset.label} must have one axis, as part of a sparse matrix.")
        return join(readers_for(dataset), dataset.dtype)

    starts, indices, data = map(flat, layout.names, ("i8", "i8", "f8"))
    if data.dtype.names == ("real", "imag"):
        data = Derived([data], _complex)
    is_sound = starts.shape[0] == count + 1 and min(layout.shape) >= 0
    if (
        not is_sound
        or {starts.dtype.kind, indices.dtype.kind} - set("iu")
        or data.dtype.kind not in "biufc"
    ):
        raise ValueError(
            f"The sparse matrix {label} of shape {tuple(layout.shape)} needs {count + 1:,} integer "
            f"pointers, integer indices and numbers, but has {starts.shape[0]:,} of "
            f"{starts.dtype}, {indices.dtype} and {data.dtype}. Write it again."
        )
    pointers = whole(starts).astype(np.int64)
    require_ascending(
        pointers, min(indices.shape[0], data.shape[0]), f"The pointers of the sparse matrix {label}"
    )

    width = layout.shape[1 - layout.axis]
    cache_config = options.cache_config.then(group.origin.key, group.key)
    files = tuple(dict.fromkeys([group.origin, *files_of([starts, indices, data])]))
    matrix: Source
    if sample_axis(tuple(layout.shape), 0, 2, options.axis, label) == layout.axis:
        indices, data = (
            DecodedCopy(each, cache_config.then(name), files, label) if is_costly(each) else each
            for name, each in (("indices", indices), ("data", data))
        )
        matrix = Sparse(pointers, indices, data, width, label)
    else:
        stored = Sparse(pointers, indices, data, width, label)
        matrix = TransposedCopy(stored, cache_config.path_for(files))
    matrix.files = files
    return Part([stacked([matrix]) if options.stack else matrix])


def require_ascending(offsets: Array, end: int, what: str) -> None:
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
