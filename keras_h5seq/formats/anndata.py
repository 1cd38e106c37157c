"""The columns of AnnData's `obs` and `var`: categories, nullable values and text."""

from __future__ import annotations

import numpy as np

from keras_h5seq.formats.values import Categories, Masked, decoded_text, reader_of, whole
from keras_h5seq.index.dataset import Dataset, Group
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.tree import Tree
from keras_h5seq.readers.composed import Derived
from keras_h5seq.readers.source import Source


def column(record: Dataset | Group, frame: Group, file: ScannedFile) -> Source | None:
    """None if this is no such column, or a plain one."""
    kind = str(record.attrs.get("encoding-type"))
    if kind == "categorical":
        return _categorical(f"{record.key}/codes", f"{record.key}/categories", file)
    if kind.startswith("nullable-"):
        values, mask = (reader_of(file, f"{record.key}/{name}") for name in ("values", "mask"))
        return Masked.over(_as_text(values), mask, record.label)
    if isinstance(record, Group) or frame.attrs.get("encoding-type") != "dataframe":
        return None
    listed = f"{frame.key}/__categories/{record.key.rpartition('/')[2]}"  # before AnnData 0.8
    if file.ask(MetadataQuery.of(has_link, listed)):
        return _categorical(record.key, listed, file)
    return _as_text(reader_of(file, record.key)) if record.dtype.kind in "OS" else None


def has_link(tree: Tree, key: str) -> bool:
    return tree.has_link(key)


def _as_text(reader: Source) -> Source:
    return Derived([reader], decoded_text) if reader.dtype.kind in "OS" else reader


def _categorical(codes_key: str, listed_key: str, file: ScannedFile) -> Source:
    codes, (listed,) = reader_of(file, codes_key), file.records([listed_key])
    values = whole(_as_text(reader_of(file, listed_key + "/values" * isinstance(listed, Group))))
    has_gaps = values.dtype.kind not in "iub" or bool(np.any(whole(codes) < 0))
    return Derived([codes], Categories.of(values, has_gaps, file.dataset(codes_key).label))
