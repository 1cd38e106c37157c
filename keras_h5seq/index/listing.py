"""The scan's main query: which objects a key stands for in one file, and what each is."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import NamedTuple

from h5py import h5d

from keras_h5seq.index import keys
from keras_h5seq.index.describe import Describer, Description
from keras_h5seq.index.descriptions import Location
from keras_h5seq.index.tree import ObjectID, Tree
from keras_h5seq.index.walk import candidates
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.names import encoded, is_pattern, natural_sorted, spellings


class Listing(NamedTuple):
    """Some objects of one file. `is_matched` says whether a glob chose them."""

    is_matched: bool
    keys: list[str]
    forms: list[str]
    locations: list[Location]


def list_objects(tree: Tree, key: str | None, fields: list[str] | None = None) -> Listing:
    """The objects that `key`, a name or a glob, stands for.

    With no key, that is the file's only dataset, or the file itself if `fields` name its variables.
    """
    if not tree.id.get_num_objs():  # pandas writes nothing at all for an empty table
        return Listing(False, [], [], [])
    keys.refuse_keras_model(tree)
    if key is None:
        key = keys.only_dataset(tree, fields)
    key = key.strip("/") or "/"
    for spelling in spellings(key):
        identifier = _open(tree, spelling)
        if identifier is not None:
            form, location, _ = Describer(tree).describe(identifier, spelling)
            return Listing(False, [spelling], [form], [location])
        if tree.has_link(spelling):
            raise keys.broken(tree, spelling)
    if is_pattern(key) and (found := _matches(tree, key)):
        names = _without_aliases(tree, found, is_recursive="**" in key.split("/"))
        return _listing_of(natural_sorted(names), found, is_matched=True)
    raise keys.missing(tree, key)


def list_named(tree: Tree, names: list[str]) -> Listing:
    """The objects with exactly these names."""
    describer = Describer(tree)
    found = {}
    for name in names:
        identifier = _open(tree, name)
        if identifier is None:
            raise keys.missing(tree, name)
        found[name] = describer.describe(identifier, name)
    return _listing_of(names, found, is_matched=False)


def _listing_of(names: list[str], found: Mapping[str, Description], is_matched: bool) -> Listing:
    forms = [found[name].form for name in names]
    locations = [found[name].location for name in names]
    return Listing(is_matched, names, forms, locations)


def _matches(tree: Tree, pattern: str) -> dict[str, Description]:
    describer = Describer(tree)
    found = {}
    for name in candidates(tree, pattern):
        identifier = _open(tree, name)
        if identifier is not None:
            found[name] = describer.describe(identifier, name)
        elif error := keys.broken_on_the_way(tree, name):
            raise error
    return found


def _open(tree: Tree, name: str) -> ObjectID | None:
    """As `tree.open`, but first in the way that is quickest for a dataset."""
    if tree.file.is_confined:
        return tree.open(name)
    try:
        return h5d.open(tree.id, encoded(name))
    except HDF5_ERRORS:
        return tree.open(name)


def _without_aliases(tree: Tree, found: Mapping[str, Description], is_recursive: bool) -> list[str]:
    """The names without second ones, such as a link `latest`, which would serve rows twice.

    At a fixed depth, groups may each link to one label that they share, and all of those count.
    """
    names_by_object = collections.defaultdict(list)
    for name, description in found.items():
        names_by_object[description.identity].append(name)
    dropped: set[str] = set()
    for names in names_by_object.values():
        if len(names) == 1:
            continue
        hard_links = [name for name in names if not tree.is_symbolic(name)]
        if is_recursive:
            kept = (hard_links or names)[:1]
        else:
            first_in_group = {name.rpartition("/")[0]: name for name in reversed(hard_links)}
            kept = list(first_in_group.values()) or names
        dropped |= set(names) - set(kept)
    return [name for name in found if name not in dropped]
