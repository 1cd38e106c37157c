"""Asking HDF5 where a dataset's chunks lie, and whether its answer can be trusted."""

from __future__ import annotations

import array
import base64
import math
from typing import Any

import h5py
import numpy as np

from keras_h5seq.index.chunk_index import ChunkIndex
from keras_h5seq.io.file import File
from keras_h5seq.rows import Rows


def list_chunks(
    identifier: Any, file: File, chunks: tuple[int, ...], size: int, is_filtered: bool
) -> dict[str, str]:
    """The index of chunks of `size` bytes, as plain data; empty if there is none to trust."""
    space, listing = identifier.get_space(), array.array("q")
    shape, limits = space.shape, space.get_simple_extent_dims(True)
    unlimited = [axis for axis, limit in enumerate(limits) if limit == h5py.h5s.UNLIMITED]
    # HDF5 1.14 lists the wrong coordinates when the one axis that can grow is not the first.
    if (len(unlimited) == 1 and unlimited[0] > 0) or not hasattr(identifier, "chunk_iter"):
        return {}

    def note(chunk: Any) -> None:
        listing.extend((chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset))

    identifier.chunk_iter(note)
    table = np.frombuffer(listing, np.int64).reshape(-1, 3 + len(shape))
    grid = tuple(-(-length // step) for length, step in zip(shape, chunks, strict=True))
    places = table[:, 3:] // chunks
    if not listing or math.prod(grid) >= 2**63 or (places >= grid).any():
        return {}
    numbers = np.ravel_multi_index(tuple(places.T), grid)
    order = numbers.argsort()
    columns = np.stack([numbers[order], *table[order, :3].T])
    numbers, offsets, sizes, masks = columns
    if (numbers[1:] == numbers[:-1]).any() or (offsets + sizes > file.size).any():
        return {}
    if is_filtered:
        # A writer may ask for edge chunks to be left unfiltered, and no mask records that.
        overhangs = (table[order, 3:] + chunks > shape).any(axis=1)
        if (overhangs & (sizes == size) & (masks == 0)).any():
            return {}
    elif (sizes != size).any():
        return {}
    if not _addresses_are_absolute(identifier, file, table[0]):
        return {}

    fill = b""
    index = ChunkIndex(grid, numbers, offsets, sizes, masks)
    if not index.is_complete and not identifier.dtype.hasobject:
        # What h5py reads there settles fill values, fill times and their defaults at once.
        corner = np.multiply(index.first_unwritten(), chunks).tolist()
        fill = h5py.Dataset(identifier)[tuple(slice(at, at + 1) for at in corner)].tobytes()
    elif not index.is_complete:
        return {}
    return {"table": base64.b64encode(columns.astype("<i8").tobytes()).decode(), "fill": fill.hex()}


def index_from(plain: dict[str, Any], grid: tuple[int, ...], start: int) -> ChunkIndex:
    numbers, offsets, sizes, masks = np.frombuffer(base64.b64decode(plain["table"]), "<i8").reshape(
        4, -1
    )
    return ChunkIndex(grid, numbers, offsets + start, sizes, masks, bytes.fromhex(plain["fill"]))


def _addresses_are_absolute(identifier: Any, file: File, entry: Rows) -> bool:
    """Some HDF5 versions count chunk addresses from the end of the user block."""
    user_block = h5py.h5i.get_file_id(identifier).get_create_plist().get_userblock()
    if not user_block:
        return True
    offset, size, _, *corner = entry.tolist()
    _, expected = identifier.read_direct_chunk(tuple(corner))
    found = [
        start + size <= file.size
        and b"".join(file.pieces(np.array([start]), np.array([size]))) == expected
        for start in (offset, offset + user_block)
    ]
    return found == [True, False]
