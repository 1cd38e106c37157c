"""Labels as their positions in a list of classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.array.views.elementwise import Elementwise
from keras_h5seq.array.views.labels import PerDataset
from keras_h5seq.io.cache_paths import digest_of
from keras_h5seq.names import as_text, listing
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads
from keras_h5seq.rows import Array, Rows, as_rows

_SAMPLES_AT_ONCE = 256


class Encoded(View):
    def __init__(self, base: Lazy, codes: Array, classes: Array) -> None:
        super().__init__(base, digest_of(classes.tolist()))
        self._codes, self._files, self.dtype = codes, base.present_files(), np.dtype(np.int64)

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        self.base.verify(Selection(rows), context)
        if self.present_files() == self._files:
            return self._codes[rows].astype(np.int64)
        assert self.classes is not None  # the program itself has written to the file since
        numbering = _Numbering(self.classes.tolist(), is_fixed=True)
        return numbering(self.base[rows], self.locate, rows)

    def translate(self, selection: Selection) -> SourceReads:
        return []  # the codes are in memory

    def verify(self, selection: Selection, context: BatchContext | None) -> None:
        self.base.verify(selection.limited(0), context)


class _Numbering:
    """Numbers labels in the order of `known`; unless fixed, it adds others as it meets them."""

    def __init__(self, known: list[Any], *, is_fixed: bool) -> None:
        self.numbers, self._is_fixed = {as_text(each): n for n, each in enumerate(known)}, is_fixed
        if len(self.numbers) != len(known):
            raise ValueError(f"`classes` must all differ, but got {listing(known)}.")

    def __call__(self, labels: Array, locate: Callable[[int], str], rows: range | Rows) -> Array:
        if labels.dtype == object:
            seen: dict[Any, int] = {}
            places = np.array([seen.setdefault(each, len(seen)) for each in labels.flat], np.int64)
            distinct = list(seen)
        else:
            unique, places = np.unique(labels.ravel(), return_inverse=True)
            distinct = unique.tolist()
        numbers = np.empty(len(distinct), np.int64)
        for place, label in enumerate(map(as_text, distinct)):
            is_missing = label is None or label != label
            if is_missing or (self._is_fixed and label not in self.numbers):
                where = locate(int(rows[(places == place).argmax() * len(labels) // labels.size]))
                fault = (
                    "missing"
                    if is_missing
                    else f"not in `classes`, which are {listing(list(self.numbers))}"
                )
                raise ValueError(
                    f"The label {label!r:.80} in {where} is {fault}. Add or mend it, or leave "
                    "those rows out with take()."
                )
            numbers[place] = self.numbers.setdefault(label, len(self.numbers))
        return numbers[places].reshape(labels.shape)


def encoded(base: Lazy, classes: Any) -> Lazy:
    dtype = base.dtype if base.element is None else base.element
    if dtype.kind not in "biufOSU":
        raise TypeError(f"encode() needs numbers or text, but {base.label} holds {dtype} rows.")
    # Samples of symbols are encoded as they are read, and keep their shapes and their mask.
    is_by_batch = base.element is not None or (dtype.kind in "SU" and base.unpadded() is not None)
    if isinstance(classes, str | bytes | set | frozenset):
        raise TypeError(f"`classes` must be a list of labels, in order, but got {classes!r:.80}.")
    numbering = _Numbering([] if classes is None else list(classes), is_fixed=classes is not None)
    if isinstance(base, PerDataset):
        codes = numbering(base.values, base.catalog.name, base.used)
    elif is_by_batch:
        codes = _look_through(base, numbering)
    else:
        codes = _read_all(base, numbering)
    found = list(numbering.numbers)
    if classes is None:
        try:
            order = sorted(range(len(found)), key=found.__getitem__)
        except TypeError:
            raise TypeError(
                f"The labels of {base.label} mix text and numbers. Pass `classes`."
            ) from None
        codes, found = np.argsort(order).astype(codes.dtype)[codes], [found[n] for n in order]
    listed = np.array(found, object if any(isinstance(each, str) for each in found) else None)
    result: Lazy
    if isinstance(base, PerDataset):
        result = PerDataset(base, base.used, codes, digest_of(found))
    elif is_by_batch:
        result = Elementwise(_Encoder(found, base.label), [base])
    else:
        result = Encoded(base, codes.astype(np.min_scalar_type(len(found))), listed)
    result.classes = listed
    return result


class _Encoder:
    def __init__(self, classes: list[Any], label: str) -> None:
        self._numbering, self._label = _Numbering(classes, is_fixed=True), label

    def __call__(self, labels: Array) -> Array:
        return self._numbering(labels, lambda _: self._label, range(len(labels)))


def _look_through(base: Lazy, numbering: _Numbering) -> Rows:
    """Have `numbering` meet every label. No codes are kept."""
    with notify.progress("Reading labels", base.shape[0]) as advance:
        for start in range(0, base.shape[0], _SAMPLES_AT_ONCE):
            rows = np.arange(start, min(start + _SAMPLES_AT_ONCE, base.shape[0]))
            samples = [each.ravel() for each in base[rows]]
            numbering(np.concatenate(samples), base.locate, rows.repeat(list(map(len, samples))))
            advance(len(rows))
    return np.zeros(0, np.int64)


def _read_all(base: Lazy, numbering: _Numbering) -> Array:
    needed = 8 * int(np.prod(base.shape, dtype=float))
    machine.require_memory(needed, f"Encoding {base.label}", "Encode it before cutting it up.")
    codes = np.empty(base.shape, np.int32)
    with notify.progress("Reading labels", base.shape[0]) as advance:
        for block in base.blocks():
            labels = base[as_rows(block)]
            codes[block.start : block.stop] = numbering(labels, base.locate, block)
            advance(len(block))
    return codes
