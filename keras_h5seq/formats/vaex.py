"""The columns that vaex exports: a group each, with its `data`, and strings as Arrow has them."""

from __future__ import annotations

import itertools

import numpy as np

from keras_h5seq.formats.sparse import require_ascending
from keras_h5seq.formats.values import Masked, reader_of, whole
from keras_h5seq.index.dataset import Dataset, Group
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.tree import Tree
from keras_h5seq.names import decoded
from keras_h5seq.readers.composed import ArraySource
from keras_h5seq.readers.source import Source, read_spans
from keras_h5seq.rows import Array, Rows, bounds_of, objects

_PARTS = {"data", "mask", "indices", "null_bitmap"}


def column(record: Dataset | Group, file: ScannedFile) -> Source | None:
    """The values of a column; None if `record` is not a column of vaex's."""
    if not isinstance(record, Group):
        return None
    parts = file.ask(MetadataQuery.of(column_parts, record.key))
    if not parts:
        return None
    data = reader_of(file, f"{record.key}/data")
    if "indices" in parts:
        offsets = whole(reader_of(file, f"{record.key}/indices")).astype(np.int64)
        require_ascending(offsets, data.shape[0], f"The string offsets of {record.label}")
        data = _Strings(data, offsets)
    if "null_bitmap" in parts:
        bits = whole(reader_of(file, f"{record.key}/null_bitmap")).view(np.uint8)
        is_null = np.unpackbits(bits, count=data.shape[0], bitorder="little") == 0
        return Masked.over(data, ArraySource(is_null), record.label)
    if "mask" in parts:
        return Masked.over(data, reader_of(file, f"{record.key}/mask"), record.label)
    return data


def column_parts(tree: Tree, key: str) -> list[str]:
    """The names in a group, if they are those of a column; else none."""
    names = [link.name for link in tree.links(tree.open(key), key)]
    if "data" in names and set(names) <= _PARTS:
        return names
    return []


class _Strings(Source):
    """Row `r` is the text in `letters[offsets[r]:offsets[r + 1]]`."""

    def __init__(self, letters: Source, offsets: Rows) -> None:
        self._letters = letters
        self._offsets = offsets
        self.files = letters.files
        self.shape = (len(offsets) - 1,)
        self.dtype = np.dtype(object)

    def read_rows(self, rows: Rows) -> Array:
        starts = self._offsets[rows]
        lengths = self._offsets[rows + 1] - starts
        letters = read_spans(self._letters, starts, lengths).tobytes()
        spans = itertools.pairwise(bounds_of(lengths).tolist())
        return objects(decoded(letters[start:stop]) for start, stop in spans)
