"""Dimension scales, by which netCDF and xarray know each axis by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import h5py

from keras_h5seq.formats.netcdf import NO_VARIABLE
from keras_h5seq.index.tree import Tree
from keras_h5seq.io.h5py_files import HDF5_ERRORS

# The dimension that --stack adds.
_STACKED = "sample"


def dimensions_of(tree: Tree, names: list[str], axis: int | None) -> tuple[list[str], list[str]]:
    """The scales along which these datasets are joined, and what each file merely repeats.

    The second list has the other scales, and those of `names` that have only such dimensions. With
    no `axis`, each file is one sample, and no scale is joined.
    """
    variables = {}  # by name: the scale of each axis that has one
    ranks = {}
    for name in names:
        node = tree.get(name)
        if isinstance(node, h5py.Dataset) and (scales := dict(_scales_of(node))):
            variables[name] = scales
            ranks[name] = node.ndim
    used = [scale for scales in variables.values() for scale in scales.values()]
    all_scales = list(dict.fromkeys(used))
    if axis is None or not variables:
        return [], all_scales

    # Samples run along the dimension that the variables with the most axes have there.
    rank = max(ranks.values())
    along = {scales.get(axis % rank) for name, scales in variables.items() if ranks[name] == rank}
    joined = [scale for scale in all_scales if scale in along]
    repeated = [scale for scale in all_scales if scale not in along]
    static = [name for name, scales in variables.items() if along.isdisjoint(scales.values())]
    # A variable is known to have no samples only if every axis that matters has a name.
    if None not in along and all(len(variables[name]) == ranks[name] for name in static):
        repeated += static
    return joined, repeated


def attach(source: h5py.File, target: h5py.File, outputs: Mapping[str, Any]) -> None:
    """Tie the datasets of `target` to their scales, as those of `source` are tied."""
    for key, planned in outputs.items():
        scales = dict(_scales_of(source[key]))
        if not scales:
            continue
        names = [scales.get(axis) for axis in range(source[key].ndim)]
        if planned.axis is not None:
            names.insert(0, names.pop(planned.axis))
        else:
            names.insert(0, _STACKED)
            if _STACKED not in target:
                dimension = target.create_dataset(_STACKED, planned.shape[:1], "f4")
                dimension.make_scale(f"{NO_VARIABLE}.")
        for axis, name in enumerate(names):
            scale = target.get(name) if name else None
            if scale is not None and scale.is_scale and scale.shape == (planned.shape[axis],):
                target[key].dims[axis].attach_scale(scale)


def _scales_of(dataset: h5py.Dataset) -> Iterator[tuple[int, str]]:
    """Each axis that has a scale, and the name of its first."""
    if "DIMENSION_LIST" not in dataset.attrs:
        return
    try:
        for axis, references in enumerate(dataset.attrs["DIMENSION_LIST"]):
            if len(references) and dataset.file[references[0]].name:
                yield axis, dataset.file[references[0]].name.lstrip("/")
    except HDF5_ERRORS:  # a scale was deleted
        return
