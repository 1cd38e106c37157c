"""What an array asks of each dataset or group, and what it gets back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from keras_h5seq.cache.config import CacheConfig
from keras_h5seq.formats.alignment.axes import Alignment
from keras_h5seq.index.dataset import Dataset, Group
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.readers.source import Source


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The arguments of `H5Array` that decide what each object gives.

    Attributes:
        fields: One label, or a list of them.
        column: The field of a group that this object is, if it is one.
        expected_columns: The columns of the frames that came before, which a frame must have too.
    """

    stack: bool
    axis: int
    fields: Any
    unpack: bool
    ragged: bool
    cache_config: CacheConfig
    alignment: Alignment
    column: Hashable = None
    expected_columns: list[Hashable] | None = None

    @property
    def has_field_list(self) -> bool:
        return isinstance(self.fields, list | tuple)

    @property
    def field_names(self) -> list[Hashable]:
        if self.has_field_list:
            return list(self.fields)
        if self.fields is None:
            return []
        return [self.fields]


@dataclasses.dataclass(frozen=True)
class Part:
    """The rows that one dataset or group adds to an array: those of `readers`, end to end.

    Attributes:
        columns: A frame's labels, if all were asked for.
    """

    readers: list[Source]
    columns: list[Hashable] | None = None


PartReader = Callable[[Dataset | Group, ScannedFile, ReadOptions], Part]
