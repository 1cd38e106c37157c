"""Writing whole rows of numbers. HDF5's gzip is slow and keeps to one core, so we compress them."""

from __future__ import annotations

import functools
from typing import Any

import h5py
import imagecodecs
import numpy as np

from keras_h5seq.array.stats import on_all_cores
from keras_h5seq.rows import Array, ceil_div

# A thread compresses this much at a time, which takes about 3 ms.
_PIECE_BYTES = 2**18


def write_rows(dataset: h5py.Dataset, start: int, rows: Array) -> None:
    """`dataset[start : start + len(rows)] = rows`, for a dataset in the `fast_layout`."""
    if dataset.compression != "gzip" or dataset.dtype.kind not in "biufc":
        dataset[start : start + len(rows)] = rows
        return
    rows = np.ascontiguousarray(rows, dataset.dtype)
    step = ceil_div(_PIECE_BYTES, rows[0].nbytes)
    pieces = [rows[first : first + step] for first in range(0, len(rows), step)]
    compress = functools.partial(
        _compressed, level=dataset.compression_opts, is_shuffled=dataset.shuffle
    )
    results = on_all_cores(compress, pieces) if len(pieces) > 1 else map(compress, pieces)
    corner = (0,) * (rows.ndim - 1)
    chunks = (chunk for result in results for chunk in result)
    for row, chunk in enumerate(chunks, start):
        dataset.id.write_direct_chunk((row, *corner), chunk)


def _compressed(rows: Array, level: int, is_shuffled: bool) -> list[Any]:
    """The chunk of each row. HDF5's shuffle puts the first bytes of all values first, and so on."""
    rows_of_bytes: Any = rows.reshape(len(rows), -1, 1).view(np.uint8)
    if is_shuffled:
        rows_of_bytes = np.ascontiguousarray(rows_of_bytes.transpose(0, 2, 1))
    return [imagecodecs.deflate_encode(row, level) for row in rows_of_bytes]
