"""The arrays behind `x`, `y` and `sample_weight`, checked to line up row for row."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq import arguments, users
from keras_h5seq.array.adapters import lazy_from
from keras_h5seq.array.h5array import H5Array, lazy_of
from keras_h5seq.array.in_memory import in_memory
from keras_h5seq.array.lazy import Lazy, Overlap
from keras_h5seq.array.stored import Stored, open_stored
from keras_h5seq.array.views.lining_up import require_lined_up
from keras_h5seq.array.views.lookup import warn_of_reordered_index
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.opening.request import cache_option, keys_of, make_request
from keras_h5seq.order.buckets import Buckets
from keras_h5seq.order.members import take
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.order.span import Share, Span
from keras_h5seq.prefetch.arrays import LoaderArrays
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.prefetch.indexing import IndexingLoop
from keras_h5seq.prefetch.order import ReadOrder
from keras_h5seq.prefetch.registry import Registry
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import descendants, owned
from keras_h5seq.rows import Array, Rows
from keras_h5seq.sequence import nests

LoaderSource = Lazy | Array


@dataclasses.dataclass(frozen=True)
class _Name:
    key: str | None


def order_of(plan: RowOrder, span: Span | None = None) -> ReadOrder:
    """The order in which a loop over `span` asks for rows; by default, a plain loop."""
    share = span.share if span else Share()
    per_epoch = max(1, len(plan) // share.count)
    is_predictable = True
    if span:
        # A subclass's own `__len__` may promise more batches than the plan has.
        is_predictable = span.per_epoch <= per_epoch and not span.is_permuted
        per_epoch = max(1, min(per_epoch, span.per_epoch))
    shards = math.prod(count for _, count in plan.shards)
    return ReadOrder(
        name=plan.name,
        rows=plan.rows_of_each,
        per_epoch=per_epoch,
        per_pass=math.ceil(len(plan.members) / plan.batch_size) if plan.is_random else len(plan),
        is_random=plan.is_random,
        is_predictable=is_predictable,
        first_index=share.index,
        index_step=share.count,
        processes=share.count * shards,
    )


def _read_all(lazies: Sequence[Lazy], rows: Rows, context: BatchContext) -> list[Array]:
    selection = Selection(rows)
    return [owned(lazy.read(selection, context), lazy.element) for lazy in lazies]


def _with_text_as_objects(values: Array) -> Array:
    return values.astype(object) if values.dtype.kind in "SU" else values


class Sources:
    """The only place where the sequence meets `H5Array`.

    Attributes:
        parts: `(x,)`, `(x, y)` or `(x, y, sample_weight)`, each a source or a nest of them.
        options: Arguments of `H5Array`, for the sources that are names.
    """

    _narrowed: weakref.WeakKeyDictionary[Buckets, list[Sources]] | None

    def __init__(self, files: Any, given: tuple[Any, Any, Any], **options: Any) -> None:
        x, y, sample_weight = given
        arguments.flag("stack", options["stack"])
        arguments.choice("on_bad_files", options["on_bad_files"], ("error", "warn"))
        cache = cache_option(options["cache"])
        locking = arguments.optional_flag("locking", options["locking"])
        if files is None and x is None:
            raise TypeError(
                "H5Sequence needs data: pass files and dataset names, as in "
                "H5Sequence('train.h5', 'images', 'labels'), or arrays as x= and y=."
            )
        if sample_weight is not None and y is None:
            raise ValueError("`sample_weight` weighs the loss on `y`, but no `y` was given.")
        request = None if files is None else make_request(files, **options)

        indexes: dict[str, Any] = {}

        def opened(source: Any, name: str) -> LoaderSource | _Name:
            if isinstance(source, H5Array):
                return lazy_of(source)
            if source is not None and not isinstance(source, str):
                if hasattr(source, "iloc"):
                    indexes[name] = source.index
                return lazy_from(source, cache, locking) or in_memory(source, name)
            if request is None:
                raise TypeError(
                    f"`{name}` is the dataset name {source!r}, but no `files` were given. Pass "
                    f"the file first, or {name}=H5Array(path, key)."
                )
            return _Name(source)

        names = ("x", "y", "sample_weight")[: 1 + (y is not None) + (sample_weight is not None)]
        parts = tuple(nests.built(opened, *pair) for pair in zip(given, names, strict=False))
        keys = list(dict.fromkeys(s for _, s in nests.batch_leaves(parts) if isinstance(s, _Name)))
        if request and keys:
            requests = [dataclasses.replace(request, keys=keys_of(each.key)) for each in keys]
            stores = dict(zip(keys, open_stored(requests), strict=True))
            parts = nests.mapped(lambda s: stores[s] if isinstance(s, _Name) else s, parts)
        self._hold(parts)
        require_lined_up(self.named)
        self.num_rows = int(self.named[0][1].shape[0])
        for name, index in indexes.items():
            warn_of_reordered_index(name, index, self.catalogs)
        self.stored = list(
            dict.fromkeys(e for e in descendants(self._lazies) if isinstance(e, Stored))
        )
        self.runs_user_code = any(
            e.runs_user_code for e in descendants(self._lazies, self.stored) if isinstance(e, Lazy)
        )
        self.arrays = LoaderArrays(
            self._lazies,
            {stored: stored.label for stored in self.stored},
            functools.partial(_read_all, self._lazies),
            self.runs_user_code,
        )
        self.registry = Registry()
        self.join_arrays()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_narrowed": None}

    @property
    def catalogs(self) -> list[Catalog]:
        return [each.catalog for each in self._lazies if each.catalog]

    @property
    def overlaps(self) -> list[Overlap]:
        return [overlap for each in self._lazies for overlap in each.overlaps()]

    def batch(self, plan: RowOrder, epoch: int, index: int) -> tuple[Any, Rows]:
        """All parts of a batch, and its row numbers."""
        context = None
        for prefetch in self.registry.running:
            order = prefetch.order
            number = order.number_of(epoch, index) if order.name == plan.name else None
            if number is None:
                continue
            if ready := prefetch.take_batch(number):
                rows, lazy_values = ready
                return self.as_parts(lazy_values, rows), rows
            if not (context and context.prefetched):
                context = prefetch.context_for(number)
        context = context or self._indexing_loop(plan).context_for(epoch, index)
        rows = plan.rows(epoch, index)
        sources = self if plan.bucketing is None else self.in_buckets(plan)[plan.bucket_of(rows[0])]
        return sources.as_parts(_read_all(sources._lazies, rows, context), rows), rows

    def as_parts(self, lazy_values: Sequence[Array], rows: Rows) -> Any:
        """A batch, from its values in each lazy array and its rows in those that are in memory."""
        if self._is_flat:
            return tuple(lazy_values)
        remaining = iter(lazy_values)

        def values_of(source: LoaderSource) -> Array:
            values = next(remaining) if isinstance(source, Lazy) else source[rows]
            return _with_text_as_objects(values)

        return nests.mapped(values_of, self.parts)

    def read(self, rows: Rows, part: int | None = None) -> Any:
        """New arrays of `rows`, of all parts or of one. Strings come as objects."""
        parts = self.parts if part is None else self.parts[part]
        return nests.mapped(lambda source: _with_text_as_objects(source[rows]), parts)

    def sizes_to_bucket(self) -> Array:
        for _, source in nests.leaves(self.parts[0], "x"):
            if isinstance(source, Lazy) and (unpadded := source.unpadded()):
                return np.asarray(unpadded.shapes().prod(axis=1))
        raise ValueError(
            f"bucket() goes by the first padded source of `x`, but {self.label('x')} is not "
            "padded. Pass x=H5Array(..., ragged=True).pad()."
        )

    def in_buckets(self, plan: RowOrder) -> list[Sources]:
        """For each bucket, these sources padded only as far as its rows need."""
        buckets, known = plan.buckets, self._narrowed or weakref.WeakKeyDictionary()
        assert buckets is not None
        if buckets not in known:
            positions = (np.flatnonzero(buckets.numbers == n) for n in range(len(buckets.counts)))
            known[buckets] = [self._narrowed_to(take(plan.members, each)) for each in positions]
            self._narrowed = known
        return known[buckets]

    def origins(self, rows: Rows, argument: str, kind: str) -> tuple[Catalog, Rows]:
        """The number of each row's file or dataset, as `kind` says, in the fullest catalog."""
        if kind not in ("file", "dataset") or not self.catalogs:
            raise ValueError(
                f"`{argument}` must be one value for each row or, for data in files, 'file' or "
                f"'dataset', but got {kind!r}."
            )
        catalog = max(self.catalogs, key=lambda each: len(each.keys))
        datasets = catalog.dataset_of(rows)
        return catalog, datasets if kind == "dataset" else catalog.owners[datasets]

    def locate(self, name: str, row: int) -> str:
        """Where a row of the source called `name`, or else of the first, is stored."""
        source = self._called(name)
        return source.locate(row) if isinstance(source, Lazy) else f"row {row:,}"

    def label(self, name: str) -> str:
        """The source called `name`, or else the first, as messages name it."""
        source = self._called(name)
        return source.label if isinstance(source, Lazy) else "the array in memory"

    def prepare(self, plan: RowOrder) -> None:
        """Notice changed files and make copies here, once, and not in each worker."""
        for each in self.stored:
            each.refresh()
        self.arrays.prepare_copies(order_of(plan))

    def join_arrays(self) -> None:
        """Until `close`, keep anyone else from removing the arrays' temporary copies."""
        for array in descendants(self._lazies, self.arrays.labels):
            users.join(array, self)

    def close(self) -> None:
        self.registry.close()
        for array in descendants(self._lazies, self.arrays.labels):
            users.leave(array, self)
        for each in self._lazies:
            each.close()

    def _hold(self, parts: tuple[Any, ...]) -> None:
        self.parts, self.named = parts, list[tuple[str, LoaderSource]](nests.batch_leaves(parts))
        self.row_bytes = sum(math.prod(s.shape[1:]) * s.dtype.itemsize for _, s in self.named)
        self._lazies = [source for _, source in self.named if isinstance(source, Lazy)]
        self.is_numeric = all(source.dtype.kind in "biufc" for _, source in self.named)
        self._is_flat = self.is_numeric and all(isinstance(part, Lazy) for part in parts)
        self._narrowed = None

    def _indexing_loop(self, plan: RowOrder) -> IndexingLoop:
        loop = self.registry.indexed.get(plan.name)
        if loop is None:
            self.join_arrays()
            loop = self.registry.begin_indexing(self.arrays, order_of(plan))
        return loop

    def _narrowed_to(self, rows: Rows) -> Sources:
        narrow = copy.copy(self)
        narrow._hold(
            nests.mapped(lambda s: s.narrowed(rows) if isinstance(s, Lazy) else s, self.parts)
        )
        return narrow

    def _called(self, name: str) -> LoaderSource:
        return dict(self.named).get(name, self.named[0][1])
