"""The arrays behind `x`, `y` and `sample_weight`, checked to line up row for row."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
import weakref
from typing import Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.adapters import lazy_from
from keras_h5seq.array.catalog import Catalog
from keras_h5seq.array.h5array import H5Array, lazy_of
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.pairing import require_paired, require_same_patches
from keras_h5seq.array.request import cache_option, keys_of, make_request
from keras_h5seq.array.stored import open_stored
from keras_h5seq.order.buckets import Buckets
from keras_h5seq.order.members import take
from keras_h5seq.order.plan import Plan
from keras_h5seq.readers import cache as copies
from keras_h5seq.rows import Array, Coming, Rows
from keras_h5seq.sequence import nests
from keras_h5seq.sequence.in_memory import in_memory

Source = Lazy | Array


@dataclasses.dataclass(frozen=True)
class _Name:
    key: str | None


class Sources:
    """The only place where the sequence meets `H5Array`.

    Attributes:
        parts: `(x,)`, `(x, y)` or `(x, y, sample_weight)`, each a source or a nest of them.
        options: `stack`, `cache`, `locking` and `storage_options`, for the sources that are names.
    """

    _narrowed: weakref.WeakKeyDictionary[Buckets, list[Sources]] | None

    def __init__(self, files: Any, given: tuple[Any, Any, Any], **options: Any) -> None:
        x, y, sample_weight = given
        arguments.flag("stack", options["stack"])
        cache, locking = (
            cache_option(options["cache"]),
            arguments.optional_flag("locking", options["locking"]),
        )
        if files is None and x is None:
            raise TypeError(
                "H5Sequence needs data: pass files and dataset names, as in "
                "H5Sequence('train.h5', 'images', 'labels'), or arrays as x= and y=."
            )
        if sample_weight is not None and y is None:
            raise ValueError("`sample_weight` weighs the loss on `y`, but no `y` was given.")
        request = None if files is None else make_request(files, **options)

        def opened(source: Any, name: str) -> Source | _Name:
            if isinstance(source, H5Array):
                return lazy_of(source)
            if source is not None and not isinstance(source, str):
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
        self.num_rows, self._warned = self._common_length(), list[bool]()
        self.is_numeric = all(source.dtype.kind in "biufc" for _, source in self.named)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_narrowed": None}

    @property
    def catalogs(self) -> list[Catalog]:
        return [each.catalog for each in self._lazies if each.catalog]

    @property
    def overlaps(self) -> list[tuple[Any, Rows | None]]:
        return [overlap for each in self._lazies for overlap in each.overlaps()]

    def batch(self, plan: Plan, epoch: int, index: int, rows: Rows) -> Any:
        """All parts at `rows`, which are those of that batch."""
        coming = Coming(
            *((plan.name, epoch), index, len(plan), len(rows), plan.batch_size * self.row_bytes),
            len(plan.members) / self.num_rows,
            lambda batches: np.concatenate(
                [rows if n == index else plan.rows(epoch, n) for n in batches]
            ),
        )
        for each in self._lazies:
            each.expect(coming)
        if plan.buckets is None:
            return self.read(rows)
        return self.in_buckets(plan)[plan.bucket_of(rows[0])].read(rows)

    def read(self, rows: Rows, part: int | None = None) -> Any:
        """New arrays of `rows`, of all parts or of one. Strings come as objects."""

        def rows_of(source: Source) -> Array:
            values = source.read(rows) if isinstance(source, Lazy) else source[rows]
            return values.astype(object) if values.dtype.kind in "SU" else values

        token = copies.warned.set(self._warned)
        try:
            return nests.mapped(rows_of, self.parts if part is None else self.parts[part])
        finally:
            copies.warned.reset(token)

    def sizes_to_bucket(self) -> Array:
        for _, source in nests.leaves(self.parts[0], "x"):
            if isinstance(source, Lazy) and (unpadded := source.unpadded()):
                return np.asarray(unpadded.shapes().prod(axis=1))
        raise ValueError(
            f"bucket() goes by the first padded source of `x`, but {self.label('x')} is not "
            "padded. Pass x=H5Array(..., ragged=True).pad()."
        )

    def in_buckets(self, plan: Plan) -> list[Sources]:
        """For each bucket, these sources padded only as far as its rows need."""
        buckets, known = plan.buckets, self._narrowed or weakref.WeakKeyDictionary()
        assert buckets is not None
        if buckets not in known:
            positions = (np.flatnonzero(buckets.numbers == n) for n in range(len(buckets.counts)))
            known[buckets] = [self._narrowed_to(take(plan.members, each)) for each in positions]
            self._narrowed = known
        return known[buckets]

    def locate(self, name: str, row: int) -> str:
        """Where a row of the source called `name`, or else of the first, is stored."""
        source = self._called(name)
        return source.locate(row) if isinstance(source, Lazy) else f"row {row:,}"

    def label(self, name: str) -> str:
        """The source called `name`, or else the first, as messages name it."""
        source = self._called(name)
        return source.label if isinstance(source, Lazy) else "the array in memory"

    def prepare(self, num_rows: int) -> None:
        token = copies.warned.set(self._warned)
        try:
            for each in self._lazies:
                each.prepare(num_rows / self.num_rows)
        finally:
            copies.warned.reset(token)

    def close(self) -> None:
        for each in self._lazies:
            each.close()

    def _hold(self, parts: tuple[Any, ...]) -> None:
        self.parts, self.named = parts, list[tuple[str, Source]](nests.batch_leaves(parts))
        self.row_bytes = sum(math.prod(s.shape[1:]) * s.dtype.itemsize for _, s in self.named)
        self._lazies = [source for _, source in self.named if isinstance(source, Lazy)]
        self._narrowed = None

    def _narrowed_to(self, rows: Rows) -> Sources:
        narrow = copy.copy(self)
        narrow._hold(
            nests.mapped(lambda s: s.narrowed(rows) if isinstance(s, Lazy) else s, self.parts)
        )
        return narrow

    def _called(self, name: str) -> Source:
        return dict(self.named).get(name, self.named[0][1])

    def _common_length(self) -> int:
        stored = [(name, source) for name, source in self.named if isinstance(source, Lazy)]
        pairs = [((a, b), one, other) for (a, one), (b, other) in itertools.combinations(stored, 2)]
        for pair in pairs:
            require_same_patches(*pair)
        (first_name, first), *others = self.named
        for name, source in others:
            if source.shape[0] != first.shape[0]:
                remedy = (
                    "Windows line up if each series gives as many. For a series that is one step "
                    "longer, take windows one step longer, or give the shorter one pad=(0, 1)."
                    if self.overlaps
                    else "If samples lie along another axis, pass H5Array(..., axis=-1); if each "
                    "dataset is one sample, pass stack=True."
                )
                raise ValueError(
                    f"`{first_name}` and `{name}` must have the same number of rows, but "
                    f"{self.label(first_name)} has {first.shape[0]:,} and {self.label(name)} has "
                    f"{source.shape[0]:,}. {remedy}"
                )
        for names, one, other in pairs:
            if one.catalog and other.catalog and one.catalog is not other.catalog:
                require_paired(names, one.catalog, other.catalog)
        return int(first.shape[0])
