"""Where each column of a pandas `to_hdf` frame is stored, in fixed and in table format."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import h5py
import numpy as np

from keras_h5seq.formats.fields import Field
from keras_h5seq.formats.pickles import load_data
from keras_h5seq.formats.values import Categories
from keras_h5seq.io.bitfields import read_attribute, read_box
from keras_h5seq.io.h5py_files import HDF5_ERRORS, damaged
from keras_h5seq.names import decoded
from keras_h5seq.rows import Array

KINDS = ("frame", "series", "frame_table", "series_table")
_CODES_AT_ONCE = 2**20


@dataclasses.dataclass(frozen=True)
class FrameBlock:
    """Columns that are stored together.

    Attributes:
        dataset: The name of the dataset in the frame's group.
        axis: The axis that counts rows.
        convert: From stored values to those pandas gives.
    """

    dataset: str
    field: Field = dataclasses.field(default_factory=Field)
    axis: int = 0
    convert: Callable[[Array], Array] | None = None
    is_pickled: bool = False

    def dtype_from(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype of the columns, given that of the dataset."""
        empty = self.field.empty_of(stored)
        if self.convert:
            return self.convert(empty).dtype
        return empty.dtype


class FrameColumn(NamedTuple):
    """A column's label, its block, and its position in that block."""

    label: Hashable
    block: FrameBlock
    position: int


@dataclasses.dataclass(frozen=True)
class Frame:
    """A DataFrame or a Series, with its columns in order."""

    columns: list[FrameColumn]
    num_rows: int
    is_series: bool

    @property
    def labels(self) -> list[Hashable]:
        return [column.label for column in self.columns]


@dataclasses.dataclass(frozen=True)
class _CastColumn:
    dtype: str

    def __call__(self, values: Array) -> Array:
        return values.astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class _TextColumn:
    encoding: str
    missing: str | None

    def __call__(self, values: Array) -> Array:
        texts = [decoded(raw, self.encoding) for raw in values.ravel().tolist()]
        with_gaps = [np.nan if text == self.missing else text for text in texts]
        return np.array(with_gaps, dtype=object).reshape(values.shape)


def canonical(label: Hashable) -> Hashable:
    """A label that equals itself: any missing one, NaN or None, becomes None."""
    if isinstance(label, tuple):
        return tuple(map(canonical, label))
    if isinstance(label, float) and math.isnan(label):
        return None
    return label


def describe_frame(group: h5py.Group, label: str) -> Frame:
    kind = _text(group, "pandas_type") or ""
    try:
        if kind.endswith("_table"):
            return _table(group, label, is_series=kind == "series_table")
        return _fixed(group, label, is_series=kind == "series")
    except (*HDF5_ERRORS, IndexError) as error:
        if label in str(error):
            raise
        raise damaged(f"The pandas frame {label}", repr(error)) from error


def _text(node: h5py.HLObject, name: str) -> str | None:
    """An attribute as text; None if it is missing, or is a pickled None."""
    if name not in node.attrs:
        return None
    value = node.attrs[name]
    if isinstance(value, h5py.Empty):
        return ""
    text = decoded(value) if isinstance(value, bytes) else str(value)
    if text == "N.":
        return None
    return text


def _encoding(group: h5py.Group) -> str:
    return _text(group, "encoding") or "utf-8"


def _conversion(pandas_dtype: str | None) -> _CastColumn | None:
    if pandas_dtype == "bool":
        return _CastColumn("bool")
    time = re.match(r"(datetime64|timedelta64)(?:\[(\w+))?", pandas_dtype or "")
    if not time:
        return None
    kind, unit = time.groups("ns")
    return _CastColumn(f"{kind}[{unit}]")


def _fixed(group: h5py.Group, label: str, is_series: bool) -> Frame:
    """A frame that was saved with format="fixed": a dataset for each type of column."""
    index_name = "index" if is_series else "axis1"
    if index_name not in group:  # a MultiIndex
        index_name += "_label0"
    row_index = group[index_name]
    if "shape" in row_index.attrs:  # pandas writes a stand-in for an empty array
        return Frame([], 0, is_series)
    if is_series:
        block = _fixed_block(group, "values")
        num_rows = 1 if block.is_pickled else len(group["values"])
        column = FrameColumn(_text(group, "name") or 0, block, position=0)
        return Frame([column], num_rows, is_series=True)
    columns = {}
    num_rows = len(row_index)
    for number in range(int(group.attrs["nblocks"])):
        block = _fixed_block(group, f"block{number}_values")
        for position, name in enumerate(_fixed_labels(group, f"block{number}_items", label)):
            if name in columns:
                raise _shared_names(label)
            columns[name] = FrameColumn(name, block, position)
        if not block.is_pickled:  # a pickled row index has a length of 1
            num_rows = group[block.dataset].shape[block.axis]
    names = _fixed_labels(group, "axis0", label)
    return Frame([columns[name] for name in names], num_rows, is_series=False)


def _fixed_block(group: h5py.Group, name: str) -> FrameBlock:
    node = group[name]
    if not isinstance(node, h5py.Dataset) or "PSEUDOATOM" in node.attrs:
        return FrameBlock(name, is_pickled=True)
    pandas_dtype = _text(node, "value_type")
    if node.id.get_type().get_class() == h5py.h5t.BITFIELD:
        pandas_dtype = "bool"
    axis = 0 if read_attribute(node, "transposed") else node.ndim - 1
    return FrameBlock(name, axis=axis, convert=_conversion(pandas_dtype))


def _fixed_labels(group: h5py.Group, name: str, label: str) -> list[Hashable]:
    """The labels of the index that is stored under `name`."""
    if _text(group, f"{name}_variety") == "multi":
        levels = []
        for level in range(int(group.attrs[f"{name}_nlevels"])):
            values = _fixed_labels(group, f"{name}_level{level}", label)
            codes = group[f"{name}_label{level}"][()]
            levels.append(_decoded_codes(codes, values))
        return list(zip(*levels, strict=True))
    dataset = group[name]
    if "PSEUDOATOM" in dataset.attrs:
        raise ValueError(
            f"The column names of {label} are of mixed types, so pandas pickled them, and loading "
            "them could run code from the file. Save the frame again with "
            "frame.rename(columns=str), or with format='table'."
        )
    labels = read_box(dataset).tolist()
    if _text(dataset, "kind") == "category":
        categories = _fixed_labels(group, f"{name}_categories", label)
        return _decoded_codes(labels, categories)
    if dataset.dtype.kind in "SO":
        encoding = _encoding(group)
        labels = [decoded(raw, encoding) if isinstance(raw, bytes) else raw for raw in labels]
    missing = _text(dataset, "nan_rep") or None
    return [None if name == missing else canonical(name) for name in labels]


def _decoded_codes(codes: Iterable[int], values: list[Hashable]) -> list[Hashable]:
    return [None if code < 0 else values[code] for code in codes]


def _shared_names(label: str) -> ValueError:
    return ValueError(f"{label} has columns that share a name. Rename them and save it again.")


def _table(group: h5py.Group, label: str, is_series: bool) -> Frame:
    """A frame that was saved with format="table": one dataset of records."""

    def unpickled(node: h5py.HLObject, name: str) -> Any:
        return load_data(bytes(node.attrs[name]), label)

    table = group["table"]
    axis, all_names = unpickled(group, "non_index_axes")[0]
    if axis != 1:
        raise ValueError(
            f"{label} was saved with axes=[1], so the file has a row for each of its columns. Save "
            "it again without `axes`."
        )
    columns: dict[Hashable, list[FrameColumn]] = {}
    for field in unpickled(group, "values_cols"):
        block = FrameBlock("table", Field((field,)), convert=_table_conversion(group, field, label))
        for position, name in enumerate(map(canonical, unpickled(table, f"{field}_kind"))):
            columns.setdefault(name, []).append(FrameColumn(name, block, position))
    # The levels of a row MultiIndex are stored as if they were columns.
    levels = []
    if isinstance(group.attrs.get("levels"), bytes):
        levels = unpickled(group, "levels")
    names = [canonical(name) for name in all_names if name not in levels]
    if any(len(columns[name]) > 1 for name in names):
        raise _shared_names(label)
    return Frame([columns[name][0] for name in names], len(table), is_series)


def _table_conversion(group: h5py.Group, field: str, label: str) -> Callable[[Array], Array] | None:
    table = group["table"]
    if _text(table, f"{field}_meta") == "category":
        return _categories(group, field, label)
    if table.dtype[field].base.kind == "S":
        missing = _text(table, f"{field}_nan_rep")
        if missing is None and not read_attribute(group, "data_col_nan_rep"):
            missing = _text(group, "nan_rep") or "nan"
        return _TextColumn(_encoding(group), missing)
    return _conversion(_text(table, f"{field}_dtype"))


def _categories(group: h5py.Group, field: str, label: str) -> Categories:
    series = group.get(f"meta/{field}/meta")
    if series is None:  # every value is missing
        return Categories.of(np.zeros(0), has_gaps=True, label=label)
    values = read_box(series["table"])["values"]
    if convert := _table_conversion(series, "values", label):
        values = convert(values)
    has_gaps = values.dtype.kind not in "iub" or _has_missing_codes(group["table"], field)
    return Categories.of(np.asarray(values), has_gaps, label)


def _has_missing_codes(table: h5py.Dataset, field: str) -> bool:
    codes = table.fields(field)
    starts = range(0, len(table), _CODES_AT_ONCE)
    return any(codes[start : start + _CODES_AT_ONCE].min() < 0 for start in starts)
