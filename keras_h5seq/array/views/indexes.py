"""Refusing a pandas object whose index says that its rows are in another order than the data's."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_h5seq.array.views.key_index import hashable
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.rows import Rows, objects


def require_index_in_order(
    name: str, given: Any, catalogs: Iterable[Catalog | None], rows: Rows | None = None
) -> None:
    """Raise if `given` is indexed by the names of the datasets or files, but in another order.

    `given` has a value for each of `rows`, or by default for every row.
    """
    if not hasattr(given, "iloc") or type(given.index).__name__ == "RangeIndex":
        return
    for catalog in catalogs:
        if catalog is None or len(catalog.keys) < 2:
            continue
        datasets = catalog.dataset_of(np.arange(len(catalog)) if rows is None else rows)
        labels = [str(label) for label in hashable(np.asarray(given.index))]
        distinct = set(labels)
        if len(labels) != len(datasets) or len(distinct) < 2:
            continue
        fitting = [names for names in _ways_to_name(catalog) if distinct <= set(names)]
        if fitting and not any((objects(names)[datasets] == labels).all() for names in fitting):
            raise ValueError(
                f"The index of `{name}` holds the names in {catalog.label}, but in another order, "
                "so its rows would go to the wrong samples. To pair them by name, pass "
                "x.names(pattern).lookup(table). To pair them by position, pass table.to_numpy()."
            )


def _ways_to_name(catalog: Catalog) -> Iterator[list[str]]:
    """The names by which a table may know each dataset: parts of its key, or of its file's path."""
    file_paths = [catalog.files[owner].path for owner in catalog.owners.tolist()]
    for paths in (catalog.keys, file_paths):
        yield paths
        base_names = [os.path.basename(path) for path in paths]
        yield base_names
        yield [name.partition(".")[0] for name in base_names]
        folders = [os.path.dirname(path) for path in paths]
        yield folders
        yield [os.path.basename(folder) for folder in folders]
