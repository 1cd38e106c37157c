"""Many files mapped side by side, so that one NumPy call gathers a batch from all of them.

Python's own maps each keep a descriptor open. These keep none, so thousands of files fit.
"""

from __future__ import annotations

import mmap
import weakref

import numpy as np

from keras_h5seq import system
from keras_h5seq.io import page_cache
from keras_h5seq.io.file import ByteSource, File
from keras_h5seq.rows import Rows, bounds_of, round_up

# Half of what Linux allows a process by default.
_MOST_MAPS = 32_000

_pools: weakref.WeakValueDictionary[tuple[ByteSource, ...], MmapPool]
_pools = weakref.WeakValueDictionary()


class MmapPool:
    """File `k` lies at `starts[k]` in `buffer`, once `open` has been called for it."""

    def __init__(self, files: tuple[ByteSource, ...]) -> None:
        self.files = files
        self.generation = File.generation
        self.starts = bounds_of([round_up(file.size, mmap.PAGESIZE) for file in files])
        # Addresses only, with no memory behind them. Unmapping them unmaps the files too.
        self._region = mmap.mmap(-1, int(self.starts[-1]), mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.buffer = memoryview(self._region)
        self._address = np.frombuffer(self._region, np.uint8).ctypes.data
        self._is_mapped = np.zeros(len(files), bool)
        self._is_whole = False

    def open(self, owners: Rows) -> None:
        """Map the files with these numbers. Raises `OSError`."""
        if self._is_whole:
            return
        for owner in np.unique(owners[~self._is_mapped[owners]]).tolist():
            file = self.files[owner]
            start = int(self.starts[owner])
            with page_cache.opened(file) as descriptor:
                system.map_at(self._address + start, descriptor, file.size)
            system.advise(self._region, "MADV_RANDOM", start, file.size)
            self._is_mapped[owner] = True
        self._is_whole = bool(self._is_mapped.all())


def mmap_pool_of(files: tuple[ByteSource, ...]) -> MmapPool | None:
    """The pool that all arrays over these files share; None where there can be none."""
    pool = _pools.get(files)
    if pool and pool.generation == File.generation:
        return pool
    other_maps = sum(map(len, list(_pools)))
    if not system.CAN_MAP_AT_ADDRESS or other_maps + len(files) > _MOST_MAPS:
        return None
    pool = _pools[files] = MmapPool(files)
    return pool
