"""Finding datasets in an open file by name, by glob, or for want of any other."""

from __future__ import annotations

import fnmatch
import itertools
from collections.abc import Iterator
from typing import TypeAlias

import h5py

from keras_h5seq.array.frames import is_frame
from keras_h5seq.array.names import is_pattern, listing, natural_sorted, spellings, suggestion
from keras_h5seq.storage.opening import HDF5_ERRORS, damaged

Node: TypeAlias = h5py.Dataset | h5py.Group

# Error messages look at no more names than this.
_SURVEYED = 2000


def walk(group: h5py.Group, prefix: str = "") -> Iterator[tuple[str, Node | None]]:
    """Every dataset and pandas frame under `group`, in natural order; None for a broken link."""
    return _walk(group, prefix, (group.id,))


def _walk(
    group: h5py.Group, prefix: str, above: tuple[object, ...]
) -> Iterator[tuple[str, Node | None]]:
    for name in _children(group):
        if name.startswith(("_i_", "#refs#", "#subsystem#")):  # PyTables' and MATLAB's own
            continue
        node = _get(group, name)
        if node is None or isinstance(node, h5py.Dataset) or is_frame(node):
            yield prefix + name, node
        elif isinstance(node, h5py.Group) and node.id not in above:
            yield from _walk(node, f"{prefix}{name}/", (*above, node.id))


def match_keys(root: h5py.File, path: str, keys: tuple[str, ...] | None) -> tuple[list[str], bool]:
    """The names that `keys` stand for in this file, and whether a glob put them in order."""
    if keys is None:
        return [_only_dataset(root, path)], False
    names, is_glob = [], []
    for key in keys:
        key = key.strip("/") or "/"
        literal = [spelling for spelling in spellings(key) if _has_link(root, spelling)][:1]
        matches = literal or (is_pattern(key) and natural_sorted(_glob(root, key.split("/"), "")))
        if not matches:
            raise _missing(root, path, key)
        names += matches
        is_glob.append(not literal)
    return names, all(is_glob)


def open_node(root: h5py.File, path: str, key: str) -> Node:
    """The dataset or pandas frame at `key`."""
    node = _get(root, key)
    if node is None:
        raise _broken(root, path, key)
    if isinstance(node, h5py.Dataset) or is_frame(node):
        return node
    if not isinstance(node, h5py.Group):
        raise TypeError(f"{key!r} in {path} is a named type, which holds no data. Name a dataset.")
    if {"data", "indices", "indptr"} <= set(itertools.islice(node, 10)):
        raise TypeError(
            f"{key!r} in {path} is a sparse matrix (as AnnData stores them), not a dense dataset. "
            "Write it out dense, for example with adata.write_h5ad(path, as_dense=['X'])."
        )
    inside = _names_under(node, f"{key}/".lstrip("/"))
    raise TypeError(
        f"{key!r} in {path} is a group, not a dataset. It holds {listing(inside) or 'nothing'}. "
        f"Name one of them, or use a glob such as {key.rstrip('/') + '/*'!r} (with stack=True if "
        "each dataset is one sample)."
    )


def key_of(dataset: h5py.Dataset) -> str:
    """A name that leads to an open dataset in its own file. Behind links, `name` may not."""
    root = dataset.file
    guess = [(dataset.name, _get(root, dataset.name))] if dataset.name else []
    for name, node in itertools.chain(guess, walk(root)):
        if node is not None and node.id == dataset.id:
            return str(name)
    raise ValueError(
        f"This dataset has no name in {root.filename}, so it cannot be reopened. Give it one, or "
        "pass its values as dataset[:]."
    )


def refuse_keras_model(root: h5py.File, path: str) -> None:
    marks = root.attrs
    is_legacy = "layer_names" in marks or ("model_config" in marks and "model_weights" in root)
    if is_legacy or ("layers" in root and isinstance(_get(root, "vars"), h5py.Group)):
        raise ValueError(
            f"{path} holds a Keras model or its weights, not training data. Load it with "
            "keras.models.load_model or model.load_weights, and pass the data file here."
        )


def _children(group: h5py.Group) -> list[str]:
    names: list[bytes] = []
    try:
        group.id.links.iterate(names.append)
    except HDF5_ERRORS as error:
        raise damaged(f"The group {group.name!r} in {group.file.filename}", error) from error
    return natural_sorted(name.decode(errors="surrogateescape") for name in names)


def _get(group: h5py.Group, name: str) -> h5py.HLObject | None:
    try:
        return group[name.encode(errors="surrogateescape")]
    except HDF5_ERRORS:
        return None


def _has_link(root: h5py.Group, key: str) -> bool:
    try:
        return key == "/" or key in root
    except HDF5_ERRORS:
        return False


def _glob(group: h5py.Group, parts: list[str], prefix: str) -> Iterator[str]:
    first, rest = parts[0], parts[1:]
    if first == "**":
        for name, _ in walk(group, prefix):
            tail = name.split("/")[-len(rest) :] if rest else []
            if len(tail) == len(rest) and all(map(fnmatch.fnmatchcase, tail, rest)):
                yield name
        return
    if _has_link(group, first):
        names = [first]
    elif is_pattern(first):
        names = [name for name in _children(group) if fnmatch.fnmatchcase(name, first)]
    else:
        names = []
    for name in names:
        node = _get(group, name) if rest else None
        if node is None:  # the last part, or a broken link that must be reported, not skipped
            yield prefix + name
        elif isinstance(node, h5py.Group):
            yield from _glob(node, rest, f"{prefix}{name}/")


def _names_under(group: h5py.Group, prefix: str = "") -> list[str]:
    return [name for name, _ in itertools.islice(walk(group, prefix), _SURVEYED)]


def _only_dataset(root: h5py.File, path: str) -> str:
    found = dict(itertools.islice(walk(root), _SURVEYED))
    # netCDF adds a dataset for each dimension.
    names = [name for name, node in found.items() if not getattr(node, "is_scale", False)]
    names = names or list(found)
    if len(names) != 1 or len(found) == _SURVEYED:
        raise ValueError(
            f"The dataset's name may be left out only if the file holds one, but {path} holds "
            f"{listing(names) or 'none'}. Name the one to read."
        )
    return names[0]


def _missing(root: h5py.File, path: str, key: str) -> Exception:
    parent = key
    while parent and not _has_link(root, parent):
        parent = parent.rpartition("/")[0]
    if parent and _get(root, parent) is None:
        return _broken(root, path, parent)
    present = _names_under(root)
    nearby = _get(root, parent or "/")
    siblings = _children(nearby) if isinstance(nearby, h5py.Group) else []
    alike = [
        f"{parent}/{name}".lstrip("/") for name in siblings if name.casefold() in key.casefold()
    ]
    return KeyError(
        f"{path} has no dataset {'matching ' * is_pattern(key)}{key!r}."
        f"{suggestion(key, [*present, *alike])} It holds {listing(present) or 'no datasets'}. "
        "Name one of those."
    )


def _broken(root: h5py.File, path: str, key: str) -> Exception:
    try:
        link = root.get(key, getlink=True)
    except HDF5_ERRORS:
        link = None
    if isinstance(link, h5py.ExternalLink):
        return FileNotFoundError(
            f"{key!r} in {path} is a broken external link: {link.path!r} in {link.filename} is "
            "missing or cannot be opened. Put that file beside this one."
        )
    if isinstance(link, h5py.SoftLink):
        return KeyError(
            f"{key!r} in {path} is a broken link to {link.path!r}, which is missing. "
            "Name a dataset that exists."
        )
    return damaged(f"{key!r} in {path}", "HDF5 cannot open it")
