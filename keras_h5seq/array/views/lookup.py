"""Values from a table, found by each row's label and not by its position."""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.adapters import InMemory
from keras_h5seq.array.in_memory import in_memory
from keras_h5seq.array.lazy import Lazy, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.array.tracing import trace_all_rows
from keras_h5seq.array.views.labels import PerDataset
from keras_h5seq.names import as_text, listing
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.composed import ArraySource
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads, owned
from keras_h5seq.rows import Array, Rows, as_rows, objects

NO_DEFAULT: Any = ...
# Longer strings of digits are left as text.
_MOST_DIGITS = 98


class LookedUp(View):
    """Row `r` is `table[places[r]]`, or `default` where that is -1."""

    has_own_values = True

    def __init__(self, labels: Lazy, table: Lazy, places: Rows, default: Any) -> None:
        super().__init__(labels)
        self.inputs = (table,)
        self.cache_config = self.cache_config.for_this_run()
        self.shape = (labels.shape[0], *table.shape[1:])
        self.dtype = table.dtype
        self.element = table.element
        self.rank = table.rank
        self._table = table
        self._places = places
        self._files = labels.present_files()
        self._default = None
        if default is not NO_DEFAULT:
            if table.is_ragged:
                raise TypeError(
                    f"The rows of {table.label} are ragged, so they have no default. Call pad() "
                    "first."
                )
            self.dtype = _with_room_for(default, table.dtype)
            self._default = np.broadcast_to(np.array(default, self.dtype), self.shape[1:])

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        self.base.verify(Selection(rows), context)
        if self.base.present_files() != self._files:
            raise OSError(
                f"{self.label} has been written to since lookup() read it. Call that again."
            )
        places = self._places[rows]
        found = self._table.read(Selection(places.clip(0)), context)
        values = owned(found, self.element).astype(self.dtype, copy=False)
        if self._default is not None:
            values[places < 0] = self._default
        return values

    def translate(self, selection: Selection) -> SourceReads:
        return [(self._table, Selection(self._places[selection.rows].clip(0)))]

    def shapes(self) -> Rows:
        if self.is_ragged:
            return self._table.shapes()[self._places]
        return super().shapes()

    def regions_beneath(self, regions: Regions) -> RegionsBeneath:
        """A table is meant to serve both sides of a split, unless it holds windows or patches."""
        yield self.base, regions
        if self._table_has_pieces:
            regions = regions.by_row()
            places = self._places[regions.starts]
            yield self._table, regions.moved(places, places + 1).pick(places >= 0)

    @cached_property
    def _table_has_pieces(self) -> bool:
        return any(trail.crosses_pieces for trail in trace_all_rows(self._table))

    def close(self) -> None:
        super().close()
        self.base.close()


def looked_up(base: Lazy, values: Any, keys: Any, default: Any) -> Lazy:
    """For each label in `base`, the value that has it as its key."""
    if base.is_ragged or any(size != 1 for size in base.shape[1:]):
        raise TypeError(
            f"lookup() needs one label a row, but {base.label} has rows of shape {base.shape[1:]}."
        )
    table, key_list = _table_of(values, keys)
    labels, label_of_row = _labels_of(base)
    places = _places_of(labels, key_list)
    if default is NO_DEFAULT and (places < 0).any():
        unknown = np.flatnonzero(places < 0).tolist()
        absent = list(dict.fromkeys(labels[position] for position in unknown))
        raise KeyError(
            f"{len(absent):,} labels of {base.label} have no key: {listing(absent)}. The keys look "
            f"like {listing(key_list[:3])}. Pass `default`, or leave those rows out with take()."
        )
    return LookedUp(base, table, places[label_of_row], default)


def _labels_of(base: Lazy) -> tuple[list[Any], Rows]:
    """A list of labels, which may be shorter than the rows, and each row's position in it."""
    label_of_row = np.arange(base.shape[0])
    if isinstance(base, PerDataset):
        labels = base.values.ravel()
        label_of_row = base.positions_of(label_of_row)
    else:
        labels = np.concatenate([base[as_rows(block)].ravel() for block in base.blocks()])
    if labels.dtype.kind in "biuf":  # few distinct ones, as a rule
        labels, inverse = np.unique(labels, return_inverse=True)
        label_of_row = inverse[label_of_row]
    return _plain(labels), label_of_row


def _table_of(values: Any, keys: Any) -> tuple[Lazy, list[Any]]:
    """The values as an array, and the key of each of its rows."""
    if keys is None and isinstance(values, Mapping):
        keys = objects(values)
        values = list(values.values())
    elif keys is None and hasattr(values, "iloc"):
        keys = values.index
    elif keys is None:
        raise TypeError(
            "lookup() needs a dict, a Series or a DataFrame, or an array with `keys`, but got a "
            f"{type(values).__name__} alone."
        )
    if not isinstance(values, Lazy):
        array = in_memory(values, "values")
        if array.dtype.kind in "SU":
            array = array.astype(object)
        values = InMemory(ArraySource(array))
    if isinstance(keys, list | tuple):
        keys = objects(keys)
    key_list = _plain(np.asarray(keys).ravel())
    if len(key_list) != values.shape[0]:
        raise ValueError(
            f"`keys` must hold one key for each of the {values.shape[0]:,} values, but holds "
            f"{len(key_list):,}."
        )
    return values, key_list


def _plain(labels: Array) -> list[Any]:
    """Labels as Python values, with text as `str`."""
    values: list[Any] = labels.tolist()
    if set(map(type, values)) <= {str, int, float}:
        return values
    return list(map(as_text, values))


def _places_of(labels: list[Any], keys: list[Any]) -> Rows:
    """Where each label is among the keys, or -1. Digits match integers, on either side."""
    labels_have_text = str in map(type, labels)
    keys_have_text = str in map(type, keys)
    if labels_have_text != keys_have_text:
        labels = list(map(_as_number, labels))
        keys = list(map(_as_number, keys))
    places = dict(zip(keys, range(len(keys)), strict=True))
    if len(places) < len(keys):
        twice = [key for key, count in collections.Counter(keys).items() if count > 1]
        raise ValueError(
            f"Each key must come once, but {len(twice):,} come again: {listing(twice)}. Drop the "
            "duplicates."
        )
    return np.fromiter(map(places.get, labels, itertools.repeat(-1)), np.int64, len(labels))


def _as_number(label: Any) -> Any:
    """The integer that a string of digits stands for; any other label as it is."""
    is_short_text = isinstance(label, str) and len(label) <= _MOST_DIGITS
    if is_short_text and label.removeprefix("-").isdecimal():
        return int(label)
    return label


def _with_room_for(default: Any, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype`, or a wider one if it cannot hold the default."""
    given = np.asarray(default)
    if given.dtype == dtype:
        return dtype
    if given.dtype.kind not in "biufc" or dtype.kind not in "biufc":
        return np.dtype(object)
    with np.errstate(all="ignore"):
        if dtype.kind in "fc" or (given.astype(dtype) == given).all():
            return dtype
    return np.result_type(dtype, given.dtype)


def warn_of_reordered_index(name: str, index: Any, catalogs: Iterable[Catalog]) -> None:
    """Warn if the index of a pandas source names the datasets or files, but in another order."""
    if type(index).__name__ == "RangeIndex":
        return
    for catalog in catalogs:
        if len(catalog.keys) < 2:
            continue
        labels = [str(label) for label in _plain(np.asarray(index))]
        for names in _ways_to_name(catalog):
            if labels[0] not in names or len(set(labels)) < 2 or not set(labels) <= set(names):
                continue
            name_of_row = objects(names)[catalog.dataset_of(np.arange(len(labels)))]
            if (name_of_row != objects(labels)).any():
                notify.warn(
                    f"The index of `{name}` holds the names in {catalog.label}, but in another "
                    "order, and rows are paired by position. To pair them by name, pass "
                    f"{name}=x.names(pattern).lookup(table)."
                )
            return


def _ways_to_name(catalog: Catalog) -> Iterator[list[str]]:
    """The names by which a table may know each dataset: parts of its key, or of its file's path."""
    file_paths = [catalog.files[owner].path for owner in catalog.owners.tolist()]
    for paths in (catalog.keys, file_paths):
        yield paths
        base_names = [os.path.basename(path) for path in paths]
        yield base_names
        yield [name.partition(".")[0] for name in base_names]
        folders = [os.path.dirname(path) for path in paths]
        yield folders
        yield [os.path.basename(folder) for folder in folders]
