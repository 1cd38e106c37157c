"""Named dimensions and their coordinates, as netCDF and HDF5's dimension scales have them."""

from __future__ import annotations

from typing import Any

import h5py
import numpy as np

from keras_h5seq.formats.alignment.axes import (
    Alignment,
    AxisLabels,
    order_like,
    reordered,
    transposed,
)
from keras_h5seq.formats.netcdf import is_bare_dimension
from keras_h5seq.index.dataset import Dataset
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.tree import Tree
from keras_h5seq.io.cache_paths import digest_of
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.names import decoded
from keras_h5seq.readers.source import Source


def axis_order(dataset: Dataset, file: ScannedFile, alignment: Alignment) -> list[int]:
    """For each axis of the first variable, the axis of this one that has the same name."""
    as_stored = list(range(len(dataset.shape)))
    names = [name for name, _ in _dimensions(dataset, file, alignment)]
    if not names or "" in names or len(set(names)) < len(names):
        return as_stored
    first, owner = alignment.dimensions = alignment.dimensions or (names, dataset.label)
    if set(first) == set(names):
        return [*map(names.index, first), *as_stored[len(names) :]]
    if len(first) == len(names) and any(
        first.index(n) != names.index(n) for n in set(first) & set(names)
    ):
        raise ValueError(
            f"{owner} has the dimensions {first}, but {dataset.label} has {names}, so they cannot "
            "be lined up by name. Load them as arrays of their own, and transpose() one."
        )
    return as_stored


def with_axes_in(order: list[int], source: Source, axis: int) -> Source:
    """`source`, which has the stored `axis` first, with its other axes in that order."""
    stored, wanted = ([axis, *(n for n in each if n != axis)] for each in (sorted(order), order))
    if wanted == stored:
        return source
    return transposed(source, [*map(stored.index, wanted), *range(len(order), len(source.shape))])


def with_coordinates_aligned(
    source: Source, dataset: Dataset, file: ScannedFile, alignment: Alignment, axes: list[int]
) -> Source:
    """`axes` holds the stored axis behind each axis of a sample of `source`."""
    for stored, (name, digests) in enumerate(_dimensions(dataset, file, alignment)):
        if digests:
            own = AxisLabels(
                digests, dataset.label, file, MetadataQuery.of(coordinates, dataset.key, stored)
            )
            first = alignment.first_labels(name, own)
            # Other values, as in tiles of another region, are joined as they are.
            is_reordered = (
                stored in axes and first.digests[1] == digests[1] and first.digests != digests
            )
            if is_reordered and (order := order_like(first, own)) is not None:
                source = reordered(source, 1 + axes.index(stored), order)
    return source


def _dimensions(dataset: Dataset, file: ScannedFile, alignment: Alignment) -> list[Any]:
    is_named = alignment.is_needed and "DIMENSION_LIST" in dataset.attrs
    return file.ask(MetadataQuery.of(dimensions, dataset.key)) if is_named else []


def dimensions(tree: Tree, key: str) -> list[Any]:
    """For each axis: its name, and the digests of any coordinates, as `AxisLabels` has them."""
    found = []
    for axis, scale in enumerate(scales_of(tree.get(key))):
        values = coordinates(tree, key, axis)
        name = "" if scale is None else str(scale.name).rpartition("/")[2]
        found.append([name, values and [digest_of(values), digest_of(sorted(values))]])
    return found


def coordinates(tree: Tree, key: str, axis: int) -> list[Any]:
    scale = scales_of(tree.get(key))[axis]
    if scale is None or scale.ndim != 1 or is_bare_dimension(scale.attrs.get("NAME")):
        return []
    values = scale[()]
    if values.dtype.kind in "OS":
        return [decoded(each) if isinstance(each, bytes) else str(each) for each in values]
    if values.dtype.kind not in "iuf":
        return []
    # One file may have saved in single precision what another has in double, and 0 as -0.
    rounded = values.astype(np.float32)
    numbers: list[Any] = ((rounded if len(set(rounded)) == len(values) else values) + 0.0).tolist()
    return numbers


def scales_of(dataset: h5py.Dataset) -> list[Any]:
    """The first dimension scale of each axis, or None."""
    try:
        scales = [
            dataset.file[each[0]] if len(each) else None for each in dataset.attrs["DIMENSION_LIST"]
        ]
    except HDF5_ERRORS:  # none, or references that a copy has left dangling
        return [None] * dataset.ndim
    return [
        e if isinstance(e, h5py.Dataset) and not (e.is_virtual or e.external) else None
        for e in scales
    ]
