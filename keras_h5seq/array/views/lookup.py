"""Values from a table, found by each row's label and not by its position."""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.adapters import InMemory
from keras_h5seq.array.in_memory import in_memory
from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.array.views.labels import PerDataset
from keras_h5seq.names import as_text, decoded, listing
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.composed import ArraySource
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads, owned
from keras_h5seq.rows import Array, Rows, as_rows, objects

NO_DEFAULT: Any = ...


class LookedUp(View):
    """Row `r` is `table[places[r]]`, or `default` where that is -1."""

    def __init__(self, labels: Lazy, table: Lazy, places: Rows, default: Any) -> None:
        super().__init__(labels)
        self.inputs, self._table, self._places = (table,), table, places
        self.cache_config, self._files = self.cache_config.for_this_run(), labels.present_files()
        self.shape, self.dtype = (labels.shape[0], *table.shape[1:]), table.dtype
        self.element, self.rank, self._default = table.element, table.rank, None
        if default is not NO_DEFAULT:
            if table.element is not None:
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
        return super().shapes() if self.element is None else self._table.shapes()[self._places]

    def close(self) -> None:
        super().close()
        self.base.close()


def looked_up(base: Lazy, values: Any, keys: Any, default: Any) -> Lazy:
    if base.element is not None or any(size != 1 for size in base.shape[1:]):
        raise TypeError(
            f"lookup() needs one label a row, but {base.label} has rows of shape {base.shape[1:]}."
        )
    table, listed = _table_of(values, keys)
    if isinstance(base, PerDataset):
        labels = base.values.ravel()
        of_row = base.used.searchsorted(base.catalog.dataset_of(np.arange(base.shape[0])))
    else:
        labels = np.concatenate([base[as_rows(b)].ravel() for b in base.blocks()])
        of_row = np.arange(base.shape[0])
    if labels.dtype.kind in "biuf":  # few distinct ones, as a rule
        labels, inverse = np.unique(labels, return_inverse=True)
        of_row = inverse[of_row]
    wanted = _plain(labels)
    places = _places_of(wanted, listed)
    if default is NO_DEFAULT and (places < 0).any():
        absent = list(dict.fromkeys(wanted[n] for n in np.flatnonzero(places < 0).tolist()))
        raise KeyError(
            f"{len(absent):,} labels of {base.label} have no key: {listing(absent)}. The keys look "
            f"like {listing(listed[:3])}. Pass `default`, or leave those rows out with take()."
        )
    return LookedUp(base, table, places[of_row], default)


def _table_of(values: Any, keys: Any) -> tuple[Lazy, list[Any]]:
    if keys is None and isinstance(values, Mapping):
        values, keys = list(values.values()), objects(values)
    elif keys is None and hasattr(values, "iloc"):
        keys = values.index
    elif keys is None:
        raise TypeError(
            "lookup() needs a dict, a Series or a DataFrame, or an array with `keys`, but got a "
            f"{type(values).__name__} alone."
        )
    if not isinstance(values, Lazy):
        array = in_memory(values, "values")
        values = InMemory(ArraySource(array.astype(object) if array.dtype.kind in "SU" else array))
    listed = _plain(objects(keys) if isinstance(keys, list | tuple) else np.asarray(keys).ravel())
    if len(listed) != values.shape[0]:
        raise ValueError(
            f"`keys` must hold one key for each of the {values.shape[0]:,} values, but holds "
            f"{len(listed):,}."
        )
    return values, listed


def _plain(labels: Array) -> list[Any]:
    listed: list[Any] = labels.tolist()
    if labels.dtype.kind == "S":
        return list(map(decoded, listed))
    return listed if set(map(type, listed)) <= {str, int, float} else list(map(as_text, listed))


def _places_of(labels: list[Any], keys: list[Any]) -> Rows:
    """Where each label is among the keys, or -1. Digits match integers, on either side."""
    if {str in map(type, each) for each in (labels, keys)} == {True, False}:
        labels, keys = ([_as_number(each) for each in side] for side in (labels, keys))
    places = dict(zip(keys, range(len(keys)), strict=True))
    if len(places) < len(keys):
        twice = [key for key, count in collections.Counter(keys).items() if count > 1]
        raise ValueError(
            f"Each key must come once, but {len(twice):,} come again: {listing(twice)}. Drop the "
            "duplicates."
        )
    return np.fromiter(map(places.get, labels, itertools.repeat(-1)), np.int64, len(labels))


def _as_number(label: Any) -> Any:
    return (
        int(label)
        if isinstance(label, str) and len(label) < 99 and label.removeprefix("-").isdecimal()
        else label
    )


def _with_room_for(default: Any, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype`, or a wider one if it cannot hold the default."""
    given = np.asarray(default)
    if given.dtype.kind not in "biufc" or dtype.kind not in "biufc":
        return dtype if given.dtype == dtype else np.dtype(object)
    with np.errstate(all="ignore"):
        fits = dtype.kind in "fc" or bool((given.astype(dtype) == given).all())
    return dtype if fits else np.result_type(dtype, given.dtype)


def warn_of_reordered_index(name: str, index: Any, catalogs: Iterable[Catalog]) -> None:
    """For a pandas source whose index names the datasets or the files, but in another order."""
    if type(index).__name__ == "RangeIndex":
        return
    for catalog in (each for each in catalogs if len(each.keys) > 1):
        labels = [str(each) for each in _plain(np.asarray(index))]
        paths = [catalog.files[owner].path for owner in catalog.owners.tolist()]
        for texts, part in (
            (texts, part) for texts in (catalog.keys, paths) for part in _NAME_PARTS
        ):
            names = list(map(part, texts))
            if labels[0] in names and len(distinct := set(labels)) > 1 and distinct <= set(names):
                if (
                    objects(names)[catalog.dataset_of(np.arange(len(labels)))] != objects(labels)
                ).any():
                    notify.warn(
                        f"The index of `{name}` holds the names in {catalog.label}, but in another "
                        "order, and rows are paired by position. To pair them by name, pass "
                        f"{name}=x.names(pattern).lookup(table)."
                    )
                return


# The parts of a dataset's or a file's path by which a table may know it.
_NAME_PARTS: tuple[Callable[[str], str], ...] = (
    str,
    os.path.basename,
    lambda path: os.path.basename(path).partition(".")[0],
    os.path.dirname,
    lambda path: os.path.basename(os.path.dirname(path)),
)
