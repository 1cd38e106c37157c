"""Tests that each row must pass, and the rows that fail them, in a sample or among all rows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from keras_h5seq.rows import Array, Rows


@dataclasses.dataclass(frozen=True)
class Failures:
    """What a message says of the rows that failed a test.

    Attributes:
        count: Such as "3 of 600 rows sampled".
        first: Where the first of them is stored.
        range: Such as "from 0 to 7", of all the values that were tested.
    """

    count: str
    first: str
    range: str


@dataclasses.dataclass(eq=False)
class RowTest:
    """A test of the array called `name`. `is_bad` marks its values or its rows that fail."""

    name: str
    is_bad: Callable[[Array], Array]
    describe: Callable[[Failures], str]
    _positions: list[Rows] = dataclasses.field(default_factory=list)
    _tested_count: int = 0
    _lowest: float = math.inf
    _highest: float = -math.inf

    @property
    def positions(self) -> Rows:
        """The positions in the view of the rows that have failed."""
        return np.concatenate([np.zeros(0, np.int64), *self._positions])

    def run(self, arrays: Mapping[str, Array], positions: Rows) -> None:
        values = arrays.get(self.name)
        if values is None:
            return
        self._tested_count += len(positions)
        self._lowest = min(self._lowest, float(np.fmin.reduce(values, axis=None)))
        self._highest = max(self._highest, float(np.fmax.reduce(values, axis=None)))
        is_bad = self.is_bad(values)
        if not is_bad.any():
            return
        # Where `preprocess` has joined the samples of a batch, any of them may be at fault.
        if len(values) == len(positions):
            positions = positions[is_bad.reshape(len(values), -1).any(axis=1)]
        self._positions.append(positions)

    def problems(self, locate: Callable[[str, int], str], is_full: bool) -> Iterator[str]:
        """The message, if any row has failed. `locate` takes a name and a position in the view."""
        positions = self.positions
        if len(positions):
            scope = "rows" if is_full else "rows sampled"
            count = f"{len(positions):,} of {self._tested_count:,} {scope}"
            first = locate(self.name, int(positions.min()))
            yield self.describe(
                Failures(count, first, f"from {self._lowest:g} to {self._highest:g}")
            )


def finite(name: str) -> Iterator[RowTest]:
    def test_for(what: str, is_bad: Callable[[Array], Array]) -> RowTest:
        def describe(failures: Failures) -> str:
            return (
                f"`{name}` holds {what} in {failures.count}, first in {failures.first}. One is "
                "enough to make the loss NaN: replace them in `preprocess`, or leave those rows "
                "out with `subset`."
            )

        return RowTest(name, is_bad, describe)

    yield test_for("NaN", np.isnan)
    yield test_for("infinity", np.isinf)


def one_hot(name: str) -> RowTest:
    def is_bad(values: Array) -> Array:
        return np.asarray(np.abs(values.sum(axis=-1, dtype=np.float64) - 1) > 0.01)

    def describe(failures: Failures) -> str:
        return (
            f"One-hot rows must sum to 1, but {failures.count} from `{name}` do not, first in "
            f"{failures.first}. Mend those labels; if a row may have several classes, train with "
            "binary_crossentropy."
        )

    return RowTest(name, is_bad, describe)


def binary_targets(name: str) -> RowTest:
    def describe(failures: Failures) -> str:
        return (
            f"binary_crossentropy needs targets from 0 to 1, but `{name}` runs {failures.range}, "
            f"first in {failures.first}. Renumber two classes as 0 and 1; for more, use "
            "sparse_categorical_crossentropy."
        )

    return RowTest(name, lambda values: (values < 0) | (values > 1), describe)


def sparse_labels(name: str, class_count: int, ignored_class: int | None) -> RowTest:
    def is_bad(values: Array) -> Array:
        return np.asarray(_is_no_index(values, class_count) & (values != ignored_class))

    def describe(failures: Failures) -> str:
        return (
            f"The model's output has {class_count} classes, so labels must be integers from 0 to "
            f"{class_count - 1}, but `{name}` runs {failures.range}, first in {failures.first}. "
            "Renumber them in `preprocess`, or widen the last layer."
        )

    return RowTest(name, is_bad, describe)


def embedded_ids(name: str, layer_name: str, id_count: int) -> RowTest:
    def describe(failures: Failures) -> str:
        return (
            f"The Embedding {layer_name!r} takes ids from 0 to {id_count - 1:,}, but `{name}` runs "
            f"{failures.range}, and has others in {failures.count}, first in {failures.first}. "
            "Some backends read those as zeros or NaN. Raise `input_dim`, or renumber the ids."
        )

    return RowTest(name, lambda values: _is_no_index(values, id_count), describe)


def weights(name: str) -> RowTest:
    def describe(failures: Failures) -> str:
        return (
            f"`{name}` is negative in {failures.count}, first in {failures.first}, so training "
            "would raise the loss of those rows. Mend those weights, or set them to 0."
        )

    return RowTest(name, lambda values: values < 0, describe)


def _is_no_index(values: Array, count: int) -> Array:
    """NaN is left to its own test."""
    has_fraction = values % 1 > 0 if values.dtype.kind == "f" else False
    return np.asarray((values < 0) | (values >= count) | has_fraction)
