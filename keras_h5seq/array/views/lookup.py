"""Values from a table, found by each row's label and not by its position."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_h5seq.array.adapters import InMemory
from keras_h5seq.array.in_memory import in_memory
from keras_h5seq.array.lazy import Lazy, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.array.tracing import trace_all_rows
from keras_h5seq.array.views.key_index import ABSENT, KeyIndex, hashable
from keras_h5seq.array.views.labels import PerDataset
from keras_h5seq.names import listing
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.composed import ArraySource
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads, owned
from keras_h5seq.rows import Array, Rows, objects

NO_DEFAULT: Any = ...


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
    table, keys = _table_of(values, keys)
    index = KeyIndex(keys)
    if isinstance(base, PerDataset):
        places = index.places_of(base.values.ravel())[base.positions_of(np.arange(base.shape[0]))]
    else:
        blocks = (base[block].ravel() for block in base.blocks())
        places = np.concatenate(list(map(index.places_of, blocks)))
    absent_rows = np.flatnonzero(places == ABSENT)
    if default is NO_DEFAULT and len(absent_rows):
        absent = list(dict.fromkeys(hashable(base[absent_rows].ravel())))
        raise KeyError(
            f"{len(absent):,} labels of {base.label} have no key: {listing(absent)}. The keys look "
            f"like {listing(hashable(keys[:3]))}. Pass `default`, or leave those rows out with "
            "take()."
        )
    if len(absent_rows) == len(places):
        labels = hashable(base[absent_rows[:3]].ravel())
        raise KeyError(
            f"No label of {base.label} has a key, so every row would get the default. The labels "
            f"look like {listing(labels)}, and the keys like {listing(hashable(keys[:3]))}. Spell "
            "them alike, as names(pattern) can."
        )
    return LookedUp(base, table, places, default)


def _table_of(values: Any, keys: Any) -> tuple[Lazy, Array]:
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
    keys = np.asarray(keys).ravel()
    if len(keys) != values.shape[0]:
        raise ValueError(
            f"`keys` must hold one key for each of the {values.shape[0]:,} values, but holds "
            f"{len(keys):,}."
        )
    return values, keys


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
