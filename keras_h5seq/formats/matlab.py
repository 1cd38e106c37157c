"""MATLAB's empty arrays and objects, whose datasets hold something else than their values."""

from __future__ import annotations

import numpy as np

from keras_h5seq.formats.dense import sample_axis
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.index.dataset import Dataset, Group, axis_first, holds_references
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.readers.composed import Constant
from keras_h5seq.readers.layouts import readers_for

_DTYPES = {
    **{"double": "f8", "single": "f4", "logical": "u1", "char": "u2"},
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_CONTAINERS = ("cell", "struct", "canonical empty")


def is_object(record: Dataset | Group, file: ScannedFile, options: ReadOptions) -> bool:
    """Whether this is an instance of a MATLAB class, such as a table or a string."""
    if "MATLAB_object_decode" in record.attrs:
        return True
    kind = record.attrs.get("MATLAB_class")
    return isinstance(kind, str) and kind not in _DTYPES and kind not in _CONTAINERS


def refuse_object(record: Dataset | Group, file: ScannedFile, options: ReadOptions) -> Part:
    kind = record.attrs.get("MATLAB_class")
    raise TypeError(
        f"{record.label} is a MATLAB {kind!r:.40} object, of which the file shows only a "
        "handle. Save its values in MATLAB, as with double(), char() or table2array()."
    )


def is_empty(dataset: Dataset, file: ScannedFile, options: ReadOptions) -> bool:
    is_marked = bool(np.any(dataset.attrs.get("MATLAB_empty", 0)))
    return is_marked and not holds_references(dataset.dtype)


def read_empty(dataset: Dataset, file: ScannedFile, options: ReadOptions) -> Part:
    shape = _shape_of_empty(dataset)
    dtype = np.dtype(_DTYPES.get(str(dataset.attrs.get("MATLAB_class")), "f8"))
    axis = sample_axis(shape, 0, len(shape), options.axis, dataset.label)
    if options.stack:
        return Part([Constant((1, *shape), dtype)])
    shape = axis_first(shape, axis)
    if 0 in shape[1:]:
        return Part([])
    return Part([Constant(shape, dtype)])


def _shape_of_empty(dataset: Dataset) -> tuple[int, ...]:
    """The shape that an empty array's dataset holds, reversed as that of any MATLAB array is."""
    sizes = np.zeros(0)
    if dataset.rank == 1 and 0 < dataset.shape[0] <= 32 and dataset.dtype.kind in "iu":
        sizes = readers_for(dataset)[0][np.arange(dataset.shape[0])]
    if sizes.all():
        raise ValueError(
            f"{dataset.label} is marked as empty, but has no empty axis. Save it again."
        )
    return tuple(sizes[::-1].tolist())
