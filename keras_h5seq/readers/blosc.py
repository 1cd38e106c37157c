"""Decoding the chunks of HDF5's Blosc and Blosc2 filters, after checking their headers.

Blosc itself trusts the sizes in a header, and would go past the end of a buffer.
"""

from __future__ import annotations

import functools
import math
import struct
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from keras_h5seq.readers.bands import untiled
from keras_h5seq.rows import Array, ceil_div

# The start of a Blosc chunk: its flags, its decoded size and its stored size.
_BLOSC_HEADER = struct.Struct("<2xBxI4xI")
# The start of a Blosc2 chunk: its flags, the size of an item, its decoded size, its stored size,
# and the numbers of its six filters.
_BLOSC2_HEADER = struct.Struct("<2xBBI4xI6s")
# Where a Blosc2 chunk has the numbers of its filters, and where it has an option for each.
_FILTER_NUMBERS = slice(16, 22)
_FILTER_OPTIONS = slice(24, 30)
_NO_FILTERS = bytes([0, 0, 0, 0, 0, 0])
_SHUFFLE_ALONE = bytes([0, 0, 0, 0, 0, 1])
# The flag of a chunk that is not compressed. The top three bits of the flags name the codec.
_STORED_PLAIN = 2
_CODEC_SHIFT = 5
_SNAPPY = 2
_FIRST_PLUGIN_CODEC = 6
_FIRST_PLUGIN_FILTER = 32

# The start of a Blosc2 frame: a mark, the length of its header, and the stored size of its chunks.
_FRAME_HEADER = struct.Struct(">10sxI24xQ")
_FRAME_MARK = b"\x9e\xa8b2frame\x00"
# Where the frame's header goes on to its metalayers, which are the same for all chunks.
_METALAYERS_START = 87
# The name of the metalayer that gives shapes, and the bytes of wrapping and version before those.
_SHAPES_NAME = b"\xa4b2nd\xd2"
_SHAPES_PREAMBLE = 7
# The top byte of an offset in a Blosc2 frame, where it stands for a chunk of zeros.
_ALL_ZEROS = 0x81


class UnfamiliarChunk(Exception):
    """A chunk may be sound, but has a form that is left to HDF5's own filter."""


class _Boxes(NamedTuple):
    """The shape of a Blosc2 chunk, and of the blocks that it is cut into."""

    chunk: list[int]
    block: list[int]


def blosc(data: Any, out: Any) -> int:
    flags, decoded_size, stored_size = _BLOSC_HEADER.unpack_from(data)
    if not _BLOSC_HEADER.size <= stored_size <= len(data) or decoded_size > len(out):
        raise ValueError("its sizes are wrong")
    if flags >> _CODEC_SHIFT == _SNAPPY and not flags & _STORED_PLAIN:
        raise UnfamiliarChunk
    return len(imagecodecs.blosc_decode(data, numthreads=1, out=out))


def blosc2(data: Any, out: Any) -> int:
    """Decode a frame that holds one Blosc2 chunk, as the filter stores for each HDF5 chunk."""
    mark, start, chunks_size = _FRAME_HEADER.unpack_from(data)
    if mark != _FRAME_MARK:
        raise ValueError("it is no Blosc2 frame")
    flags, itemsize, decoded_size, stored_size, filters = _BLOSC2_HEADER.unpack_from(data, start)
    chunk: Any = memoryview(data)[start : start + stored_size]
    if not _BLOSC2_HEADER.size <= stored_size == len(chunk):
        raise ValueError("it is cut short")
    metalayers = bytes(data[_METALAYERS_START:start])
    boxes, needs_plugin = _form_of(metalayers, flags, filters)
    if chunks_size == 0:  # what follows the header is then the list of offsets
        if decoded_size != 8 or imagecodecs.blosc2_decode(chunk, numthreads=1)[-1] != _ALL_ZEROS:
            raise UnfamiliarChunk
        out[:] = 0
        return len(out)
    if needs_plugin or stored_size != chunks_size:
        raise UnfamiliarChunk
    if itemsize == 1 and filters == _SHUFFLE_ALONE and not flags & _STORED_PLAIN:
        chunk = _without_shuffle(chunk)
    if boxes is not None:
        _decode_boxes(chunk, decoded_size, boxes, out)
        return len(out)
    if decoded_size > len(out):
        raise ValueError("it is too large")
    return len(imagecodecs.blosc2_decode(chunk, numthreads=1, out=out))


def _without_shuffle(chunk: memoryview) -> memoryview | bytearray:
    """A Blosc2 chunk of one-byte items, with the shuffle struck from its header.

    Shuffling such items moves nothing, yet Blosc2 undoes it a byte at a time. That takes a fifth
    of the time for 8-bit images that were saved with the default settings.
    """
    if any(chunk[_FILTER_OPTIONS]):  # an option can set another size for the items
        return chunk
    edited = bytearray(chunk)
    edited[_FILTER_NUMBERS] = _NO_FILTERS
    return edited


def _decode_boxes(chunk: Any, decoded_size: int, boxes: _Boxes, out: Array) -> None:
    grid = list(map(ceil_div, boxes.chunk, boxes.block))
    itemsize, bytes_left_over = divmod(len(out), math.prod(boxes.chunk))
    if bytes_left_over or decoded_size != itemsize * math.prod((*grid, *boxes.block)):
        raise ValueError("its shape is not the dataset's")
    raw: Any = np.empty(decoded_size, np.uint8)
    imagecodecs.blosc2_decode(chunk, numthreads=1, out=raw)
    if boxes.block[1:] == boxes.chunk[1:]:  # the blocks simply follow one another
        out[:] = raw[: len(out)]
        return
    padded = untiled(raw.reshape(*grid, *boxes.block, itemsize), len(grid))
    out.reshape(*boxes.chunk, itemsize)[...] = padded[tuple(map(slice, boxes.chunk))]


@functools.lru_cache(maxsize=64)
def _form_of(metalayers: bytes, flags: int, filters: bytes) -> tuple[_Boxes | None, bool]:
    """The boxes of a Blosc2 chunk, and whether it needs a plugin. Most chunks give the same."""
    # Plugins, such as bytedelta, are registered with HDF5's filter, but not with our decoder.
    has_plugin_codec = flags >> _CODEC_SHIFT >= _FIRST_PLUGIN_CODEC
    return _boxes_in(metalayers), has_plugin_codec or max(filters) >= _FIRST_PLUGIN_FILTER


def _boxes_in(metalayers: bytes) -> _Boxes | None:
    """The shapes that a frame's metalayers give; None if its chunk is one flat run."""
    name_start = metalayers.find(_SHAPES_NAME)
    if name_start < 0:
        return None
    (offset_in_frame,) = struct.unpack_from(">I", metalayers, name_start + len(_SHAPES_NAME))
    header = metalayers[offset_in_frame - _METALAYERS_START + _SHAPES_PREAMBLE :]
    rank = header[0]
    shapes = []
    position = 1
    for code in "qii":  # three MessagePack lists, with a byte before each list and each number
        layout = struct.Struct(">x" + f"x{code}" * rank)
        shapes.append(list(layout.unpack_from(header, position)))
        position += layout.size
    whole, chunk, block = shapes
    if whole != chunk or min(*chunk, *block) < 1 or any(np.greater(block, chunk)):
        raise UnfamiliarChunk
    if block == chunk:
        return None
    return _Boxes(chunk, block)
