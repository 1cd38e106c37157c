"""Asking HDF5 where a dataset's chunks lie, and checking that its answer can be trusted."""

from __future__ import annotations

import array
import base64
import math
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5d

from keras_h5seq.index.chunk_index import ChunkIndex
from keras_h5seq.io.file import File
from keras_h5seq.rows import Rows, ceil_div


class PlainChunkIndex(NamedTuple):
    """A `ChunkIndex` as JSON can hold it.

    Attributes:
        table: The numbers, offsets, sizes and masks, in base 64.
        fill: The fill value, in hexadecimal.
    """

    table: str
    fill: str

    def parsed(self, grid: tuple[int, ...], file_start: int) -> ChunkIndex:
        """The index, for an HDF5 file that begins at `file_start` in the file that holds it."""
        columns = np.frombuffer(base64.b64decode(self.table), "<i8").reshape(4, -1)
        numbers, offsets, sizes, masks = columns
        fill = bytes.fromhex(self.fill)
        return ChunkIndex(grid, numbers, offsets + file_start, sizes, masks, fill)


def list_chunks(
    dataset: h5d.DatasetID, file: File, chunk: tuple[int, ...], chunk_bytes: int, is_filtered: bool
) -> PlainChunkIndex | None:
    """Where the chunks of `dataset` lie. None if HDF5's account of that cannot be trusted."""
    if not _can_list_chunks(dataset):
        return None
    shape = dataset.shape
    grid = tuple(map(ceil_div, shape, chunk))
    offsets, sizes, masks, corners = _ask_hdf5(dataset)
    places = corners // chunk
    if not len(offsets) or math.prod(grid) >= 2**63 or (places >= grid).any():
        return None
    if (offsets + sizes > file.size).any():
        return None
    if is_filtered:
        # A writer may ask for edge chunks to be left unfiltered, and no mask records that.
        is_at_edge = (corners + chunk > shape).any(axis=1)
        if (is_at_edge & (sizes == chunk_bytes) & (masks == 0)).any():
            return None
    elif (sizes != chunk_bytes).any():
        return None

    numbers = np.ravel_multi_index(tuple(places.T), grid)
    columns = np.stack([numbers, offsets, sizes, masks])[:, numbers.argsort()]
    index = ChunkIndex(grid, *columns)
    if (index.numbers[1:] == index.numbers[:-1]).any():
        return None
    if not _addresses_are_absolute(dataset, file, int(offsets[0]), int(sizes[0]), corners[0]):
        return None

    fill = b""
    if not index.is_complete:
        if dataset.dtype.hasobject:
            return None
        fill = _fill_of(dataset, index, chunk)
    table = base64.b64encode(columns.astype("<i8").tobytes())
    return PlainChunkIndex(table.decode(), fill.hex())


def _can_list_chunks(dataset: h5d.DatasetID) -> bool:
    limits = dataset.get_space().get_simple_extent_dims(True)
    unlimited_axes = [axis for axis, limit in enumerate(limits) if limit == h5py.h5s.UNLIMITED]
    # HDF5 1.14 lists the wrong coordinates when the one axis that can grow is not the first.
    if len(unlimited_axes) == 1 and unlimited_axes[0] > 0:
        return False
    return hasattr(dataset, "chunk_iter")


def _ask_hdf5(dataset: h5d.DatasetID) -> tuple[Rows, Rows, Rows, Rows]:
    """Each written chunk's offset, size, filter mask, and the coordinates of its first value."""
    flat = array.array("q")

    def note(chunk: h5d.StoreInfo) -> None:
        flat.extend((chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset))

    dataset.chunk_iter(note)
    table = np.frombuffer(flat, np.int64).reshape(-1, 3 + dataset.rank)
    return table[:, 0], table[:, 1], table[:, 2], table[:, 3:]


def _fill_of(dataset: h5d.DatasetID, index: ChunkIndex, chunk: tuple[int, ...]) -> bytes:
    """What h5py reads in an unwritten chunk, which settles fill values, times and defaults."""
    corner = np.multiply(index.first_unwritten(), chunk).tolist()
    one_value = tuple(slice(at, at + 1) for at in corner)
    return bytes(h5py.Dataset(dataset)[one_value].tobytes())


def _addresses_are_absolute(
    dataset: h5d.DatasetID, file: File, offset: int, size: int, corner: Rows
) -> bool:
    """Whether a chunk lies at its offset. Some HDF5 versions count from the user block's end."""
    user_block = h5py.h5i.get_file_id(dataset).get_create_plist().get_userblock()
    if not user_block:
        return True
    _, expected = dataset.read_direct_chunk(tuple(corner.tolist()))

    def is_at(start: int) -> bool:
        if start + size > file.size:
            return False
        (found,) = file.pieces(np.array([start]), np.array([size]))
        return bool(found == expected)

    return is_at(offset) and not is_at(offset + user_block)
