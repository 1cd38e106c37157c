"""Helpers for testing code that uses or subclasses `H5Sequence`, from pytest or unittest.

With pytest, the fixtures `h5_file` and `h5_loader` need no import.
"""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from keras_h5seq import H5Array, H5Sequence, write_h5
from keras_h5seq.array.in_memory import in_memory
from keras_h5seq.diagnosis.contract import assert_loader_contract
from keras_h5seq.sequence import nests
from keras_h5seq.sequence.core import shortfall_of

__all__ = ["assert_loader_contract", "assert_matches_arrays", "make_loader"]


def make_loader(
    directory: str | os.PathLike[str],
    x: Any,
    y: Any = None,
    *,
    cls: type[H5Sequence] = H5Sequence,
    **options: Any,
) -> H5Sequence:
    """Write `x` and `y` to a new file in `directory`; return `cls(file, x, y, **options)` on it.

    Each may be an array, or a tuple, list or dict of arrays. A list of samples that differ in
    length, or an object array of them, reaches `preprocess` ragged, or is padded if there is none.
    """
    arrays: dict[str, Any] = {}

    def store(values: Any, name: str) -> str:
        """Add one array to those that will be written, and return the name of its dataset."""
        key = name
        if name not in ("x", "y"):  # one of several inputs or targets
            key = f"{name[0]}{len(arrays)}"
        if not isinstance(values, list):
            values = in_memory(values, name)
        arrays[key] = values
        return key

    keys = []
    for name, part in _given(x, y).items():
        # A list of strings is data here, where the loader would take it for names.
        if _is_text(part) or _is_ragged(part):
            keys.append(store(part, name))
        else:
            keys.append(nests.build(store, part, name))
    path = write_h5(Path(directory, f"{uuid.uuid4().hex}.h5"), arrays)

    def padded_if_ragged(key: str) -> H5Array | str:
        if _is_ragged(arrays[key]):
            return H5Array(path, key).pad()
        return key

    if cls.preprocess is H5Sequence.preprocess and cls.__getitem__ is H5Sequence.__getitem__:
        keys = nests.mapped(padded_if_ragged, keys)
    try:
        return cls(path, *keys, **options)
    except TypeError as error:
        if cls.__init__ is H5Sequence.__init__:
            raise
        name = cls.__name__
        raise TypeError(
            f"{name}(file, {', '.join(map(repr, keys))}) failed: {error}. If the class has "
            "arguments of its own, write the file with the fixture h5_file, or with write_h5, and "
            f"call it yourself: {name}(h5_file(images=x, labels=y))."
        ) from error


def assert_matches_arrays(loader: H5Sequence, x: Any, y: Any = None) -> None:
    """Assert that `predict` and `evaluate` would get exactly the rows of `x` and `y`, in order.

    That is the loader's `ordered()` view, after `preprocess`. Floats may differ by rounding.
    """
    __tracebackhide__ = True
    parts = [nests.build(in_memory, part, name) for name, part in _given(x, y).items()]
    expected = dict(nests.batch_leaves(parts))
    view = loader.ordered()
    for name, values in expected.items():
        if len(values) != view.num_samples:
            raise AssertionError(f"The loader has {view.num_samples} rows, `{name}` {len(values)}.")
    if shortfall := shortfall_of(view):
        raise AssertionError(shortfall)
    start = 0
    for index in range(len(view)):
        actual = dict(nests.batch_leaves(view[index][: len(parts)]))
        if actual.keys() != expected.keys():
            raise AssertionError(f"The loader gives {list(actual)}, not {list(expected)}.")
        for name, leaf in actual.items():
            _assert_rows_match(name, leaf, expected[name][start : start + len(leaf)], start)
        start += len(leaf)


def _given(x: Any, y: Any) -> dict[str, Any]:
    if y is None:
        return {"x": x}
    return {"x": x, "y": y}


def _is_text(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and isinstance(values[0], str | bytes)


def _is_ragged(values: Any) -> bool:
    """Whether `values` holds samples of differing lengths, and not several inputs of one length."""
    if isinstance(values, np.ndarray) and values.dtype == object:
        return all(map(_has_axes, values))
    if isinstance(values, list) and all(map(_has_axes, values)):
        return len({len(sample) for sample in values}) > 1
    return False


def _has_axes(sample: Any) -> bool:
    return isinstance(sample, list | tuple | np.ndarray) and np.ndim(sample) > 0


def _assert_rows_match(name: str, actual: Any, expected: Any, start: int) -> None:
    __tracebackhide__ = True
    if actual.shape != expected.shape:
        raise AssertionError(
            f"Rows of `{name}` have shape {actual.shape[1:]}, not {expected.shape[1:]}."
        )
    if actual.dtype.kind == "f":
        rounding = 4 * np.finfo(actual.dtype).eps
        same = np.isclose(actual, expected.astype(actual.dtype), rounding, 0, equal_nan=True)
    else:
        same = actual == expected
    if not same.all():
        row = int(np.argwhere(~same)[0, 0])
        raise AssertionError(
            f"Row {start + row} of `{name}` is {actual[row]}, but should be {expected[row]}."
        )
