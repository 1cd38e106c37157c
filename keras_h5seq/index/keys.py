"""Saying why a key leads to no data, and finding one where none was given."""

from __future__ import annotations

import h5py
from h5py import h5a

from keras_h5seq.index.tree import ObjectID, Tree
from keras_h5seq.index.walk import walk
from keras_h5seq.io.h5py_files import HDF5_ERRORS, damaged
from keras_h5seq.names import encoded, is_pattern, listing, shortened, suggestion

# Error messages look at no more names than this.
_SURVEYED = 2000


def key_of(tree: Tree, identifier: ObjectID) -> str:
    """A name that leads to an open dataset in its own file. h5py's name may be that of a link."""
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

    is_legacy_weights = has(b"layer_names")
    is_legacy_model = has(b"model_config") and tree.has_link("model_weights")
    is_keras_3 = tree.has_link("layers") and isinstance(tree.get("vars"), h5py.Group)
    if is_legacy_weights or is_legacy_model or is_keras_3:
        raise ValueError(
            f"{tree.path} holds a Keras model or its weights, not training data. Load it with "
            "keras.models.load_model or model.load_weights, and pass the data file here."
        )


def only_dataset(tree: Tree, fields: list[str] | None) -> str:
    """The key to use if none was given: the only dataset, or "/" for `fields` to pick from."""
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
    node = found[names[0]]
    has_no_fields = isinstance(node, h5py.Dataset) and not node.dtype.names
    if fields and has_no_fields and found.keys() & fields:
        return "/"
    return names[0]


def names_under(tree: Tree, key: str = "") -> list[str]:
    """Some of the datasets under a group, for a message."""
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
    """The error for a key that leads nowhere, with the nearest name that does."""
    if error := broken_on_the_way(tree, key):
        return error
    present = names_under(tree)
    parent = _longest_link(tree, key)
    group = tree.open(parent or "/")
    alike = []
    if isinstance(group, h5py.h5g.GroupID):
        for link in tree.links(group, parent):
            if link.name.casefold() in key.casefold():
                alike.append(f"{parent}/{link.name}".lstrip("/"))
    if key in (*present, *alike):
        return damaged(f"{key!r} in {tree.path}", "its group lists it, but cannot look it up")
    matching = "matching " if is_pattern(key) else ""
    return KeyError(
        f"{tree.path} has no dataset {matching}{shortened(key)!r}."
        f"{suggestion(key, [*present, *alike])} It holds "
        f"{listing(present) or 'no datasets'}. Name one of those."
    )


def broken_on_the_way(tree: Tree, key: str) -> Exception | None:
    """The error for a broken link among the groups that lead to `key`, if there is one."""
    parent = _longest_link(tree, key)
    if parent and tree.open(parent) is None:
        return broken(tree, parent)
    return None


def broken(tree: Tree, key: str) -> Exception:
    """The error for a link that exists, but cannot be followed."""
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
    label = f"{key!r} in {tree.path}"
    try:
        tree.root[encoded(key)]
    except HDF5_ERRORS as error:
        return damaged(label, error)
    return damaged(label, "HDF5 cannot open it")


def _longest_link(tree: Tree, key: str) -> str:
    """The longest start of `key` that is a link in the file."""
    while key and not tree.has_link(key):
        key = key.rpartition("/")[0]
    return key
