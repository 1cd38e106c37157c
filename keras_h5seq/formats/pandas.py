"""Where each column of a pandas `to_hdf` frame is stored, in fixed and in table format."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import h5py
import numpy as np

from keras_h5seq.formats.fields import Field
from keras_h5seq.formats.pickles import load_data
from keras_h5seq.formats.values import Categories
from keras_h5seq.io.h5py_files import HDF5_ERRORS, damaged
from keras_h5seq.rows import Array

KINDS = ("frame", "series", "frame_table", "series_table")


@dataclasses.dataclass(frozen=True)
class FrameBlock:
    """Columns that are stored together.

    Attributes:
        dataset: Its name in the frame's group.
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
        empty = self.field(np.empty(0, stored))
        return (self.convert(empty) if self.convert else empty).dtype


@dataclasses.dataclass(frozen=True)
class Frame:
    """Each column, in order: its label, its block and its position there."""

    columns: list[tuple[Hashable, FrameBlock, int]]
    num_rows: int
    is_series: bool

    @property
    def labels(self) -> list[Hashable]:
        return [label for label, _, _ in self.columns]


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
        text = [raw.decode(self.encoding, "replace") for raw in values.ravel().tolist()]
        found = [np.nan if each == self.missing else each for each in text]
        return np.array(found, dtype=object).reshape(values.shape)


def canonical(label: Any) -> Hashable:
    """A label that equals itself: any missing one, NaN or None, becomes None."""
    if isinstance(label, tuple):
        return tuple(map(canonical, label))
    known: Hashable = None if isinstance(label, float) and label != label else label
    return known


def describe_frame(group: h5py.Group, label: str) -> Frame:
    kind = _text(group, "pandas_type") or ""
    try:
        if kind.endswith("_table"):
            return _table(group, label, kind == "series_table")
        return _fixed(group, label, kind == "series")
    except (*HDF5_ERRORS, IndexError) as error:
        if label in str(error):
            raise
        raise damaged(f"The pandas frame {label}", repr(error)) from error


def _text(node: h5py.HLObject, name: str) -> str | None:
    if name not in node.attrs:
        return None
    value = node.attrs[name]
    if isinstance(value, h5py.Empty):
        return ""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return None if text == "N." else text  # a pickled None


def _encoding(group: h5py.Group) -> str:
    return _text(group, "encoding") or "utf-8"


def _conversion(pandas_dtype: str | None) -> _CastColumn | None:
    if pandas_dtype == "bool":
        return _CastColumn("bool")
    time = re.match(r"(datetime64|timedelta64)(?:\[(\w+))?", pandas_dtype or "")
    return _CastColumn(f"{time[1]}[{time[2] or 'ns'}]") if time else None


def _fixed(group: h5py.Group, label: str, is_series: bool) -> Frame:
    index = "index" if is_series else "axis1"
    rows = group[index if index in group else f"{index}_label0"]
    if "shape" in rows.attrs:  # pandas writes a stand-in for an empty array
        return Frame([], 0, is_series)
    if is_series:
        block = _fixed_block(group, "values")
        num_rows = 1 if block.is_pickled else len(group["values"])
        return Frame([(_text(group, "name") or 0, block, 0)], num_rows, True)
    places, num_rows = {}, len(rows)
    for number in range(int(group.attrs["nblocks"])):
        block = _fixed_block(group, f"block{number}_values")
        for position, name in enumerate(_fixed_labels(group, f"block{number}_items", label)):
            if name in places:
                raise _shared_names(label)
            places[name] = block, position
        if not block.is_pickled:  # a pickled row index has a length of 1
            num_rows = group[block.dataset].shape[block.axis]
    names = _fixed_labels(group, "axis0", label)
    return Frame([(name, *places[name]) for name in names], num_rows, False)


def _fixed_block(group: h5py.Group, name: str) -> FrameBlock:
    node = group[name]
    if not isinstance(node, h5py.Dataset) or "PSEUDOATOM" in node.attrs:
        return FrameBlock(name, is_pickled=True)
    is_bool = node.id.get_type().get_class() == h5py.h5t.BITFIELD
    axis = 0 if node.attrs.get("transposed", 0) else node.ndim - 1
    return FrameBlock(
        name, axis=axis, convert=_conversion("bool" if is_bool else _text(node, "value_type"))
    )


def _fixed_labels(group: h5py.Group, name: str, label: str) -> list[Hashable]:
    if _text(group, f"{name}_variety") == "multi":
        levels = []
        for level in range(int(group.attrs[f"{name}_nlevels"])):
            values = _fixed_labels(group, f"{name}_level{level}", label)
            codes = group[f"{name}_label{level}"][()]
            levels.append([None if code < 0 else values[code] for code in codes])
        return list(zip(*levels, strict=True))
    dataset = group[name]
    if "PSEUDOATOM" in dataset.attrs:
        raise ValueError(
            f"The column names of {label} are of mixed types, so pandas pickled them, and loading "
            "them could run code from the file. Save the frame again with "
            "frame.rename(columns=str), or with format='table'."
        )
    labels = dataset[()].tolist()
    if _text(dataset, "kind") == "category":
        categories = _fixed_labels(group, f"{name}_categories", label)
        return [None if code < 0 else categories[code] for code in labels]
    missing = _text(dataset, "nan_rep") or None
    labels = [e.decode(_encoding(group)) if isinstance(e, bytes) else e for e in labels]
    return [None if each == missing else canonical(each) for each in labels]


def _shared_names(label: str) -> ValueError:
    return ValueError(f"{label} has columns that share a name. Rename them and save it again.")


def _table(group: h5py.Group, label: str, is_series: bool) -> Frame:
    def plain(node: h5py.HLObject, name: str) -> Any:
        return load_data(bytes(node.attrs[name]), label)

    table, (axis, listed) = group["table"], plain(group, "non_index_axes")[0]
    if axis != 1:
        raise ValueError(
            f"{label} was saved with axes=[1], so the file has a row for each of its columns. Save "
            "it again without `axes`."
        )
    places: dict[Hashable, list[tuple[FrameBlock, int]]] = {}
    for field in plain(group, "values_cols"):
        block = FrameBlock("table", Field((field,)), convert=_table_conversion(group, field, label))
        for position, name in enumerate(plain(table, f"{field}_kind")):
            places.setdefault(canonical(name), []).append((block, position))
    # The levels of a row MultiIndex are stored as if they were columns.
    levels = plain(group, "levels") if isinstance(group.attrs.get("levels"), bytes) else []
    names = [canonical(name) for name in listed if name not in levels]
    if any(len(places[name]) > 1 for name in names):
        raise _shared_names(label)
    return Frame([(name, *places[name][0]) for name in names], len(table), is_series)


def _table_conversion(group: h5py.Group, field: str, label: str) -> Callable[[Array], Array] | None:
    table = group["table"]
    if _text(table, f"{field}_meta") == "category":
        return _categories(group, field, label)
    if table.dtype[field].base.kind == "S":
        missing = _text(table, f"{field}_nan_rep")
        if missing is None and not group.attrs.get("data_col_nan_rep", 0):
            missing = _text(group, "nan_rep") or "nan"
        return _TextColumn(_encoding(group), missing)
    return _conversion(_text(table, f"{field}_dtype"))


def _categories(group: h5py.Group, field: str, label: str) -> Categories:
    listed = group.get(f"meta/{field}/meta")
    if listed is None:  # every value is missing
        return Categories.of(np.zeros(0), True, label)
    values = listed["table"]["values"]
    convert = _table_conversion(listed, "values", label)
    values = convert(values) if convert else values
    has_gaps = values.dtype.kind not in "iub" or any(c.min() < 0 for c in _pieces(group, field))
    return Categories.of(np.asarray(values), has_gaps, label)


def _pieces(group: h5py.Group, field: str) -> Iterator[Array]:
    table = group["table"]
    for start in range(0, len(table), 2**20):
        yield table.fields(field)[start : start + 2**20]
