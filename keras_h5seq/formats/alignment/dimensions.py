"""Named dimensions and their coordinates, as netCDF and HDF5's dimension scales have them."""

from __future__ import annotations

from typing import Any, NamedTuple

import h5py
import numpy as np

from keras_h5seq.formats.alignment.axes import Alignment, Digests, transposed
from keras_h5seq.formats.netcdf import is_bare_dimension
from keras_h5seq.index.dataset import Dataset
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.tree import Tree, is_own_dataset
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.names import as_text
from keras_h5seq.readers.source import Source


class Dimension(NamedTuple):
    """One axis of a variable. Its name is empty if it has none, and so may its coordinates be.

    Attributes:
        bounds: The lowest coordinate and the highest, if they are numbers.
    """

    name: str
    digests: Digests | None = None
    bounds: tuple[float, float] | None = None


def axis_order(dataset: Dataset, file: ScannedFile, alignment: Alignment) -> list[int]:
    """For each axis of the first variable, the axis of this one that has the same name."""
    as_stored = list(range(len(dataset.shape)))
    names = [dimension.name for dimension in dimensions_of(dataset, file, alignment)]
    if not names or "" in names or len(set(names)) < len(names):
        return as_stored
    alignment.dimensions = alignment.dimensions or (names, dataset.label)
    first_names, first_label = alignment.dimensions
    if set(first_names) == set(names):
        return [*map(names.index, first_names), *as_stored[len(names) :]]
    shared = set(first_names) & set(names)
    has_moved = any(first_names.index(name) != names.index(name) for name in shared)
    if len(first_names) == len(names) and has_moved:
        raise ValueError(
            f"{first_label} has the dimensions {first_names}, but {dataset.label} has {names}, so "
            "they cannot be lined up by name. Load them as arrays of their own, and transpose() "
            "one."
        )
    return as_stored


def with_axes_in(order: list[int], source: Source, axis: int) -> Source:
    """`source`, which has the stored `axis` first, with its other axes in that order."""
    others = [stored for stored in order if stored != axis]
    present = [axis, *sorted(others)]
    wanted = [axis, *others]
    if wanted == present:
        return source
    trailing_axes = range(len(order), len(source.shape))
    return transposed(source, [*map(present.index, wanted), *trailing_axes])


def dimensions_of(dataset: Dataset, file: ScannedFile, alignment: Alignment) -> list[Dimension]:
    """A variable's dimensions; none if there is nothing to line it up with."""
    if not alignment.is_needed:
        return []
    return stored_dimensions(dataset, file)


def stored_dimensions(dataset: Dataset, file: ScannedFile) -> list[Dimension]:
    if "DIMENSION_LIST" not in dataset.attrs:
        return []
    found = file.ask(MetadataQuery.of(dimensions, dataset.key))
    return [
        Dimension(name, digests and Digests(*digests), bounds) for name, digests, bounds in found
    ]


def dimensions(tree: Tree, key: str) -> list[Dimension]:
    """The metadata query for the dimensions of the variable at `key`."""
    found = []
    for axis, scale in enumerate(scales_of(tree.get(key))):
        if scale is None:
            found.append(Dimension(""))
            continue
        name = str(scale.name).rpartition("/")[2]
        values = coordinates(tree, key, axis)
        if not values:
            found.append(Dimension(name))
        elif isinstance(values[0], str):
            found.append(Dimension(name, Digests.of(values)))
        else:
            found.append(Dimension(name, Digests.of(values), (min(values), max(values))))
    return found


def coordinates(tree: Tree, key: str, axis: int) -> list[Any]:
    """The metadata query for a variable's coordinates along one axis; empty if it has none."""
    scale = scales_of(tree.get(key))[axis]
    if scale is None or scale.ndim != 1 or is_bare_dimension(scale.attrs.get("NAME")):
        return []
    values = scale[()]
    if values.dtype.kind in "OS":
        return [str(as_text(value)) for value in values]
    if values.dtype.kind not in "iuf":
        return []
    # One file may have saved in single precision what another has in double.
    rounded = values.astype(np.float32)
    if len(set(rounded)) == len(values):
        values = rounded
    return list((values + 0.0).tolist())  # adding 0 turns -0 into 0


def scales_of(dataset: h5py.Dataset) -> list[h5py.Dataset | None]:
    """The first dimension scale of each axis, or None for an axis that has none."""
    try:
        by_axis = dataset.attrs["DIMENSION_LIST"]
        scales = [
            dataset.file[references[0]] if len(references) else None for references in by_axis
        ]
    except HDF5_ERRORS:  # none, or references that a copy has left dangling
        return [None] * dataset.ndim
    return [scale if is_own_dataset(scale) else None for scale in scales]
