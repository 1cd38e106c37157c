"""Which dataset of which file each row of an array comes from."""

from __future__ import annotations

import dataclasses

from keras_h5seq.storage.reader import Rows


@dataclasses.dataclass(frozen=True)
class Catalog:
    """Dataset `d` is `keys[d]` in `paths[owners[d]]`, and holds rows `bounds[d]:bounds[d + 1]`.

    Attributes:
        is_matched: Whether a glob or a folder, not the user, chose the datasets and their order.
    """

    paths: list[str]
    keys: list[str]
    owners: Rows
    bounds: Rows
    is_matched: bool

    def dataset_of(self, rows: Rows | int) -> Rows:
        numbers: Rows = self.bounds.searchsorted(rows, side="right") - 1
        return numbers

    def name(self, dataset: int) -> str:
        return f"{self.keys[dataset]!r} in {self.paths[self.owners[dataset]]}"

    def locate(self, row: int) -> str:
        dataset = int(self.dataset_of(row))
        return f"row {row - self.bounds[dataset]:,} of {self.name(dataset)}"

    @property
    def label(self) -> str:
        """The whole array, as messages name it."""
        others = len(self.keys) - 1
        return self.name(0) + (f" (and {others:,} more)" if others else "")
