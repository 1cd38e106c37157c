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
    has_paths = False

    def __init__(self, base: Lazy, used: Rows, values: Array, *step: object) -> None:
        super().__init__(base, *step)
        self.used, self.values, self.inputs = used, values, ()
        self.shape, self.dtype = (base.shape[0], *values.shape[1:]), values.dtype

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        return self.values[self.used.searchsorted(self.catalog.dataset_of(rows))]


def attribute(base: Lazy, name: Any) -> PerDataset:
    if not isinstance(name, str) or not name:
        raise TypeError(f"`name` must be an attribute's name, but got {name!r:.80}.")
    catalog = _catalog_of(base, "attr")
    used, present = catalog.datasets_in_use(), {file.key: file for file in base.present_files()}
    queries, places = dict[File, list[MetadataQuery]](), {}
    for owner, where in grouped(catalog.owners[used]):
        file = present.get(catalog.files[owner].key, catalog.files[owner])
        keys = [catalog.keys[each] for each in used[where].tolist()]
        query = MetadataQuery.of(attributes.inherited, name, keys)
        queries.setdefault(file, []).append(query)
        places[owner] = file, query, where
    found = np.empty(len(used), object)
    with Manifest(list(queries), base.cache_config.cache) as manifest:
        manifest.ask_all(queries.__getitem__)
        for file, query, where in places.values():
            with manifest.of(file) as scanned:
                found[where] = objects(scanned.ask(query))
        require_unchanged(file for file in queries if not file.writer)

    values: list[Any] = []
    for dataset, plain in zip(used.tolist(), found, strict=True):
        if plain is None:
            raise KeyError(
                f"{catalog.name(dataset)} has no attribute {name!r}, nor has any group above it or "
                "the file. Add it there, or leave that dataset out."
            )
        value, first = attributes.value_of(plain), values[0] if values else None
        if value is None or (values and _form_of(value) != _form_of(first)):
            raise TypeError(
                f"The attribute {name!r} must be text everywhere, or numbers of one shape, but "
                f"that of {catalog.name(dataset)} is {value!r:.60}"
                + (f" and the first is {first!r:.60}." if values else ", or of another type.")
            )
        values.append(value)
    is_text = _form_of(values[0])[0]
    return PerDataset(base, used, np.array(values, object if is_text else None), "attr", name)


def names(base: Lazy, pattern: Any) -> PerDataset:
    catalog = _catalog_of(base, "names")
    used = catalog.datasets_in_use()
    paths = [catalog.files[owner].path for owner in catalog.owners[used].tolist()]
    texts = [
        f"{path}:/{catalog.keys[n].lstrip('/')}"
        for path, n in zip(paths, used.tolist(), strict=True)
    ]
    if pattern is not None:
        try:
            search = re.compile(pattern).search
        except (re.error, TypeError) as error:
            raise ValueError(
                f"`pattern` must be a regular expression, but got {pattern!r}: {error}."
            ) from None
        for number, text in enumerate(texts):
            match = search(text)
            part = match and match[min(1, match.re.groups)]
            if part is None:
                raise ValueError(
                    f"The pattern {pattern!r} finds no label in {text!r}. Change it, or leave that "
                    "dataset out."
                )
            texts[number] = part
    result = PerDataset(base, used, objects(texts), "names", digest_of(pattern))
    result.has_paths = pattern is None
    return result


def _catalog_of(base: Lazy, method: str) -> Catalog:
    if base.catalog is None:
        raise TypeError(f"{method}() needs an array that is stored in files.")
    return base.catalog


def _form_of(value: Any) -> tuple[bool, tuple[int, ...]]:
    return isinstance(value, str) or value.dtype == object, np.shape(value)
