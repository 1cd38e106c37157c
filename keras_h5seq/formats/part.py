"""What an array asks of each dataset or group, and what it gets back."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from keras_h5seq.cache.config import CacheConfig
from keras_h5seq.formats.alignment.axes import Alignment
from keras_h5seq.readers.source import Source


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The arguments of `H5Array` that decide what each object gives.

    Attributes:
        fields: One label, or a list of them.
        column: The field of a group that this object is, if it is one.
    """

    stack: bool
    axis: int
    fields: Hashable | list[Hashable]
    unpack: bool | None
    ragged: bool
    cache_config: CacheConfig
    alignment: Alignment
    column: Hashable = None

    @property
    def field_names(self) -> list[Hashable]:
        if isinstance(self.fields, list | tuple):
            return list(self.fields)
        return [] if self.fields is None else [self.fields]


@dataclasses.dataclass(frozen=True)
class Part:
    """The rows that one dataset or group adds to an array: those of `readers`, end to end.

    Attributes:
        is_packed: Whether it is packed, and the user did not say what to do about that.
        columns: A frame's labels, if all were asked for.
    """

    readers: list[Source]
    is_packed: bool = False
    columns: list[Hashable] | None = None
