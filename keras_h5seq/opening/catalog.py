"""Which dataset of which file each row of an array comes from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from keras_h5seq.index.dataset import label_of
from keras_h5seq.io.file import File
from keras_h5seq.rows import Rows, bounds_of, run_of

# Who put an array's files, or its keys, in their order: the user, a glob, or no one, as there is
# only one.
OrderedBy = Literal["listed", "matched", "single"]


@dataclasses.dataclass(frozen=True)
class Catalog:
    """Dataset `d` is `keys[d]` in `files[owners[d]]`, and holds rows `bounds[d]:bounds[d + 1]`.

    Attributes:
        picks: If the array takes those rows in another order, the row behind each of its own.
        left_out: The positions, among the files asked for, of those that could not be used.
        parts: The catalogs of the arrays that were concatenated into this one.
    """

    files: list[File]
    keys: list[str]
    owners: Rows
    bounds: Rows
    file_choice: OrderedBy
    key_choice: OrderedBy
    picks: Rows | None = None
    left_out: tuple[int, ...] = ()
    parts: tuple[Catalog, ...] = ()

    def __len__(self) -> int:
        if self.picks is None:
            return int(self.bounds[-1])
        return len(self.picks)

    def dataset_of(self, rows: Any) -> Rows:
        return run_of(self.bounds, self._stored_rows(rows))

    def datasets_in_use(self) -> Rows:
        if self.picks is None:
            return np.flatnonzero(np.diff(self.bounds))
        return np.unique(self.dataset_of(slice(None)))

    def cuts(self) -> Rows:
        """The bounds of each run of rows from one dataset."""
        if self.picks is None:
            return self.bounds
        changes = np.flatnonzero(np.diff(self.dataset_of(slice(None)))) + 1
        return np.concatenate([[0], changes, [len(self.picks)]])

    def renumbered(self, count_before: Callable[[Rows], Rows]) -> Catalog:
        """For an array in the same order that has `count_before(r)` rows ahead of row `r`."""
        cuts = self.cuts()
        if self.picks is None:
            return dataclasses.replace(self, bounds=count_before(cuts), parts=())
        datasets = self.dataset_of(cuts[:-1])
        keys = [self.keys[dataset] for dataset in datasets.tolist()]
        owners = self.owners[datasets]
        return Catalog(self.files, keys, owners, count_before(cuts), "listed", "listed")

    def take(self, rows: Rows) -> Catalog:
        """The catalog of `array[rows]`."""
        return dataclasses.replace(self, picks=self._stored_rows(rows), parts=())

    def name(self, dataset: int) -> str:
        return label_of(self.keys[dataset], self.files[self.owners[dataset]].path)

    def locate(self, row: int) -> str:
        """Where a row is stored, in words."""
        dataset = int(self.dataset_of(row))
        row_in_dataset = self._stored_rows(row) - self.bounds[dataset]
        return f"row {row_in_dataset:,} of {self.name(dataset)}"

    @property
    def label(self) -> str:
        """The whole array, as messages name it."""
        others = len(self.keys) - 1
        if others:
            return f"{self.name(0)} (and {others:,} more)"
        return self.name(0)

    def _stored_rows(self, rows: Any) -> Any:
        if self.picks is None:
            return rows
        return self.picks[rows]


def concatenated(parts: list[Catalog]) -> Catalog:
    """The catalog of several arrays, end to end."""
    files = {file.key: file for part in parts for file in part.files}
    file_numbers = {key: number for number, key in enumerate(files)}
    owners = []
    for part in parts:
        new_numbers = np.array([file_numbers[file.key] for file in part.files])
        owners.append(new_numbers[part.owners])
    counts = np.concatenate([np.diff(part.bounds) for part in parts])
    return Catalog(
        files=list(files.values()),
        keys=[key for part in parts for key in part.keys],
        owners=np.concatenate(owners),
        bounds=bounds_of(counts),
        file_choice="listed",
        key_choice="listed",
        picks=_concatenated_picks(parts),
        parts=tuple(parts),
    )


def _concatenated_picks(parts: list[Catalog]) -> Rows | None:
    if all(part.picks is None for part in parts):
        return None
    picks = []
    start = 0
    for part in parts:
        own_picks = np.arange(len(part)) if part.picks is None else part.picks
        picks.append(start + own_picks)
        start += part.bounds[-1]
    return np.concatenate(picks)
