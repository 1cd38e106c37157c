"""MATLAB's empty arrays and objects, whose datasets hold something else than their values."""

from __future__ import annotations

import numpy as np

from keras_h5seq.index.dataset import Dataset, Group
from keras_h5seq.readers.choose import readers_for
from keras_h5seq.readers.composed import Constant

_DTYPES = {
    **{"double": "f8", "single": "f4", "logical": "u1", "char": "u2"},
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_CONTAINERS = ("cell", "struct", "canonical empty")


def refuse_objects(record: Dataset | Group) -> None:
    kind = record.attrs.get("MATLAB_class")
    is_known = not isinstance(kind, str) or kind in _DTYPES or kind in _CONTAINERS
    if "MATLAB_object_decode" in record.attrs or not is_known:
        raise TypeError(
            f"{record.label} is a MATLAB {kind!r:.40} object, of which the file shows only a "
            "handle. Save its values in MATLAB, as with double(), char() or table2array()."
        )


def is_empty(dataset: Dataset) -> bool:
    return bool(np.any(dataset.attrs.get("MATLAB_empty", 0)))


def empty_array(dataset: Dataset) -> Constant:
    """The dataset holds its dimensions. They come out reversed, as those of any other array."""
    sizes = np.zeros(0)
    if dataset.rank == 1 and 0 < dataset.shape[0] <= 32 and dataset.dtype.kind in "iu":
        sizes = readers_for(dataset)[0][np.arange(dataset.shape[0])]
    if sizes.all():
        raise ValueError(
            f"{dataset.label} is marked as empty, but has no empty axis. Save it again."
        )
    dtype = np.dtype(_DTYPES.get(str(dataset.attrs.get("MATLAB_class")), "f8"))
    return Constant(tuple(sizes[::-1].tolist()), dtype)
