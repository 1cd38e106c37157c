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

FilterOptions = tuple[int, ...]

_BLOSC_SNAPPY = 3
# In the header of a Blosc chunk: a flag, two codes for its codec, and the first filter of a plugin.
_STORED_PLAIN, _SNAPPY_FORMAT, _PLUGIN_FORMAT, _FIRST_PLUGIN = 2, 2, 6, 32
# The start of a Blosc chunk: its flags, its decoded size and its stored size.
_BLOSC_HEADER = struct.Struct("<2xBxI4xI")
# The start of a Blosc2 chunk: as for Blosc, and then the numbers of its six filters.
_BLOSC2_HEADER = struct.Struct("<2xBxI4xI6s")
# The start of a Blosc2 frame: a mark, the length of its header, and the stored size of its chunks.
_FRAME_HEADER = struct.Struct(">10sxI24xQ")
_FRAME_MARK = b"\x9e\xa8b2frame\x00"
# Where the frame's header goes on to its metalayers, which are the same for all chunks.
_METALAYERS_START = 87
# The top byte of an offset in a Blosc2 frame, where it stands for a chunk of zeros.
_ALL_ZEROS = 0x81


class Unfamiliar(Exception):
    """A sound chunk, perhaps, but in a form that is left to HDF5's own filter."""


def gzip(data: Any, out: Any, options: FilterOptions) -> int:
    return len(imagecodecs.deflate_decode(data, out=out))


def lzf(data: Any, out: Any, options: FilterOptions) -> int:
    return len(imagecodecs.lzf_decode(data, out=out))


def zstd(data: Any, out: Any, options: FilterOptions) -> int:
    return len(imagecodecs.zstd_decode(data, out=out))


def lz4(data: Any, out: Any, options: FilterOptions) -> int:
    return len(imagecodecs.lz4h5_decode(data, out=out))


def blosc(data: Any, out: Any, options: FilterOptions) -> int:
    flags, size, used = _BLOSC_HEADER.unpack_from(data)
    # Blosc itself would trust both sizes, and go past the end of a buffer.
    if not _BLOSC_HEADER.size <= used <= len(data) or size > len(out):
        raise ValueError("its sizes are wrong")
    if flags >> 5 == _SNAPPY_FORMAT and not flags & _STORED_PLAIN:
        raise Unfamiliar
    return len(imagecodecs.blosc_decode(data, numthreads=1, out=out))


def blosc2(data: Any, out: Any, options: FilterOptions) -> int:
    """The filter stores a frame of one chunk, whose blocks are boxes if it has several axes."""
    mark, start, stored = _FRAME_HEADER.unpack_from(data)
    if mark != _FRAME_MARK:
        raise ValueError("it is no Blosc2 frame")
    flags, size, used, filters = _BLOSC2_HEADER.unpack_from(data, start)
    chunk: Any = memoryview(data)[start : start + used]
    if not _BLOSC2_HEADER.size <= used == len(chunk):
        raise ValueError("it is cut short")
    metalayers = bytes(data[_METALAYERS_START:start])
    boxes, needs_plugin = _blosc2_form(metalayers, flags, filters)
    if stored == 0:  # only the list of offsets follows
        if size != 8 or imagecodecs.blosc2_decode(chunk, numthreads=1)[-1] != _ALL_ZEROS:
            raise Unfamiliar
        out[:] = 0
        return len(out)
    if needs_plugin or used != stored:
        raise Unfamiliar
    if boxes is None:
        if size > len(out):
            raise ValueError("it is too large")
        return len(imagecodecs.blosc2_decode(chunk, numthreads=1, out=out))
    shape, block = boxes
    grid = [-(-length // step) for length, step in zip(shape, block, strict=True)]
    width, rank = len(out) // math.prod(shape), len(shape)
    if width * math.prod(shape) != len(out) or size != width * math.prod((*grid, *block)):
        raise ValueError("its shape is not the dataset's")
    raw: Any = np.empty(size, np.uint8)
    imagecodecs.blosc2_decode(chunk, numthreads=1, out=raw)
    if block[1:] == shape[1:]:  # the blocks simply follow one another
        out[:] = raw[: len(out)]
        return len(out)
    order = [k + side for k in range(rank) for side in (0, rank)]
    padded = raw.reshape(*grid, *block, width).transpose(*order, 2 * rank)
    padded = padded.reshape(*np.multiply(grid, block), width)
    out.reshape(*shape, width)[...] = padded[tuple(map(slice, shape))]
    return len(out)


# Bitshuffle is left to HDF5, whose filter takes one call for a chunk where imagecodecs takes many.
DECODERS: dict[int, Callable[[Any, Array, FilterOptions], int]] = {
    1: gzip,
    32000: lzf,
    32001: blosc,
    32004: lz4,
    32015: zstd,
    32026: blosc2,
}


def is_familiar(number: int, options: FilterOptions) -> bool:
    decoder = DECODERS.get(number)
    return decoder is not None and not (decoder is blosc and options[6:7] == (_BLOSC_SNAPPY,))


@functools.lru_cache(maxsize=64)
def _blosc2_form(metalayers: bytes, flags: int, filters: bytes) -> tuple[Any, bool]:
    """The boxes of a Blosc2 chunk, and whether it needs a plugin. Most chunks give the same."""
    # Plugins, such as bytedelta, are registered with HDF5's filter, but not with our decoder.
    needs_plugin = flags >> 5 >= _PLUGIN_FORMAT or max(filters) >= _FIRST_PLUGIN
    return _blosc2_boxes(metalayers), needs_plugin


def _blosc2_boxes(metalayers: bytes) -> tuple[list[int], list[int]] | None:
    """The shape of the chunk and of its blocks; None for one flat run."""
    name = b"\xa4b2nd\xd2"
    name_start = metalayers.find(name)
    if name_start < 0:
        return None
    (offset_in_frame,) = struct.unpack_from(">I", metalayers, name_start + len(name))
    header = metalayers[offset_in_frame - _METALAYERS_START + 7 :]  # past the wrapping and version
    rank = header[0]
    lists = []
    at = 1
    for code in "qii":
        lists.append(list(struct.unpack_from(">x" + f"x{code}" * rank, header, at)))
        at += 1 + rank * (1 + struct.calcsize(f">{code}"))
    shape, chunk, block = lists
    if shape != chunk or min(*shape, *block) < 1 or any(np.greater(block, shape)):
        raise Unfamiliar
    return None if block == shape else (shape, block)
