"""Dimension scales, by which netCDF and xarray know each axis by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import h5py

from keras_h5seq.formats.netcdf import NO_VARIABLE
from keras_h5seq.index.tree import Tree
from keras_h5seq.io.h5py_files import HDF5_ERRORS

_STACKED = "sample"


def dimensions_of(tree: Tree, names: list[str], axis: int | None) -> tuple[list[str], list[str]]:
    """The scales along which these datasets are joined, and what each file merely repeats.

    The second are the other scales, and those of `names` that have only such dimensions. With no
    `axis`, each file is one sample, and no scale is joined.
    """
    axes = {
        name: dict(_scales_of(node))
        for name in names
        if isinstance(node := tree.get(name), h5py.Dataset)
    }
    data = {name: scales for name, scales in axes.items() if scales}
    if not data:
        return [], []
    # Samples run along the dimension that the variable with the most axes has there.
    rank = max(tree.get(name).ndim for name in data)
    along = {
        scales.get(axis % rank)
        for name, scales in data.items()
        if axis is not None and tree.get(name).ndim == rank
    }
    every = list(dict.fromkeys(scale for scales in data.values() for scale in scales.values()))
    static = [
        name for name, scales in data.items() if axis is not None and not along & {*scales.values()}
    ]
    is_whole = all(len(data[name]) == tree.get(name).ndim for name in static) and None not in along
    return [s for s in every if s in along], [
        s for s in every if s not in along
    ] + static * is_whole


def attach(source: h5py.File, target: h5py.File, outputs: Mapping[str, Any]) -> None:
    """Tie the datasets of `target` to their scales, as those of `source` are tied."""
    for key, planned in outputs.items():
        scales, dataset = dict(_scales_of(source[key])), target[key]
        if not scales:
            continue
        axes = list(range(source[key].ndim))
        axes = [-1, *axes] if planned.axis is None else [axes.pop(planned.axis), *axes]
        if planned.axis is None:
            scales[-1] = _STACKED
            if _STACKED not in target:
                mark = f"{NO_VARIABLE}."
                target.create_dataset(_STACKED, planned.shape[:1], "f4").make_scale(mark)
        for new, old in enumerate(axes):
            scale = target.get(scales[old]) if old in scales else None
            if scale is not None and scale.is_scale and scale.shape == planned.shape[new : new + 1]:
                dataset.dims[new].attach_scale(scale)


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
