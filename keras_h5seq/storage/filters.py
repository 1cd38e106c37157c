"""Undoing HDF5's built-in filters without h5py, whose one lock would serialise threads."""

from __future__ import annotations

import deflate
import numpy as np
from h5py import h5z

from keras_h5seq.storage.stored import Filter

Bytes = bytes | bytearray | memoryview

_CHECKSUM_BYTES = 4


def can_decode(filters: tuple[Filter, ...]) -> bool:
    numbers = [step.number for step in filters]
    return (
        set(numbers) <= {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}
        and len(set(numbers)) == len(numbers)
        and all(step.options for step in filters if step.number == h5z.FILTER_SHUFFLE)
    )


def decode(data: Bytes, filters: tuple[Filter, ...], skipped: int, size: int) -> Bytes:
    """The `size` bytes of a chunk. Raises `ValueError` with the cause if it is damaged."""
    steps = [step for bit, step in enumerate(filters) if not skipped >> bit & 1]
    while steps:
        step = steps.pop()
        if step.number == h5z.FILTER_DEFLATE:
            # netCDF takes its checksum before compressing, h5py after.
            is_summed = bool(steps) and any(s.number == h5z.FILTER_FLETCHER32 for s in steps)
            data = _inflate(data, size + _CHECKSUM_BYTES * is_summed)
        elif step.number == h5z.FILTER_SHUFFLE:
            data = _unshuffle(data, step.options[0])
        else:
            data = _verified(data)
    if len(data) != size:
        raise ValueError(f"a chunk decodes to {len(data):,} bytes, not its declared {size:,}")
    return data


def _inflate(data: Bytes, size: int) -> Bytes:
    try:
        inflated: Bytes = deflate.zlib_decompress(data, size)
    except deflate.DeflateError:
        raise ValueError(
            f"a gzip chunk fails its checksum or inflates past its declared size of {size:,} bytes"
        ) from None
    return inflated


def _unshuffle(data: Bytes, width: int) -> Bytes:
    if width <= 1:
        return data
    shuffled = np.frombuffer(data, np.uint8)
    plain = np.empty_like(shuffled)
    count = len(shuffled) // width
    whole = count * width
    plain[whole:] = shuffled[whole:]
    planes, items = shuffled[:whole].reshape(width, count), plain[:whole].reshape(count, width)
    if width <= 8:  # a transpose would move one byte for each turn of NumPy's outer loop
        for byte in range(width):
            items[:, byte] = planes[byte]
    else:
        items[...] = planes.T
    return plain.data


def _verified(data: Bytes) -> Bytes:
    view = memoryview(data)
    body, stored = view[:-_CHECKSUM_BYTES], bytes(view[-_CHECKSUM_BYTES:])
    sums = _fletcher_sums(body)
    # HDF5 before 1.6.3 swapped the bytes of each sum. 0 and 65535 stand for the same value.
    for order in ("<u2", ">u2"):
        if (
            len(stored) == _CHECKSUM_BYTES
            and sums == (np.frombuffer(stored, order) % 65535).tolist()
        ):
            return body
    raise ValueError("a chunk fails its Fletcher-32 checksum")


def _fletcher_sums(body: memoryview) -> list[int]:
    words = np.frombuffer(bytes(body) + b"\0" * (len(body) % 2), ">u2")
    first = second = 0
    for start in range(0, len(words), 2**16):  # short enough that 64 bits cannot overflow
        running = words[start : start + 2**16].cumsum(dtype=np.uint64)
        second += first * len(running) + int(running.sum())
        first += int(running[-1])
    return [first % 65535, second % 65535]
