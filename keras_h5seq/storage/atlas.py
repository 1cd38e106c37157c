"""Many mapped files seen as one buffer, so that one NumPy call gathers a batch from all of them."""

from __future__ import annotations

import types
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq.storage.files import File
from keras_h5seq.storage.reader import Rows


class Atlas:
    """The maps of `files`, kept until any of those files is closed. It pickles empty."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._kept: list[tuple[memoryview, Rows]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Atlas, (self._files,)

    def open(self) -> tuple[memoryview, Rows]:
        """A buffer, and where each file starts in it. Only bytes inside a file may be touched."""
        for opened in self._kept:
            return opened
        kept = self._kept = []
        for file in self._files:
            if (me := weakref.ref(self)) not in file.dependents:
                file.dependents.append(me)
        maps = [np.frombuffer(file.mapped(), np.uint8) for file in self._files]
        addresses = np.array([each.ctypes.data for each in maps], np.int64)
        low = int(addresses.min())
        high = max(each.ctypes.data + len(each) for each in maps)
        # The buffer runs from the lowest map to the end of the highest, across whatever lies
        # between. It holds the maps, so they outlive every read through it.
        layout = {"version": 3, "data": (low, True), "shape": (high - low,), "typestr": "|u1"}
        span = np.asarray(types.SimpleNamespace(__array_interface__=layout, maps=maps))
        kept.append((span.data, addresses - low))
        return kept[0]

    def close(self) -> None:
        self._kept = []
