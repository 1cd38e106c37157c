"""An open file's links and objects, reached without raising and without leaving a remote file."""

from __future__ import annotations

import os
from typing import Any, NamedTuple, TypeAlias

import h5py
from h5py import h5a, h5d, h5f, h5g, h5l, h5o, h5t

from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import HDF5_ERRORS, damaged
from keras_h5seq.names import decoded, encoded, natural_key

ObjectID: TypeAlias = h5d.DatasetID | h5g.GroupID | h5t.TypeID

# HDF5 follows at most this many soft links on the way to one object.
_MOST_HOPS = 16
_FRAME_KINDS = (b"frame", b"series", b"frame_table", b"series_table")


class Link(NamedTuple):
    """A name in a group. `address` is that of its object for a hard link, and None for others."""

    name: str
    address: int | None


class Tree:
    """An open HDF5 file. A `key` is relative to the group `start`, or else to the root."""

    def __init__(self, root: h5py.File, file: File) -> None:
        self.root = root
        self.id = root.id
        self.file = file
        self.path = file.path

    def open(self, key: str, start: h5g.GroupID | None = None) -> ObjectID | None:
        """The identifier of the object at `key`; None if it is missing or its link is broken."""
        try:
            if self.file.is_confined and self.leads_outside(key, start):
                return None
            return h5o.open(start or self.id, encoded(key))
        except HDF5_ERRORS:
            return None

    def get(self, key: str) -> Any:
        """As `open`, but an h5py object."""
        if self.open(key) is None:
            return None
        return self.root[encoded(key)]

    def has_link(self, key: str, start: h5g.GroupID | None = None) -> bool:
        try:
            if self.file.is_confined and self.leads_outside(key.rpartition("/")[0], start):
                return False
            return key == "/" or bool((start or self.id).links.exists(encoded(key)))
        except HDF5_ERRORS:
            return False

    def is_symbolic(self, key: str) -> bool:
        return bool(self.id.links.get_info(encoded(key)).type != h5l.TYPE_HARD)

    def links(self, group: h5g.GroupID, key: str) -> list[Link]:
        """The links in `group`, in natural order. `key` names the group in errors."""
        found: list[Link] = []

        def note(name: bytes, info: h5l.LinkInfo) -> None:
            address = info.u if info.type == h5l.TYPE_HARD else None
            found.append(Link(decoded(name), address))

        try:
            group.links.iterate(note, info=True)
        except HDF5_ERRORS as error:
            raise damaged(f"The group {key or '/'!r} in {self.path}", error) from error
        return sorted(found, key=lambda link: natural_key(link.name))

    def leads_outside(self, key: str, start: h5g.GroupID | None = None) -> bool:
        """Whether the way to `key` takes an external link."""
        links = (start or self.id).links
        walked = b"/" if key.startswith("/") else b""  # through hard links only
        steps_left = encoded(key).split(b"/")[::-1]
        hops = 0
        while steps_left:
            step = steps_left.pop()
            if step in (b"", b"."):
                continue
            if not links.exists(walked + step):
                return False
            kind = links.get_info(walked + step).type
            if kind == h5l.TYPE_HARD:
                walked += step + b"/"
                continue
            if kind != h5l.TYPE_SOFT:
                return True
            hops += 1
            if hops > _MOST_HOPS:
                return False
            target = links.get_val(walked + step)
            if target.startswith(b"/"):
                walked = b"/"
            steps_left += target.split(b"/")[::-1]
        return False

    def require_self_contained(self, key: str) -> None:
        """Raise if reading anything under the group at `key` might lead to another file."""
        names: list[bytes] = []
        group = self.open(key)
        assert group is not None
        group.links.visit(names.append)
        for relative_name in names:
            name = f"{key}/{decoded(relative_name)}".lstrip("/")
            node = self.get(name)
            is_linked_group = isinstance(node, h5py.Group) and self.is_symbolic(name)
            is_elsewhere = isinstance(node, h5py.Dataset) and (node.is_virtual or node.external)
            if is_elsewhere or is_linked_group or self.leads_outside(name):
                raise PermissionError(
                    f"{name!r} in {self.path} leads elsewhere, and a remote file is never followed "
                    "to another, nor is one in an archive. Pass the file that holds the data."
                )

    def home_of(self, identifier: ObjectID) -> str:
        """Empty for an object of this file; else the path of the file that a link has led to."""
        if h5g.get_objinfo(identifier).fileno == h5g.get_objinfo(self.id).fileno:
            return ""
        return os.path.realpath(os.fsdecode(h5f.get_name(identifier)))


def address_of(identifier: ObjectID) -> int:
    return int(h5g.get_objinfo(identifier).objno[0])


def is_own_dataset(node: object) -> bool:
    """Whether `node` is an h5py dataset whose values lie in its own file."""
    return isinstance(node, h5py.Dataset) and not node.is_virtual and not node.external


def is_frame(identifier: ObjectID) -> bool:
    """Whether this is a group that pandas wrote, which counts as one dataset."""
    if not isinstance(identifier, h5g.GroupID) or not h5a.exists(identifier, b"pandas_type"):
        return False
    kind = h5py.Group(identifier).attrs["pandas_type"]
    if isinstance(kind, str):
        kind = encoded(kind)
    return kind in _FRAME_KINDS
