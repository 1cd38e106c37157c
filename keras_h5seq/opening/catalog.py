"""Which dataset of which file each row of an array comes from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from keras_h5seq.index.dataset import label_of
from keras_h5seq.io.file import File
from keras_h5seq.rows import Rows, bounds_of, run_of

# Who put several files, or several keys, in their order: the user, or a glob. Or there is but one.
KeyKind = Literal["listed", "matched", "single"]


@dataclasses.dataclass(frozen=True)
class Catalog:
    """Dataset `d` is `keys[d]` in `files[owners[d]]`, and holds rows `bounds[d]:bounds[d + 1]`.

    Attributes:
        picks: If the array takes those rows in another order, the one behind each of its own.
        left_out: The positions, among the files asked for, of those that could not be used.
        parts: Those of the arrays that were concatenated into this one.
    """

    files: list[File]
    keys: list[str]
    owners: Rows
    bounds: Rows
    file_choice: KeyKind
    key_choice: KeyKind
    picks: Rows | None = None
    left_out: tuple[int, ...] = ()
    parts: tuple[Catalog, ...] = ()

    def __len__(self) -> int:
        return int(self.bounds[-1]) if self.picks is None else len(self.picks)

    def dataset_of(self, rows: Any) -> Rows:
        return run_of(self.bounds, rows if self.picks is None else self.picks[rows])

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
        keys, bounds = [self.keys[each] for each in datasets.tolist()], count_before(cuts)
        return Catalog(self.files, keys, self.owners[datasets], bounds, "listed", "listed")

    def taken(self, rows: Rows) -> Catalog:
        return dataclasses.replace(
            self, picks=rows if self.picks is None else self.picks[rows], parts=()
        )

    def name(self, dataset: int) -> str:
        return label_of(self.keys[dataset], self.files[self.owners[dataset]].path)

    def locate(self, row: int) -> str:
        dataset, row = int(self.dataset_of(row)), row if self.picks is None else self.picks[row]
        return f"row {row - self.bounds[dataset]:,} of {self.name(dataset)}"

    @property
    def label(self) -> str:
        """The whole array, as messages name it."""
        others = len(self.keys) - 1
        return self.name(0) + (f" (and {others:,} more)" if others else "")


def concatenated(parts: list[Catalog]) -> Catalog:
    files = {file.key: file for each in parts for file in each.files}
    numbers = {key: number for number, key in enumerate(files)}
    owners = [np.array([numbers[file.key] for file in each.files])[each.owners] for each in parts]
    bounds, picks = bounds_of(np.concatenate([np.diff(each.bounds) for each in parts])), None
    if any(each.picks is not None for each in parts):
        starts = bounds_of([each.bounds[-1] for each in parts])
        own = (np.arange(len(each)) if each.picks is None else each.picks for each in parts)
        picks = np.concatenate([rows + start for rows, start in zip(own, starts, strict=False)])
    keys = [key for each in parts for key in each.keys]
    return Catalog(
        list(files.values()),
        keys,
        np.concatenate(owners),
        bounds,
        "listed",
        "listed",
        picks,
        parts=tuple(parts),
    )
