"""A cache of the few latest results, for work that a loop asks for again and again."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps the last `size` values that were added. Threads may share it, and it pickles empty."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, T] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Recent, (self._size,)

    def get(self, key: Hashable) -> T | None:
        return self._values.get(key)

    def add(self, key: Hashable, value: T) -> None:
        # The dict is replaced and never changed, so that no lock is needed.
        items = [*self._values.items(), (key, value)]
        self._values = dict(items[-self._size :])
