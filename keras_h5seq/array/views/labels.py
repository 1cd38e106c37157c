"""Labels that each dataset has once: an attribute, or a part of its name."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.index import attributes
from keras_h5seq.index.manifest import Manifest
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.io.cache_paths import digest_of
from keras_h5seq.io.changes import require_unchanged
from keras_h5seq.io.file import File
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.rows import Array, Rows, grouped, objects


class PerDataset(View):
    """Each row has the value of its dataset. `values` has one for each dataset in `used`."""

    catalog: Catalog
    has_own_values = True

    def __init__(self, base: Lazy, used: Rows, values: Array, *step: object) -> None:
        super().__init__(base, *step)
        self.used = used
        self.values = values
        self.inputs = ()
        self.shape = (base.shape[0], *values.shape[1:])
        self.dtype = values.dtype

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        return self.values[self.positions_of(rows)]

    def positions_of(self, rows: Rows) -> Rows:
        """Where each row's value is in `values`."""
        return self.used.searchsorted(self.catalog.dataset_of(rows))


def attribute(base: Lazy, name: Any) -> PerDataset:
    """For each row of `base`, the attribute `name` of its dataset or of the nearest group above."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"`name` must be an attribute's name, but got {name!r:.80}.")
    catalog = _catalog_of(base, "attr")
    used = catalog.datasets_in_use()
    values: list[Any] = []
    for dataset, plain in zip(used.tolist(), _scan_for(name, base, catalog, used), strict=True):
        if plain is None:
            raise KeyError(
                f"{catalog.name(dataset)} has no attribute {name!r}, nor has any group above it or "
                "the file. Add it there, or leave that dataset out."
            )
        value = attributes.value_of(plain)
        if value is None or (values and not _are_alike(value, values[0])):
            ending = f" and the first is {values[0]!r:.60}" if values else ", or of another type"
            raise TypeError(
                f"The attribute {name!r} must be text everywhere, or numbers of one shape, but "
                f"that of {catalog.name(dataset)} is {value!r:.60}{ending}."
            )
        values.append(value)
    dtype = object if _is_text(values[0]) else None
    return PerDataset(base, used, np.array(values, dtype), "attr", name)


def _scan_for(name: str, base: Lazy, catalog: Catalog, used: Rows) -> Array:
    """The attribute of each dataset in `used`, as plain data; None where it has none."""
    present = {file.key: file for file in base.present_files()}
    queries: dict[File, list[MetadataQuery]] = {}
    asked = []
    for owner, positions in grouped(catalog.owners[used]):
        file = catalog.files[owner]
        file = present.get(file.key, file)  # it may have been scanned again
        keys = [catalog.keys[dataset] for dataset in used[positions].tolist()]
        query = MetadataQuery.of(attributes.inherited, name, keys)
        queries.setdefault(file, []).append(query)
        asked.append((file, query, positions))
    found = np.empty(len(used), object)
    with Manifest(list(queries), base.cache_config.cache) as manifest:
        manifest.ask_all(queries.__getitem__)
        for file, query, positions in asked:
            with manifest.of(file) as scanned:
                found[positions] = objects(scanned.ask(query))
        require_unchanged(file for file in queries if not file.writer)
    return found


def names(base: Lazy, pattern: Any) -> PerDataset:
    """For each row of `base`, the name of its file and dataset, or what `pattern` finds in that."""
    catalog = _catalog_of(base, "names")
    used = catalog.datasets_in_use()
    texts = []
    for dataset, owner in zip(used.tolist(), catalog.owners[used].tolist(), strict=True):
        texts.append(f"{catalog.files[owner].path}:/{catalog.keys[dataset].lstrip('/')}")
    if pattern is not None:
        texts = _matches(pattern, texts)
    result = PerDataset(base, used, objects(texts), "names", digest_of(pattern))
    # Whole paths would differ for a copy of the files on another machine.
    result.has_own_values = pattern is not None
    return result


def _matches(pattern: Any, texts: list[str]) -> list[str]:
    """What the pattern's first group matches in each text; with no group, the whole pattern."""
    try:
        compiled = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(
            f"`pattern` must be a regular expression, but got {pattern!r}: {error}."
        ) from None
    group = 1 if compiled.groups else 0
    parts = []
    for text in texts:
        match = compiled.search(text)
        if match is None or match[group] is None:
            raise ValueError(
                f"The pattern {pattern!r} finds no label in {text!r}. Change it, or leave that "
                "dataset out."
            )
        parts.append(match[group])
    return parts


def _catalog_of(base: Lazy, method: str) -> Catalog:
    if base.catalog is None:
        raise TypeError(f"{method}() needs an array that is stored in files.")
    return base.catalog


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or value.dtype == object


def _are_alike(value: Any, other: Any) -> bool:
    return _is_text(value) == _is_text(other) and np.shape(value) == np.shape(other)
