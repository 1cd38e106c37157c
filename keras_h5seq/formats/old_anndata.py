"""The tables of AnnData before 0.7: records, whose categories lie apart in `uns`."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Hashable

import numpy as np

from keras_h5seq.formats import columns, dense
from keras_h5seq.formats.anndata import has_link
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.formats.values import Categories, decoded_text, reader_of, whole
from keras_h5seq.index.dataset import Dataset
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.readers.composed import Derived

# A table's key, whose first group is the folder that holds `uns` too.
_TABLE = re.compile(r"(.*/|)(?:obs|var|raw\.var)")


def applies(table: Dataset, file: ScannedFile, options: ReadOptions) -> bool:
    """Whether any of the fields asked for holds codes of categories."""
    return any(_categories_key(table, name, file) for name in options.field_names)


def read(table: Dataset, file: ScannedFile, options: ReadOptions) -> Part:
    return columns.picked(table, options, functools.partial(_column, table, file, options))


def _column(table: Dataset, file: ScannedFile, options: ReadOptions, name: Hashable) -> Part:
    part = dense.read(table, file, dataclasses.replace(options, fields=name))
    key = _categories_key(table, name, file)
    if key is None:
        return part
    values = whole(reader_of(file, key))
    is_text = values.dtype.kind in "OS"
    if is_text:
        values = decoded_text(values)
    has_gaps = is_text or any(np.any(whole(codes) < 0) for codes in part.readers)
    categories = Categories.of(values, has_gaps, f"The column {name!r} of {table.label}")
    return Part([Derived([codes], categories) for codes in part.readers])


def _categories_key(table: Dataset, name: Hashable, file: ScannedFile) -> str | None:
    match = _TABLE.fullmatch(table.key)
    if not match or name not in (table.dtype.names or ()):
        return None
    key = f"{match[1]}uns/{name}_categories"
    if table.dtype[str(name)].kind in "iu" and file.ask(MetadataQuery.of(has_link, key)):
        return key
    return None
