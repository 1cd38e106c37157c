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
from keras_h5seq.readers.blosc import blosc
from keras_h5seq.rows import Array

_CHECKSUM_BYTES = 4
# Below this size, a chunk of one of the quickest codecs decodes in a few tens of microseconds.
_QUICK_BYTES = 2**17
_DECODER_ERRORS = (RuntimeError, ValueError, IndexError, struct.error)
_PLAIN = (h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32)


def compresses(step: Filter) -> bool:
    return step.number not in _PLAIN


def can_decode(filters: Sequence[Filter]) -> bool:
    compressors = list(filter(compresses, filters))
    has_repeats = len({step.number for step in filters}) < len(filters)
    if has_repeats or len(compressors) > 1:  # between two compressors, the size is not known
        return False
    shuffles = [step for step in filters if step.number == h5z.FILTER_SHUFFLE]
    return all(map(codecs.has_decoder, compressors)) and all(step.options for step in shuffles)


def is_quick(dataset: Dataset) -> bool:
    """Whether a chunk decodes in a few tens of microseconds."""
    decoders = {codecs.DECODERS.get(step.number) for step in dataset.filters}
    return dataset.chunk_bytes < _QUICK_BYTES and (codecs.lz4 in decoders or blosc in decoders)


def decoder_for(filters: Sequence[Filter]) -> Callable[[Any, int, Array], None]:
    """`decode` for these filters. With one compressor alone, as is usual, it takes a short way."""

    def decode_in_steps(data: Any, skipped: int, out: Array) -> None:
        decode(data, filters, skipped, out)

    if len(filters) != 1 or filters[0].number not in codecs.DECODERS:
        return decode_in_steps
    decompress = codecs.DECODERS[filters[0].number]

    def decompress_alone(data: Any, skipped: int, out: Array) -> None:
        try:
            if not skipped and decompress(data, out) == len(out):
                return
        except _DECODER_ERRORS:
            pass
        decode_in_steps(data, skipped, out)  # which says what is wrong with a damaged chunk

    return decompress_alone


def decode(data: Any, filters: Sequence[Filter], skipped: int, out: Array) -> None:
    """Fill `out`, the bytes of one chunk. Raises `ValueError` with the cause if it is damaged.

    `skipped` has a bit for each of the filters that this chunk did not go through.
    """
    size = len(out)
    steps_left = [step for bit, step in enumerate(filters) if not (skipped >> bit) & 1]
    while steps_left:
        step = steps_left.pop()
        if step.number == h5z.FILTER_FLETCHER32:
            data = _without_checksum(data)
            continue
        target = out  # the last step writes straight into the result
        if step.number == h5z.FILTER_SHUFFLE:
            if steps_left or len(data) != size:
                target = np.empty(len(data), np.uint8)
            data = _unshuffled(data, step.options[0], target)
        else:
            # netCDF takes its checksum before compressing, and h5py after.
            if any(earlier.number == h5z.FILTER_FLETCHER32 for earlier in steps_left):
                target = np.empty(size + _CHECKSUM_BYTES, np.uint8)
            elif steps_left:
                target = np.empty(size, np.uint8)
            data = _decompressed(data, step, target, size)
    if len(data) != size:
        raise ValueError(f"a chunk decodes to {len(data):,} bytes, not its declared {size:,}")
    if data is not out:
        out[:] = np.frombuffer(data, np.uint8)


def _decompressed(data: Any, compressor: Filter, target: Array, declared_size: int) -> Array:
    decompress = codecs.DECODERS[compressor.number]
    try:
        count = decompress(data, target)
    except _DECODER_ERRORS:
        raise ValueError(
            f"a {decompress.__name__} chunk is damaged, or inflates past its declared size of "
            f"{declared_size:,} bytes"
        ) from None
    if count == len(target):
        return target
    return target[:count]


def _unshuffled(data: Any, itemsize: int, target: Array) -> Any:
    """Undo the filter that stores all items' first bytes, then their second, and so on."""
    if itemsize <= 1:
        return data
    shuffled = np.frombuffer(data, np.uint8)
    count = len(shuffled) // itemsize
    whole = count * itemsize
    target[whole:] = shuffled[whole:]
    planes = shuffled[:whole].reshape(itemsize, count)
    items = target[:whole].reshape(count, itemsize)
    if itemsize <= 8:  # a transpose would move one byte for each turn of NumPy's outer loop
        for byte in range(itemsize):
            items[:, byte] = planes[byte]
    else:
        items[...] = planes.T
    return target


def _without_checksum(data: Any) -> Any:
    """Check the Fletcher-32 checksum at the end of `data`, and return what comes before it."""
    view: Any = memoryview(data)
    body = view[:-_CHECKSUM_BYTES]
    checksum = imagecodecs.h5checksum_fletcher32(body) if len(body) else 0
    expected = struct.pack("<I", checksum)
    # HDF5 before 1.6.3 swapped the bytes of each sum.
    swapped = bytes(expected[position] for position in (1, 0, 3, 2))
    if bytes(view[-_CHECKSUM_BYTES:]) not in (expected, swapped):
        raise ValueError("a chunk fails its Fletcher-32 checksum")
    return body
