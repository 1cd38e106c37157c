"""Undoing a dataset's filters without h5py, whose one lock would serialise threads."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import imagecodecs
import numpy as np
from h5py import h5z

from keras_h5seq.index.dataset import Dataset, Filter
from keras_h5seq.readers import codecs
from keras_h5seq.rows import Array

_CHECKSUM_BYTES, _QUICK_BYTES = 4, 2**17
_DECODER_ERRORS = (RuntimeError, ValueError, IndexError, struct.error)
_PLAIN = (h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32)


def compresses(step: Filter) -> bool:
    return step.number not in _PLAIN


def can_decode(filters: Sequence[Filter]) -> bool:
    compressors = list(filter(compresses, filters))
    return (
        len({step.number for step in filters}) == len(filters)
        and len(compressors) <= 1  # between two, the size would not be known
        and all(codecs.is_familiar(step.number, step.options) for step in compressors)
        and all(step.options for step in filters if step.number == h5z.FILTER_SHUFFLE)
    )


def is_quick(dataset: Dataset) -> bool:
    """Whether a chunk decodes in a few tens of microseconds."""
    return dataset.chunk_bytes < _QUICK_BYTES and any(
        codecs.DECODERS.get(step.number) in (codecs.lz4, codecs.blosc) for step in dataset.filters
    )


def decoder_for(filters: Sequence[Filter]) -> Callable[[Any, int, Array], None]:
    """`decode` for these filters. With one compressor alone, as is usual, it takes a short way."""

    def decode_in_steps(data: Any, skipped: int, out: Array) -> None:
        decode(data, filters, skipped, out)

    if len(filters) != 1 or filters[0].number not in codecs.DECODERS:
        return decode_in_steps
    decompress = codecs.DECODERS[filters[0].number]
    options = filters[0].options

    def decompress_alone(data: Any, skipped: int, out: Array) -> None:
        try:
            if not skipped and decompress(data, out, options) == len(out):
                return
        except _DECODER_ERRORS:
            pass
        decode_in_steps(data, skipped, out)  # which says what is wrong with a damaged chunk

    return decompress_alone


def decode(data: Any, filters: Sequence[Filter], skipped: int, out: Array) -> None:
    """Fill `out`, the bytes of one chunk. Raises `ValueError` with the cause if it is damaged."""
    steps = (
        [step for bit, step in enumerate(filters) if not skipped >> bit & 1] if skipped else filters
    )
    size = len(out)
    for place in range(len(steps) - 1, -1, -1):
        number, _, options = steps[place]
        if number == h5z.FILTER_FLETCHER32:
            data = _verified(data)
        elif number == h5z.FILTER_SHUFFLE:
            target = out if place == 0 and len(data) == size else np.empty(len(data), np.uint8)
            data = _unshuffled(data, options[0], target)
        else:
            # netCDF takes its checksum before compressing, h5py after.
            extra = place and any(each.number == h5z.FILTER_FLETCHER32 for each in steps[:place])
            target = np.empty(size + _CHECKSUM_BYTES * extra, np.uint8) if place else out
            try:
                count = codecs.DECODERS[number](data, target, options)
            except _DECODER_ERRORS:
                kind = "gzip" if number == h5z.FILTER_DEFLATE else codecs.DECODERS[number].__name__
                raise ValueError(
                    f"a {kind} chunk is damaged, or inflates past its declared size of {size:,} "
                    "bytes"
                ) from None
            data = target if count == len(target) else target[:count]
    if len(data) != size:
        raise ValueError(f"a chunk decodes to {len(data):,} bytes, not its declared {size:,}")
    if data is not out:
        out[:] = np.frombuffer(data, np.uint8)


def _unshuffled(data: Any, width: int, plain: Array) -> Any:
    if width <= 1:
        return data
    shuffled = np.frombuffer(data, np.uint8)
    count = len(shuffled) // width
    whole = count * width
    plain[whole:] = shuffled[whole:]
    planes, items = shuffled[:whole].reshape(width, count), plain[:whole].reshape(count, width)
    if width <= 8:  # a transpose would move one byte for each turn of NumPy's outer loop
        for byte in range(width):
            items[:, byte] = planes[byte]
    else:
        items[...] = planes.T
    return plain


def _verified(data: Any) -> Any:
    view: Any = memoryview(data)
    body, stored = view[:-_CHECKSUM_BYTES], bytes(view[-_CHECKSUM_BYTES:])
    sums = struct.pack("<I", imagecodecs.h5checksum_fletcher32(body) if len(body) else 0)
    # HDF5 before 1.6.3 swapped the bytes of each sum.
    if stored not in (sums, bytes(sums[k] for k in (1, 0, 3, 2))):
        raise ValueError("a chunk fails its Fletcher-32 checksum")
    return body
