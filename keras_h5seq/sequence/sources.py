"""Reading a batch from the arrays behind `x`, `y` and `sample_weight`."""

from __future__ import annotations

import copy
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq import users
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.stored import Stored
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.opening.request import ArrayRequest
from keras_h5seq.order.buckets import Buckets
from keras_h5seq.order.members import take
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.order.span import Share, Span
from keras_h5seq.prefetch.arrays import LoaderArrays
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.prefetch.indexing import IndexedViews, IndexingLoop
from keras_h5seq.prefetch.order import ReadOrder
from keras_h5seq.prefetch.prefetch import Prefetch
from keras_h5seq.prefetch.survey import close_prefetches
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import descendants, owned
from keras_h5seq.rows import Array, Rows
from keras_h5seq.sequence import nests
from keras_h5seq.sequence.parts import LoaderSource


def read_order_of(row_order: RowOrder, span: Span | None = None) -> ReadOrder:
    """The order in which a loop over `span` asks for rows; by default, a plain loop."""
    share = span.share if span else Share()
    per_epoch = max(1, len(row_order) // share.count)
    is_predictable = True
    if span:
        # A subclass's own `__len__` may promise more batches than the row order has.
        is_predictable = span.per_epoch <= per_epoch
        per_epoch = max(1, min(per_epoch, span.per_epoch))
    shards = math.prod(count for _, count in row_order.shards)
    per_pass = len(row_order)
    if row_order.is_random:
        per_pass = math.ceil(len(row_order.members) / row_order.batch_size)
    return ReadOrder(
        rows=row_order.rows_of_batches,
        per_epoch=per_epoch,
        per_pass=per_pass,
        is_random=row_order.is_random,
        is_predictable=is_predictable,
        first_index=share.index,
        index_step=share.count,
        processes=share.count * shards,
    )


def _read_all(
    lazies: Sequence[Lazy], rows: Rows, context: BatchContext, floatx: str | None
) -> list[Array]:
    """Some rows of each array. With `floatx`, floats come in that type."""
    selection = Selection(rows)
    batches = []
    for lazy in lazies:
        if floatx and lazy.dtype.kind == "f" and lazy.dtype != floatx:
            batches.append(lazy.read_as(np.dtype(floatx), selection, context))
        else:
            batches.append(owned(lazy.read(selection, context), lazy.element))
    return batches


def _depends_on_batch(array: Lazy) -> bool:
    return any(view.depends_on_batch for view in array.views_beneath())


def _with_text_as_objects(values: Array) -> Array:
    if values.dtype.kind in "SUT":
        return values.astype(object)
    return values


def _is_ragged(source: LoaderSource) -> bool:
    if isinstance(source, Lazy):
        return source.is_ragged
    return source.shape[1:] == () and isinstance(source[0], np.ndarray | list)


class Sources:
    """A loader's arrays. All its views share one.

    Attributes:
        parts: `(x,)`, `(x, y)` or `(x, y, sample_weight)`, each a source or a nest of them.
        request: The loader's `files` and their options, in which names are looked up.
        named: Every source, with a name such as `x['image']`.
        lazies: Those of the sources that are not NumPy arrays.
        stored: The stored arrays beneath the sources.
        row_bytes: The bytes in one row of all sources together.
        is_numeric: Whether all sources hold numbers, so that Keras can take them as they are.
        has_ragged: Whether the rows of any source differ in shape. `preprocess` may then join them.
    """

    # For each bucketed view, the sources for each of its buckets.
    _narrowed: weakref.WeakKeyDictionary[Buckets, list[Sources]] | None

    def __init__(self, parts: tuple[Any, ...], request: ArrayRequest | None) -> None:
        self.request = request
        self._set_parts(parts)
        _, first = self.named[0]
        self.num_rows = int(first.shape[0])
        beneath = dict.fromkeys(descendants(self.lazies))
        self.stored = [source for source in beneath if isinstance(source, Stored)]
        self.runs_user_code = any(lazy.has_user_code for lazy in self.lazies)
        self.arrays = LoaderArrays(
            self._read_first,
            {stored: stored.label for stored in self.stored},
            functools.partial(_read_all, self._read_first),
            any(map(_depends_on_batch, self._read_first)),
        )
        self._indexed = IndexedViews()
        self._indexed_count = 0
        self.join_arrays()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_narrowed": None}

    @property
    def catalogs(self) -> list[Catalog]:
        return [lazy.catalog for lazy in self.lazies if lazy.catalog]

    @property
    def has_computed_views(self) -> bool:
        """Whether any source is computed for each batch, from the arrays that are read first."""
        return bool(self._computed)

    def batch(
        self,
        row_order: RowOrder,
        epoch: int,
        index: int,
        prefetch: Prefetch | None,
        floatx: str | None,
    ) -> tuple[Any, Rows]:
        """All parts of a batch, and its row numbers. Plain `loader[i]` has no `prefetch`.

        Args:
            floatx: The type in which floats may come, if no code of the user's will see them first.
        """
        if prefetch is None:
            self._indexed_count += 1
            context = self._indexing_loop(row_order).context_for(epoch, index)
        elif (number := prefetch.order.number_of(epoch, index)) is None:
            context = BatchContext(is_in_loop=True)
        elif ready := prefetch.take_batch(number):
            rows, lazy_values = ready
            return self.as_parts(lazy_values, rows), rows
        else:
            context = prefetch.context_for(number)
        rows = row_order.rows(epoch, index)
        sources = self
        if row_order.bucketing is not None:
            sources = self.in_buckets(row_order)[row_order.bucket_of(rows[0])]
        values = _read_all(sources._read_first, rows, context, floatx)
        return sources.as_parts(values, rows), rows

    def watch_indexing(self) -> Callable[[], bool]:
        """A function that tells whether `loader[i]` has since been called more than once."""
        count = self._indexed_count
        return lambda: self._indexed_count > count + 1

    def as_parts(self, lazy_values: Sequence[Array], rows: Rows) -> Any:
        """A batch, from the values of the arrays that are read first, and from its rows."""
        if self._is_flat:
            return tuple(lazy_values)
        remaining = iter(lazy_values)

        def values_of(source: LoaderSource) -> Array:
            if isinstance(source, Lazy):
                return _with_text_as_objects(self._compute(source, remaining, rows))
            return _with_text_as_objects(source[rows])

        return nests.mapped(values_of, self.parts)

    def read(self, rows: Rows, part: int | slice = slice(None)) -> Any:
        """Read `rows` of all parts, or of one such as 0 for `x`. Strings come as objects."""
        return nests.mapped(lambda source: _with_text_as_objects(source[rows]), self.parts[part])

    def sizes_to_bucket(self) -> Array:
        """The number of real values in each row of the first padded source of `x`."""
        for _, source in nests.leaves(self.parts[0], "x"):
            if isinstance(source, Lazy) and (unpadded := source.unpadded()):
                sizes: Array = unpadded.shapes().prod(axis=1)
                self._require_all_are_cut(np.array([sizes.argmin()]))
                return sizes
        raise ValueError(
            f"bucket() goes by the first padded source of `x`, but {self.label('x')} is not "
            "padded, or not as its last step. Pass x=H5Array(..., ragged=True).pad()."
        )

    def _require_all_are_cut(self, rows: Rows) -> None:
        """Raise if a bucket of these rows would cut the padding of only some padded sources."""
        named = [(name, leaf) for name, leaf in self.named if isinstance(leaf, Lazy)]
        uncut = {name: leaf for name, leaf in named if leaf.padding and leaf.narrowed(rows) is leaf}
        if 0 < len(uncut) < sum(bool(leaf.padding) for _, leaf in named):
            name, leaf = next(iter(uncut.items()))
            raise ValueError(
                f"bucket() would cut the padding of other sources, but cannot follow that of "
                f"`{name}`, {leaf.label}, through the methods after pad(). Call pad() last."
            )

    def in_buckets(self, row_order: RowOrder) -> list[Sources]:
        """For each bucket, these sources padded only as far as its rows need."""
        buckets = row_order.buckets
        assert buckets is not None
        known = self._narrowed or weakref.WeakKeyDictionary()
        if buckets not in known:
            narrowed = []
            for number in range(len(buckets.counts)):
                positions = np.flatnonzero(buckets.numbers == number)
                narrowed.append(self._narrowed_to(take(row_order.members, positions)))
            known[buckets] = narrowed
            self._narrowed = known
        return known[buckets]

    def origins(self, rows: Rows, argument: str, kind: str) -> tuple[Catalog, Rows]:
        """The number of each row's file or dataset, as `kind` says, in the fullest catalog."""
        if kind not in ("file", "dataset") or not self.catalogs:
            raise ValueError(
                f"`{argument}` must be one value for each row or, for data in files, 'file' or "
                f"'dataset', but got {kind!r}."
            )
        catalog = max(self.catalogs, key=lambda candidate: len(candidate.keys))
        datasets = catalog.dataset_of(rows)
        if kind == "dataset":
            return catalog, datasets
        return catalog, catalog.owners[datasets]

    def locate(self, name: str, row: int) -> str:
        """Where a row of the source called `name`, or else of the first, is stored."""
        source = self._source_called(name)
        if isinstance(source, Lazy):
            return source.locate(row)
        return f"row {row:,}"

    def label(self, name: str) -> str:
        """The source called `name`, or else the first, as messages name it."""
        source = self._source_called(name)
        if isinstance(source, Lazy):
            return source.label
        return "the array in memory"

    def prepare(self, row_order: RowOrder) -> None:
        """Notice changed files and make copies here, once, and not in each worker."""
        for stored in self.stored:
            stored.refresh()
        self.arrays.prepare_copies(read_order_of(row_order))

    def join_arrays(self) -> None:
        """Until `close`, keep anyone else from removing the arrays' temporary copies."""
        for array in descendants(self.lazies, self.arrays.labels):
            users.join(array, self)

    def close(self) -> None:
        close_prefetches(self.arrays)
        self._indexed.clear()
        for array in descendants(self.lazies, self.arrays.labels):
            users.leave(array, self)
        for lazy in self.lazies:
            lazy.close()

    def _set_parts(self, parts: tuple[Any, ...]) -> None:
        self.parts = parts
        self.named: list[tuple[str, LoaderSource]] = list(nests.batch_leaves(parts))
        leaves = [source for _, source in self.named]
        self.row_bytes = sum(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in leaves)
        self.is_numeric = all(leaf.dtype.kind in "biufc" for leaf in leaves)
        self.has_ragged = any(map(_is_ragged, leaves))
        self.lazies = [leaf for leaf in leaves if isinstance(leaf, Lazy)]
        # Views such as `map` are computed for each batch, from inputs that may be read in groups.
        self._computed: set[Lazy] = set()
        self._read_first = [first for lazy in self.lazies for first in self._inputs_to_read(lazy)]
        is_read_whole = not self._computed and all(isinstance(part, Lazy) for part in parts)
        self._is_flat = self.is_numeric and is_read_whole
        self._narrowed = None

    def _compute(self, array: Lazy, values_read: Iterator[Array], rows: Rows) -> Array:
        if array not in self._computed:
            return next(values_read)
        batches = [self._compute(source, values_read, rows) for source in array.made_from]
        return array.from_inputs(batches, rows)

    def _inputs_to_read(self, array: Lazy) -> list[Lazy]:
        is_dense = not any(source.is_ragged for source in (array, *array.made_from))
        if not (array.is_from_same_rows and is_dense and _depends_on_batch(array)):
            return [array]
        self._computed.add(array)
        return [first for source in array.made_from for first in self._inputs_to_read(source)]

    def _indexing_loop(self, row_order: RowOrder) -> IndexingLoop:
        loop = self._indexed.loop_of(row_order)
        if loop is None:
            self.join_arrays()
            loop = self._indexed.begin_loop(row_order, self.arrays, read_order_of(row_order))
        return loop

    def _narrowed_to(self, rows: Rows) -> Sources:
        def narrow(source: LoaderSource) -> LoaderSource:
            if isinstance(source, Lazy):
                return source.narrowed(rows)
            return source

        narrowed = copy.copy(self)
        narrowed._set_parts(nests.mapped(narrow, self.parts))
        return narrowed

    def _source_called(self, name: str) -> LoaderSource:
        _, first = self.named[0]
        return dict(self.named).get(name, first)
