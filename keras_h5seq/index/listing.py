"""The scan's main query: which objects a key stands for in one file, and what each is."""

from __future__ import annotations

import collections
from typing import Any

from h5py import h5d

from keras_h5seq.index import keys
from keras_h5seq.index.describe import Describer
from keras_h5seq.index.tree import Tree
from keras_h5seq.index.walk import candidates
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.names import encoded, is_pattern, natural_key, spellings

# Whether a glob chose them; then their names, their forms and their places.
Listing = list[Any]


def listing(tree: Tree, key: str | None, fields: list[str] | None = None) -> Listing:
    """With no key, the file's only dataset, or the file itself if `fields` name its variables."""
    if not tree.id.get_num_objs():  # pandas writes nothing at all for an empty table
        return [False, [], [], []]
    keys.refuse_keras_model(tree)
    key = (keys.only_dataset(tree, fields) if key is None else key).strip("/") or "/"
    for spelling in spellings(key):
        if (identifier := _opened(tree, spelling)) is not None:
            form, place, _ = Describer(tree)(identifier, spelling)
            return [False, [spelling], [form], [place]]
        if tree.has_link(spelling):
            raise keys.broken(tree, spelling)
    names = candidates(tree, key) if is_pattern(key) else []
    describe, found = Describer(tree), []
    for name in names:
        if (identifier := _opened(tree, name)) is not None:
            found.append((name, *describe(identifier, name)))
        elif error := keys.broken_on_the_way(tree, name):
            raise error
    if not found:
        raise keys.missing(tree, key)
    found = sorted(_each_once(tree, found, "**" in key.split("/")), key=lambda e: natural_key(e[0]))
    return [True, *map(list, list(zip(*found, strict=True))[:3])]


def exact_listing(tree: Tree, names: list[str]) -> Listing:
    describe, forms, places = Describer(tree), [], []
    for name in names:
        if (identifier := _opened(tree, name)) is None:
            raise keys.missing(tree, name)
        form, place, _ = describe(identifier, name)
        forms.append(form)
        places.append(place)
    return [False, names, forms, places]


def _opened(tree: Tree, name: str) -> Any:
    try:
        return tree.open(name) if tree.file.is_confined else h5d.open(tree.id, encoded(name))
    except HDF5_ERRORS:
        return tree.open(name)


def _each_once(tree: Tree, found: list[tuple[Any, ...]], is_recursive: bool) -> list[Any]:
    """Leave out second names, such as a link `latest`, which would serve the same rows twice.

    At a fixed depth, groups may each link to one label that they share, and all of those count.
    """
    alike = collections.defaultdict(list)
    for entry in found:
        alike[entry[3]].append(entry[0])
    dropped: set[str] = set()
    for names in (names for names in alike.values() if len(names) > 1):
        hard = [name for name in names if not tree.is_symbolic(name)]
        if is_recursive:
            kept = (hard or names)[:1]
        else:
            by_group = {name.rpartition("/")[0]: name for name in reversed(hard)}
            kept = list(by_group.values()) or names
        dropped |= set(names) - set(kept)
    return [entry for entry in found if entry[0] not in dropped]
