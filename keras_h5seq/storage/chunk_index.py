"""Where each chunk of a dataset lies in its file."""

from __future__ import annotations

import array
import dataclasses
import math
from typing import Any

import h5py
import numpy as np

from keras_h5seq.storage.reader import Array, Rows
from keras_h5seq.storage.stored import Stored


@dataclasses.dataclass(frozen=True)
class ChunkIndex:
    """The chunks that were written, by ascending number (their C-order place in `grid`).

    Attributes:
        masks: For each chunk, a bit for each filter that was skipped when it was written.
    """

    grid: tuple[int, ...]
    numbers: Rows
    offsets: Rows
    sizes: Rows
    masks: Array

    @property
    def is_complete(self) -> bool:
        return len(self.numbers) == math.prod(self.grid)

    def find(self, numbers: Rows) -> Rows:
        """The position of each chunk in this index, or -1 if it was never written."""
        if self.is_complete:
            return numbers
        places = self.numbers.searchsorted(numbers).clip(max=len(self.numbers) - 1)
        return np.where(self.numbers[places] == numbers, places, -1)

    def first_unwritten(self) -> tuple[int, ...]:
        gaps = np.flatnonzero(self.numbers != np.arange(len(self.numbers)))
        number = gaps[0] if len(gaps) else len(self.numbers)
        return tuple(map(int, np.unravel_index(number, self.grid)))


def index_chunks(dataset: h5py.Dataset, stored: Stored) -> ChunkIndex | None:
    """The dataset's index, or None if it is empty or HDF5's account of it cannot be trusted."""
    assert stored.chunks is not None
    unlimited = [axis for axis, size in enumerate(dataset.maxshape) if size is None]
    # HDF5 1.14 lists the wrong coordinates when the one axis that can grow is not the first.
    if (len(unlimited) == 1 and unlimited[0] > 0) or not hasattr(dataset.id, "chunk_iter"):
        return None

    listing = array.array("q")

    def note(chunk: Any) -> None:
        listing.extend((chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset))

    dataset.id.chunk_iter(note)
    if not listing:
        return None
    table = np.frombuffer(listing, np.int64).reshape(-1, 3 + stored.rank)
    grid = stored.grid
    places = table[:, 3:] // stored.chunks[: stored.rank]
    if math.prod(grid) >= 2**63 or (places >= grid[: stored.rank]).any():
        return None
    numbers = np.ravel_multi_index(tuple(places.T), grid[: stored.rank])
    order = numbers.argsort()
    offsets, sizes, masks = (table[order, column] for column in range(3))
    if (np.diff(numbers[order]) == 0).any() or (offsets + sizes > stored.file.size).any():
        return None

    if stored.filters:
        # A writer may ask for edge chunks to be left unfiltered, and no mask records that.
        overhangs = table[:, 3:] + stored.chunks[: stored.rank] > stored.shape[: stored.rank]
        if (overhangs[order].any(axis=1) & (sizes == stored.chunk_bytes) & (masks == 0)).any():
            return None
    elif (sizes != stored.chunk_bytes).any():
        return None
    if not _addresses_are_absolute(dataset, stored, table[0]):
        return None
    return ChunkIndex(grid, numbers[order], offsets, sizes, masks.astype(np.uint32))


def _addresses_are_absolute(dataset: h5py.Dataset, stored: Stored, entry: Rows) -> bool:
    """Some HDF5 versions count chunk addresses from the end of the user block."""
    user_block = h5py.h5i.get_file_id(dataset.id).get_create_plist().get_userblock()
    if not user_block:
        return True
    offset, size, _, *corner = entry.tolist()
    _, expected = dataset.id.read_direct_chunk(tuple(corner))
    with open(stored.file.path, "rb") as stream:
        found = []
        for start in (offset, offset + user_block):
            stream.seek(start)
            found.append(stream.read(size) == expected)
    return found == [True, False]
