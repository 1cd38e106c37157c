"""Checking that arrays have the same samples in the same rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.tracing import own_pieces
from keras_h5seq.array.views.patches import Patches
from keras_h5seq.opening.pairing import require_paired, require_same_files_left_out
from keras_h5seq.rows import Array, Rows

_ARRAYS_COMPARED = 4


def require_lined_up(named: Sequence[tuple[str, Lazy | Array]]) -> None:
    """Raise unless the arrays, lazy or in memory, line up. Each comes with its name in messages."""
    lazies = [(name, array) for name, array in named if isinstance(array, Lazy)]
    pairs = list(_pairs([(name, lazy) for name, lazy in lazies if _may_be_out_of_line(lazy)]))
    for names, one, other in pairs:
        for patches, other_patches in itertools.product(_own_patches(one), _own_patches(other)):
            _require_same_patches(names, patches, other_patches)
        if one.catalog and other.catalog:
            require_same_files_left_out(names, one.catalog, other.catalog)
    _require_same_length(named, has_pieces=any(own_pieces(lazy) for _, lazy in lazies))
    for names, one, other in pairs:
        if one.catalog and other.catalog and one.catalog is not other.catalog:
            require_paired(names, one.catalog, other.catalog)


def _may_be_out_of_line(array: Lazy) -> bool:
    """Whether more than its length can be wrong, as it cannot for the rows of one dataset."""
    catalog = array.catalog
    has_parts = catalog and (len(catalog.keys) > 1 or len(catalog.files) > 1 or catalog.left_out)
    return bool(has_parts or _own_patches(array))


def _pairs(named: list[tuple[str, Lazy]]) -> Iterator[tuple[tuple[str, str], Lazy, Lazy]]:
    """Each array with the first few and the few before it. All pairs would grow with the square."""
    for number, (name, array) in enumerate(named):
        first_neighbour = max(_ARRAYS_COMPARED, number - _ARRAYS_COMPARED)
        others = named[: min(number, _ARRAYS_COMPARED)] + named[first_neighbour:number]
        for other_name, other in others:
            yield (other_name, name), other, array


def _require_same_length(named: Sequence[tuple[str, Lazy | Array]], has_pieces: bool) -> None:
    (first_name, first), *others = named
    for name, array in others:
        if array.shape[0] == first.shape[0]:
            continue
        if has_pieces:
            remedy = (
                "Windows line up if each series gives as many. For a series that is one step "
                "longer, take windows one step longer, or give the shorter one pad=(0, 1)."
            )
        else:
            remedy = (
                "If samples lie along another axis, pass H5Array(..., axis=-1); if each "
                "dataset is one sample, pass stack=True."
            )
        raise ValueError(
            f"`{first_name}` and `{name}` must have the same number of rows, but {_label(first)} "
            f"has {first.shape[0]:,} and {_label(array)} has {array.shape[0]:,}. {remedy}"
        )


def _label(array: Lazy | Array) -> str:
    return getattr(array, "label", "the array in memory")


def _own_patches(array: Lazy) -> list[Patches]:
    return [pieces for pieces in own_pieces(array) if isinstance(pieces, Patches)]


def _require_same_patches(names: tuple[str, str], one: Patches, other: Patches) -> None:
    """Raise unless each patch of one array covers the same part of its sample as the other's."""
    rank = min(len(one.size), len(other.size))
    sample_count = 1
    if len(one.grids) > 1 or len(other.grids) > 1:  # samples differ in shape
        sample_count = min(one.base.shape[0], other.base.shape[0])
    samples = np.arange(sample_count)
    shapes = one.shape_of(samples)[:, :rank]
    other_shapes = other.shape_of(samples)[:, :rank]
    is_misplaced = ~_lie_alike(one, shapes, other, other_shapes).all(axis=1)
    if is_misplaced.any():
        sample = int(is_misplaced.argmax())
        shape = tuple(shapes[sample].tolist())
        other_shape = tuple(other_shapes[sample].tolist())
        raise ValueError(
            f"The patches of `{names[0]}` and `{names[1]}` must lie on one another, but "
            f"{one.base.locate(sample)} has size {shape}, with patches of {one.size} every "
            f"{one.stride}, and {other.base.locate(sample)} has size {other_shape}, with patches "
            f"of {other.size} every {other.stride}. Make them alike, with `select` or pad()."
        )


def _lie_alike(one: Patches, shapes: Rows, other: Patches, other_shapes: Rows) -> Array:
    """For each sample and axis, whether the patches of both arrays lie on one another."""
    rank = shapes.shape[1]
    size, stride = np.array([one.size[:rank], one.stride[:rank]])
    other_size, other_stride = np.array([other.size[:rank], other.stride[:rank]])
    # How far a patch can move along each axis.
    travel = shapes - size
    other_travel = other_shapes - other_size
    # Samples may be in the ratio of their patches, as in super-resolution, or differ by a margin
    # that the patches differ by too, as for valid convolutions.
    is_to_scale = shapes * other_size == other_shapes * size
    has_same_margin = (travel == other_travel) & (stride == other_stride)
    has_same_steps = stride * other_travel == other_stride * travel
    lie_alike: Array = (is_to_scale | has_same_margin) & has_same_steps
    return lie_alike
