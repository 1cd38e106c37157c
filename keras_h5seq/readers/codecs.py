"""One decoder for each compression filter. None holds the GIL, or h5py's lock, as it works.

Each fills `out` from `data` and returns how many bytes it wrote. It raises `ValueError` or
`RuntimeError` for damaged data, and never writes past `out`.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np

from keras_h5seq.rows import Array

Options = tuple[int, ...]

_BLOSC_SNAPPY = 3
# In the header of a Blosc chunk: a flag, two codes for its codec, and the first filter of a plugin.
_STORED_PLAIN, _SNAPPY_FORMAT, _PLUGIN_FORMAT, _FIRST_PLUGIN = 2, 2, 6, 32
_BLOSC_SIZES = struct.Struct("<4xI4xI")
# In a Blosc2 frame: the length of its header, and the stored size of its chunks.
_FRAME_SIZES = struct.Struct(">11xI24xQ")
_BLOSC_HEADER, _FRAME_MARK = 16, b"\x9e\xa8b2frame\x00"
# The top byte of an offset in a Blosc2 frame, where it stands for a chunk of zeros.
_ALL_ZEROS = 0x81


class Unfamiliar(Exception):
    """A sound chunk, perhaps, but in a form that is left to HDF5's own filter."""


def gzip(data: Any, out: Any, options: Options) -> int:
    return len(imagecodecs.deflate_decode(data, out=out))


def lzf(data: Any, out: Any, options: Options) -> int:
    return len(imagecodecs.lzf_decode(data, out=out))


def zstd(data: Any, out: Any, options: Options) -> int:
    return len(imagecodecs.zstd_decode(data, out=out))


def lz4(data: Any, out: Any, options: Options) -> int:
    return len(imagecodecs.lz4h5_decode(data, out=out))


def blosc(data: Any, out: Any, options: Options) -> int:
    size, _ = _blosc_sizes(data)
    flags = data[2]
    if size > len(out):
        raise ValueError("it is too large")
    if flags >> 5 == _SNAPPY_FORMAT and not flags & _STORED_PLAIN:
        raise Unfamiliar
    return len(imagecodecs.blosc_decode(data, numthreads=1, out=out))


def blosc2(data: Any, out: Any, options: Options) -> int:
    """The filter stores a frame of one chunk, whose blocks are boxes if it has several axes."""
    if bytes(data[: len(_FRAME_MARK)]) != _FRAME_MARK:
        raise ValueError("it is no Blosc2 frame")
    start, stored = _FRAME_SIZES.unpack_from(data)
    chunk: Any = memoryview(data)[start:]
    boxes = _blosc2_boxes(bytes(data[:start]))
    size, used = _blosc_sizes(chunk)
    if stored == 0:  # only the list of offsets follows
        if size != 8 or imagecodecs.blosc2_decode(chunk[:used], numthreads=1)[-1] != _ALL_ZEROS:
            raise Unfamiliar
        out[:] = 0
        return len(out)
    # Plugins, such as bytedelta, are registered with HDF5's filter, but not with our decoder.
    if used != stored or chunk[2] >> 5 >= _PLUGIN_FORMAT or max(chunk[16:22]) >= _FIRST_PLUGIN:
        raise Unfamiliar
    if boxes is None:
        if size > len(out):
            raise ValueError("it is too large")
        return len(imagecodecs.blosc2_decode(chunk[:used], numthreads=1, out=out))
    shape, block = boxes
    grid = [-(-length // step) for length, step in zip(shape, block, strict=True)]
    width, rank = len(out) // math.prod(shape), len(shape)
    if width * math.prod(shape) != len(out) or size != width * math.prod((*grid, *block)):
        raise ValueError("its shape is not the dataset's")
    raw: Any = np.empty(size, np.uint8)
    imagecodecs.blosc2_decode(chunk[:used], numthreads=1, out=raw)
    if block[1:] == shape[1:]:  # the blocks simply follow one another
        out[:] = raw[: len(out)]
        return len(out)
    order = [k + side for k in range(rank) for side in (0, rank)]
    padded = raw.reshape(*grid, *block, width).transpose(*order, 2 * rank)
    padded = padded.reshape(*np.multiply(grid, block), width)
    out.reshape(*shape, width)[...] = padded[tuple(map(slice, shape))]
    return len(out)


# Bitshuffle is left to HDF5, whose filter takes one call for a chunk where imagecodecs takes many.
DECODERS: dict[int, Callable[[Any, Array, Options], int]] = {
    1: gzip,
    32000: lzf,
    32001: blosc,
    32004: lz4,
    32015: zstd,
    32026: blosc2,
}


def is_familiar(number: int, options: Options) -> bool:
    decoder = DECODERS.get(number)
    return decoder is not None and not (decoder is blosc and options[6:7] == (_BLOSC_SNAPPY,))


def _blosc_sizes(data: Any) -> tuple[int, int]:
    """Decoded and stored. Blosc itself would trust the second, and read past the end."""
    size, used = _BLOSC_SIZES.unpack_from(data)
    if not _BLOSC_HEADER <= used <= len(data):
        raise ValueError("it is cut short")
    return size, used


def _blosc2_boxes(header: bytes) -> tuple[list[int], list[int]] | None:
    """The shape of the chunk and of its blocks, from the frame's header; None for one flat run."""
    at = header.find(b"\xa4b2nd\xd2")
    if at < 0:
        return None
    at = struct.unpack_from(">I", header, at + 6)[0] + 7  # past the wrapping and the version
    return _boxes_in(header[at:])


@functools.lru_cache(maxsize=64)
def _boxes_in(header: bytes) -> tuple[list[int], list[int]] | None:
    rank, lists, at = header[0], [], 1
    for code in "qii":
        lists.append(list(struct.unpack_from(">x" + f"x{code}" * rank, header, at)))
        at += 1 + rank * (1 + struct.calcsize(f">{code}"))
    shape, chunk, block = lists
    if shape != chunk or min(*shape, *block) < 1 or any(np.greater(block, shape)):
        raise Unfamiliar
    return None if block == shape else (shape, block)
