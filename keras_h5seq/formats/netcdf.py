"""netCDF4's dimensions, which HDF5 shows as datasets though they may hold nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from keras_h5seq.index.dataset import Dataset, axis_first
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.tree import Tree
from keras_h5seq.readers.composed import Constant
from keras_h5seq.readers.source import Source

NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable"
_RENAMED = "_nc4_non_coord_"
_DEFAULT_FILLS = {
    **{"i1": -127, "u1": 255, "i2": -32767, "u2": 65535, "i4": -2147483647, "u4": 4294967295},
    **{"i8": -9223372036854775806, "u8": 18446744073709551614},
    **dict.fromkeys(["f4", "f8"], 9.969209968386869e36),
}


def is_scale(attrs: Mapping[str, Any]) -> bool:
    """Whether a dataset is a dimension scale, as netCDF's coordinates are."""
    return str(attrs.get("CLASS")) == "DIMENSION_SCALE"


def default_fill(dtype: np.dtype[Any]) -> Any:
    """What netCDF puts where nothing was written; None for a type that has no such value."""
    return _DEFAULT_FILLS.get(dtype.str[1:])


def is_bare_dimension(name: object) -> bool:
    """Whether a dataset with this attribute NAME is a dimension without a variable."""
    return NO_VARIABLE in str(name)


def hides_variable(dataset: Dataset, file: ScannedFile, options: object) -> bool:
    """Whether this dataset is only a dimension, so that any variable of its name lies elsewhere."""
    return is_bare_dimension(dataset.attrs.get("NAME"))


def variable_behind(dataset: Dataset, file: ScannedFile) -> Dataset:
    """A variable that netCDF has stored under another name, since a dimension has its own."""
    group, slash, name = dataset.key.rpartition("/")
    aside = f"{group}{slash}{_RENAMED}{name}"
    if not file.tree.has_link(aside):
        raise ValueError(
            f"{dataset.label} is a netCDF dimension with no variable, so it holds no values. Name "
            "a variable."
        )
    return file.dataset(aside)


def lacking_steps(dataset: Dataset, file: ScannedFile) -> dict[int, int]:
    """By axis, the steps that a variable is shorter than its unlimited dimension, if any."""
    has_dimensions = "DIMENSION_LIST" in dataset.attrs or is_scale(dataset.attrs)
    if not has_dimensions or not dataset.chunks:
        return {}
    lengths = file.ask(MetadataQuery.of(dimension_lengths, dataset.key))
    pairs = enumerate(zip(lengths, dataset.extent, strict=True))
    return {axis: full - own for axis, (full, own) in pairs if full > own}


def filling(dataset: Dataset, lacking: dict[int, int], axis: int) -> list[Source]:
    """A source of the fill value for the rows that a variable lacks, as netCDF gives them."""
    if not lacking:
        return []
    fill = dataset.attrs.get("_FillValue", default_fill(dataset.dtype))
    if list(lacking) != [axis] or dataset.dtype.kind not in "iuf" or fill is None:
        raise ValueError(
            f"{dataset.label} was written only in part: it is shorter than its unlimited dimension "
            f"along axis {next(iter(lacking))}. Fill the rest in the program that made it."
        )
    shape = (lacking[axis], *axis_first(dataset.shape, axis)[1:])
    return [Constant(shape, dataset.dtype, np.ravel(fill)[0])]


def dimension_lengths(tree: Tree, key: str) -> list[int]:
    """The length of each of a variable's dimensions."""
    dataset = tree.get(key)
    lengths = list(dataset.shape)
    for axis, limit in enumerate(dataset.maxshape):
        if limit is None:  # an unlimited dimension is as long as the longest variable that has it
            for scale in _scales_along(dataset, axis):
                lengths[axis] = max([lengths[axis], *_lengths_of_variables(scale)])
    return lengths


def _scales_along(dataset: h5py.Dataset, axis: int) -> list[h5py.Dataset]:
    if not dataset.is_scale:
        return [dataset.file[reference] for reference in dataset.attrs["DIMENSION_LIST"][axis]]
    if axis == 0:
        return [dataset]
    return []


def _lengths_of_variables(scale: h5py.Dataset) -> list[int]:
    """The length of each variable along this dimension. Empty unless netCDF wrote the scale."""
    root = scale.file
    if "_Netcdf4Dimid" not in scale.attrs and "_NCProperties" not in root.attrs:
        return []
    uses = [(root[reference], axis) for reference, axis in scale.attrs.get("REFERENCE_LIST", ())]
    if not is_bare_dimension(scale.attrs.get("NAME")):
        uses.append((scale, 0))
    return [variable.shape[axis] for variable, axis in uses if isinstance(variable, h5py.Dataset)]
