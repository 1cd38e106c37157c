"""One decoder for each compression filter. None holds the GIL, or h5py's lock, as it works.

Each fills `out` from `data` and returns how many bytes it wrote. It raises `ValueError` or
`RuntimeError` for damaged data, and never writes past `out`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import imagecodecs

from keras_h5seq.index.dataset import Filter
from keras_h5seq.readers.blosc import blosc, blosc2
from keras_h5seq.rows import Array

# Among the Blosc filter's options: where its codec is named, and the number of Snappy.
_BLOSC_CODEC_OPTION = slice(6, 7)
_BLOSC_SNAPPY = (3,)


def gzip(data: Any, out: Any) -> int:
    return len(imagecodecs.deflate_decode(data, out=out))


def lzf(data: Any, out: Any) -> int:
    return len(imagecodecs.lzf_decode(data, out=out))


def zstd(data: Any, out: Any) -> int:
    return len(imagecodecs.zstd_decode(data, out=out))


def lz4(data: Any, out: Any) -> int:
    return len(imagecodecs.lz4h5_decode(data, out=out))


# By the filter's number. Bitshuffle is left to HDF5, whose filter takes one call for a chunk where
# imagecodecs takes many.
DECODERS: dict[int, Callable[[Any, Array], int]] = {
    1: gzip,
    32000: lzf,
    32001: blosc,
    32004: lz4,
    32015: zstd,
    32026: blosc2,
}


def has_decoder(compressor: Filter) -> bool:
    decoder = DECODERS.get(compressor.number)
    if decoder is blosc:
        return compressor.options[_BLOSC_CODEC_OPTION] != _BLOSC_SNAPPY
    return decoder is not None
