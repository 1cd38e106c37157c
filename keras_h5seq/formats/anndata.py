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
    """The values of one column of `frame`. None if it is not AnnData's, or needs no decoding."""
    encoding = str(record.attrs.get("encoding-type"))
    if encoding == "categorical":
        return _categorical(f"{record.key}/codes", f"{record.key}/categories", file)
    if encoding.startswith("nullable-"):
        values = reader_of(file, f"{record.key}/values")
        mask = reader_of(file, f"{record.key}/mask")
        return Masked.over(_as_text(values), mask, record.label)
    if isinstance(record, Group) or frame.attrs.get("encoding-type") != "dataframe":
        return None
    name = record.key.rpartition("/")[2]
    categories_key = f"{frame.key}/__categories/{name}"  # before AnnData 0.8
    if file.ask(MetadataQuery.of(has_link, categories_key)):
        return _categorical(record.key, categories_key, file)
    if record.dtype.kind in "OS":
        return _as_text(reader_of(file, record.key))
    return None


def has_link(tree: Tree, key: str) -> bool:
    return tree.has_link(key)


def _as_text(reader: Source) -> Source:
    """`reader`, with any bytes decoded to `str`."""
    if reader.dtype.kind in "OS":
        return Derived([reader], decoded_text)
    return reader


def _categorical(codes_key: str, categories_key: str, file: ScannedFile) -> Source:
    codes = reader_of(file, codes_key)
    (record,) = file.records([categories_key])
    if isinstance(record, Group):  # the categories are a nullable array themselves
        categories_key += "/values"
    values = whole(_as_text(reader_of(file, categories_key)))
    has_gaps = values.dtype.kind not in "iub" or bool(np.any(whole(codes) < 0))
    return Derived([codes], Categories.of(values, has_gaps, file.dataset(codes_key).label))
