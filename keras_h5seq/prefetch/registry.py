"""Where a batch finds the prefetch of the loop that it is made for.

A loop asks for a batch by `loader[index]`, which a subclass may override, and so cannot hand its
prefetch down. It enters it here for as long as it runs.
"""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Hashable
from typing import Any

from keras_h5seq import system
from keras_h5seq.prefetch.arrays import LoaderArrays
from keras_h5seq.prefetch.indexing import IndexingLoop
from keras_h5seq.prefetch.order import ReadOrder
from keras_h5seq.prefetch.prefetch import Prefetch

# Training, validation and a callback's views may be indexed in turns.
_MOST_VIEWS_INDEXED = 4

_registries: weakref.WeakSet[Registry] = weakref.WeakSet()


class Registry:
    """The loops over a loader and its views. A pickled copy starts empty.

    Attributes:
        running: The prefetch of each loop that is under way, the latest first.
        indexed: By the name of its order, the stand-in for a loop of each view that is indexed.
    """

    def __init__(self) -> None:
        self.running: list[Prefetch] = []
        self.indexed: dict[Hashable, IndexingLoop] = {}
        _registries.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Registry, ()

    def add(self, prefetch: Prefetch) -> None:
        self.running.insert(0, prefetch)

    def remove(self, prefetch: Prefetch) -> None:
        self.running.remove(prefetch)

    def begin_indexing(self, arrays: LoaderArrays, order: ReadOrder) -> IndexingLoop:
        loop = self.indexed.setdefault(order.name, IndexingLoop(arrays, order))
        for name in list(self.indexed)[:-_MOST_VIEWS_INDEXED]:
            self.indexed.pop(name, None)  # which closes it
        return loop

    def close(self) -> None:
        """End all reading ahead. A loop that goes on starts its own again."""
        for prefetch in list(self.running):
            prefetch.close()
        while self.indexed:
            _, loop = self.indexed.popitem()
            loop.close()


@atexit.register
def _end_all_reading_ahead() -> None:
    """Close every prefetch while the modules are whole.

    Python closes an unfinished loop only after it has cleared the names that closing needs.
    """
    for registry in list(_registries):
        registry.close()


@system.after_fork
def _leave_the_parents_locks() -> None:
    for registry in list(_registries):
        registry.indexed = {}
