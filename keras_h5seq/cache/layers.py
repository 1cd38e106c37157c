"""Choosing the copies that a reader's layout calls for."""

from __future__ import annotations

import numpy as np

from keras_h5seq.cache.chunk_cache import ChunkCache
from keras_h5seq.cache.config import CacheConfig
from keras_h5seq.cache.decoded_copy import DecodedCopy
from keras_h5seq.cache.policy import is_costly
from keras_h5seq.cache.row_cache import RowCache
from keras_h5seq.io.file import File
from keras_h5seq.readers.source import Source


def with_copies(reader: Source, config: CacheConfig, files: tuple[File, ...], label: str) -> Source:
    """`reader`, behind a copy of its rows, of its chunks, of both or of neither."""
    if is_costly(reader):
        return DecodedCopy(reader, config, files, label)
    if not reader.is_encoded or reader.value_dtype.hasobject or not reader.row_bytes:
        return reader
    source = reader
    if not reader.is_ragged:
        source = RowCache(reader, config.path_for(files), label)
    if _has_tiled_samples(reader):
        source = ChunkCache(source, reader, config.then("chunks").path_for(files), label)
    return source


def _has_tiled_samples(reader: Source) -> bool:
    """Whether a box in a sample may need only some of the sample's chunks."""
    if not reader.chunk or len(reader.chunk) != 1 + reader.sample_rank:
        return False
    return reader.is_ragged or bool(np.less(reader.chunk[1:], reader.shape[1:]).any())
