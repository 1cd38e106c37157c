"""Many files mapped side by side, so that one NumPy call gathers a batch from all of them.

Python's own maps each keep a descriptor open. These keep none, so thousands of files fit.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref

import numpy as np

from keras_h5seq.io.file import File
from keras_h5seq.rows import Rows, bounds_of

# Half of what Linux allows a process by default.
_MOST_MAPS = 32_000
_MAP_FIXED = 0x10

_atlases: weakref.WeakValueDictionary[tuple[File, ...], MmapPool] = weakref.WeakValueDictionary()


class MmapPool:
    """File `k` lies at `starts[k]` in `buffer`, once `open` has been called for it."""

    def __init__(self, files: tuple[File, ...]) -> None:
        self.files, self.generation = files, File.generation
        self.starts = bounds_of([-(-file.size // mmap.PAGESIZE) * mmap.PAGESIZE for file in files])
        # Addresses only, with no memory behind them. Unmapping them unmaps the files too.
        region = mmap.mmap(-1, int(self.starts[-1]), mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.buffer, self._region = memoryview(region), region
        self._address = np.frombuffer(region, np.uint8).ctypes.data
        self._is_mapped, self._is_whole = np.zeros(len(files), bool), False

    def open(self, owners: Rows) -> None:
        if self._is_whole:
            return
        for owner in np.unique(owners[~self._is_mapped[owners]]).tolist():
            file, start = self.files[owner], int(self.starts[owner])
            descriptor, flags = file.open(), mmap.MAP_SHARED | _MAP_FIXED
            try:
                at = _mmap(self._address + start, file.size, mmap.PROT_READ, flags, descriptor, 0)
            finally:
                os.close(descriptor)
            if at != self._address + start:
                raise OSError(ctypes.get_errno(), f"{file.path} cannot be mapped")
            if hasattr(mmap, "MADV_RANDOM"):
                self._region.madvise(mmap.MADV_RANDOM, start, file.size)
            self._is_mapped[owner] = True
        self._is_whole = bool(self._is_mapped.all())


def mmap_pool_of(files: tuple[File, ...]) -> MmapPool | None:
    """The one that all arrays over these files share; None where there can be none."""
    atlas = _atlases.get(files)
    atlas = atlas if atlas and atlas.generation == File.generation else None
    if atlas is None and _HAS_MMAP and len(files) + sum(map(len, list(_atlases))) <= _MOST_MAPS:
        atlas = _atlases[files] = MmapPool(files)
    return atlas


_HAS_MMAP = sys.platform in ("linux", "darwin") and sys.maxsize > 2**32
if _HAS_MMAP:
    _mmap = ctypes.CDLL(None, use_errno=True).mmap
    _mmap.restype = ctypes.c_void_p
    _mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
