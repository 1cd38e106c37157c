"""Saying why a key leads to no data, and finding one where none was given."""

from __future__ import annotations

import itertools
from typing import Any

import h5py
from h5py import h5a

from keras_h5seq.index.tree import Tree
from keras_h5seq.index.walk import walk
from keras_h5seq.io.h5py_files import HDF5_ERRORS, damaged
from keras_h5seq.names import encoded, is_pattern, listing, shortened, suggestion

# Error messages look at no more names than this.
_SURVEYED = 2000


def key_of(tree: Tree, identifier: Any) -> str:
    """A name that leads to an open dataset in its own file. Behind links, its own may not."""
    guess = h5py.Dataset(identifier).name
    if guess and tree.open(guess) == identifier:
        return str(guess)
    for name in walk(tree):
        if tree.open(name) == identifier:
            return name
    raise ValueError(
        f"This dataset has no name in {tree.path}, so it cannot be reopened. Give it one, or pass "
        "its values as dataset[:]."
    )


def refuse_keras_model(tree: Tree) -> None:
    def has(name: bytes) -> bool:
        return bool(h5a.get_num_attrs(tree.id) and h5a.exists(tree.id, name))

    is_legacy = has(b"layer_names") or (has(b"model_config") and tree.has_link("model_weights"))
    if is_legacy or (tree.has_link("layers") and isinstance(tree.get("vars"), h5py.Group)):
        raise ValueError(
            f"{tree.path} holds a Keras model or its weights, not training data. Load it with "
            "keras.models.load_model or model.load_weights, and pass the data file here."
        )


def only_dataset(tree: Tree, fields: list[str] | None) -> str:
    found = {name: tree.get(name) for name in walk(tree, most=_SURVEYED)}
    # netCDF adds a dataset for each dimension.
    names = [name for name, node in found.items() if not getattr(node, "is_scale", False)]
    names = names or list(found)
    is_one = len(names) == 1 and len(found) < _SURVEYED
    if fields and not is_one:
        return "/"
    if not is_one:
        raise ValueError(
            f"The dataset's name may be left out only if the file holds one, but {tree.path} holds "
            f"{listing(names) or 'none'}. Name the one to read."
        )
    is_plain = isinstance(found[names[0]], h5py.Dataset) and not found[names[0]].dtype.names
    return "/" if fields and is_plain and found.keys() & fields else names[0]


def names_under(tree: Tree, key: str = "") -> list[str]:
    try:
        return walk(tree, key, most=_SURVEYED)
    except ValueError:  # nested too deep
        return [link.name for link in tree.links(tree.open(key or "/"), key)]


def not_a_dataset(tree: Tree, key: str) -> Exception:
    return TypeError(
        f"{key!r} in {tree.path} is a group, not a dataset. It holds "
        f"{listing(names_under(tree, key)) or 'nothing'}. Name one of them, pick columns with "
        f"`fields`, or use a glob such as {key.rstrip('/') + '/*'!r} (with stack=True if each "
        "dataset is one sample)."
    )


def missing(tree: Tree, key: str) -> Exception:
    if error := broken_on_the_way(tree, key):
        return error
    parent, present = _longest_link(tree, key), names_under(tree)
    nearby = tree.open(parent or "/")
    siblings = tree.links(nearby, parent) if isinstance(nearby, h5py.h5g.GroupID) else []
    alike = [
        f"{parent}/{name}".lstrip("/") for name, _ in siblings if name.casefold() in key.casefold()
    ]
    return KeyError(
        f"{tree.path} has no dataset {'matching ' * is_pattern(key)}{shortened(key)!r}."
        f"{suggestion(key, itertools.chain(present, alike))} It holds "
        f"{listing(present) or 'no datasets'}. Name one of those."
    )


def broken_on_the_way(tree: Tree, key: str) -> Exception | None:
    parent = _longest_link(tree, key)
    return broken(tree, parent) if parent and tree.open(parent) is None else None


def broken(tree: Tree, key: str) -> Exception:
    if tree.file.is_confined and tree.leads_outside(key):
        return PermissionError(
            f"{key!r} in {tree.path} is a link to another file, and a remote file is never "
            "followed to another, nor is one in an archive. Pass the file that holds the data."
        )
    try:
        link = tree.root.get(encoded(key), getlink=True)
    except HDF5_ERRORS:
        link = None
    if isinstance(link, h5py.ExternalLink):
        return FileNotFoundError(
            f"{key!r} in {tree.path} is a broken external link: {link.path!r} in {link.filename} "
            "is missing or cannot be opened. Put that file beside this one."
        )
    if isinstance(link, h5py.SoftLink):
        return KeyError(
            f"{key!r} in {tree.path} is a broken link to {link.path!r}, which is missing. "
            "Name a dataset that exists."
        )
    return damaged(f"{key!r} in {tree.path}", "HDF5 cannot open it")


def _longest_link(tree: Tree, key: str) -> str:
    while key and not tree.has_link(key):
        key = key.rpartition("/")[0]
    return key
