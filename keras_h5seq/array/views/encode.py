"""Labels as their positions in a list of classes."""

from __future__ import annotations

import math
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
from keras_h5seq.rows import Array, Rows

_SAMPLES_AT_ONCE = 256


class Encoded(View):
    """The labels of `base`, as codes that were all worked out once and are held in memory."""

    has_own_values = True
    traces_boxes = True

    def __init__(self, base: Lazy, codes: Array, classes: Array) -> None:
        super().__init__(base, digest_of(classes.tolist()))
        self.dtype = np.dtype(np.int64)
        self._codes = codes
        self._files = base.present_files()

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        self.base.verify(Selection(rows), context)
        if self.present_files() == self._files:
            return self._codes[rows].astype(np.int64)
        # The program itself has written to the file since, so the labels are read again.
        assert self.classes is not None
        numbering = _Numbering(self.classes.tolist(), is_fixed=True)
        return numbering(self.base[rows], self.locate, rows)

    def translate(self, selection: Selection) -> SourceReads:
        return []  # the codes are in memory

    def verify(self, selection: Selection, context: BatchContext | None) -> None:
        self.base.verify(selection.limited(0), context)


class _Numbering:
    """Numbers labels in the order of `known`; unless fixed, it adds others as it meets them."""

    def __init__(self, known: list[Any], *, is_fixed: bool) -> None:
        self.numbers = {as_text(label): number for number, label in enumerate(known)}
        self._is_fixed = is_fixed
        if len(self.numbers) != len(known):
            raise ValueError(f"`classes` must all differ, but got {listing(known)}.")

    def __call__(self, labels: Array, locate: Callable[[int], str], rows: range | Rows) -> Array:
        """The number of each label. For errors, `locate` names one of their `rows`."""
        distinct, places = _distinct(labels)
        numbers = np.empty(len(distinct), np.int64)
        for place, label in enumerate(map(as_text, distinct)):
            if fault := self._fault_of(label):
                first_value = (places == place).argmax()
                row = int(rows[first_value * len(labels) // labels.size])
                raise ValueError(
                    f"The label {label!r:.80} in {locate(row)} is {fault}. Add or mend it, or "
                    "leave those rows out with take()."
                )
            numbers[place] = self.numbers.setdefault(label, len(self.numbers))
        return numbers[places].reshape(labels.shape)

    def _fault_of(self, label: Any) -> str:
        if label is None or label != label:
            return "missing"
        if self._is_fixed and label not in self.numbers:
            return f"not in `classes`, which are {listing(list(self.numbers))}"
        return ""


def _distinct(labels: Array) -> tuple[list[Any], Rows]:
    """The distinct labels, and the position among them of each label, flattened."""
    if labels.dtype != object:
        unique, places = np.unique(labels.ravel(), return_inverse=True)
        return unique.tolist(), places
    seen: dict[Any, int] = {}  # objects may not sort
    places = np.array([seen.setdefault(label, len(seen)) for label in labels.flat], np.int64)
    return list(seen), places


def encoded(base: Lazy, classes: Any) -> Lazy:
    """The labels of `base` as positions in `classes`, by default in all its labels, sorted."""
    dtype = base.value_dtype
    if dtype.kind not in "biufOSUT":
        raise TypeError(f"encode() needs numbers or text, but {base.label} holds {dtype} rows.")
    # Samples of symbols are encoded as they are read, and keep their shapes and their mask.
    is_by_batch = base.is_ragged or (dtype.kind in "SU" and base.unpadded() is not None)
    if isinstance(classes, str | bytes | set | frozenset):
        raise TypeError(f"`classes` must be a list of labels, in order, but got {classes!r:.80}.")
    if classes is None:
        numbering = _Numbering([], is_fixed=False)
    else:
        numbering = _Numbering(list(classes), is_fixed=True)

    if isinstance(base, PerDataset):
        codes = numbering(base.values, base.catalog.name, base.used)
    elif is_by_batch:
        codes = _look_through(base, numbering)
    else:
        codes = _read_all(base, numbering)
    labels = list(numbering.numbers)
    if classes is None:
        labels, codes = _in_sorted_order(labels, codes, base)
    has_text = any(isinstance(label, str) for label in labels)
    class_array = np.array(labels, object if has_text else None)

    result: Lazy
    if isinstance(base, PerDataset):
        result = PerDataset(base, base.used, codes, digest_of(labels))
    elif is_by_batch:
        result = Elementwise(_Encoder(labels, base.label), [base])
    else:
        result = Encoded(base, codes.astype(np.min_scalar_type(len(labels))), class_array)
    result.classes = class_array
    return result


def _in_sorted_order(labels: list[Any], codes: Array, base: Lazy) -> tuple[list[Any], Array]:
    """The labels sorted, and the codes numbered again to match."""
    try:
        order = sorted(range(len(labels)), key=labels.__getitem__)
    except TypeError:
        raise TypeError(
            f"The labels of {base.label} mix text and numbers. Pass `classes`."
        ) from None
    new_codes = np.argsort(order).astype(codes.dtype)
    return [labels[position] for position in order], new_codes[codes]


class _Encoder:
    """Encodes a batch of labels."""

    def __init__(self, classes: list[Any], label: str) -> None:
        self._numbering = _Numbering(classes, is_fixed=True)
        self._label = label

    def __call__(self, labels: Array) -> Array:
        return self._numbering(labels, lambda _: self._label, range(len(labels)))


def _look_through(base: Lazy, numbering: _Numbering) -> Rows:
    """Have `numbering` meet every label. No codes are kept."""
    with notify.progress("Reading labels", base.shape[0]) as advance:
        for start in range(0, base.shape[0], _SAMPLES_AT_ONCE):
            rows = np.arange(start, min(start + _SAMPLES_AT_ONCE, base.shape[0]))
            samples = [sample.ravel() for sample in base[rows]]
            row_of_each_label = rows.repeat([len(sample) for sample in samples])
            numbering(np.concatenate(samples), base.locate, row_of_each_label)
            advance(len(rows))
    return np.zeros(0, np.int64)


def _read_all(base: Lazy, numbering: _Numbering) -> Array:
    """The code of every label."""
    needed = 8 * math.prod(base.shape)
    machine.require_memory(needed, f"Encoding {base.label}", "Encode it before cutting it up.")
    codes = np.empty(base.shape, np.int32)
    with notify.progress("Reading labels", base.shape[0]) as advance:
        for block in base.blocks():
            labels = base[block]
            codes[block.start : block.stop] = numbering(labels, base.locate, block)
            advance(len(block))
    return codes
