"""Matching a glob against the names in a file, in time that grows only with its size."""

from __future__ import annotations

import collections
import fnmatch
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from h5py import h5a, h5d, h5g

from keras_h5seq.index.tree import Link, Tree, address_of, is_frame
from keras_h5seq.names import is_pattern, natural_sorted, shortened

MOST_LEVELS = 1000
# Where every name of a group is wanted, no group may have more.
MOST_ALIASES = 100


class _Visit(NamedTuple):
    """A link to follow, and the place in the pattern that its group's own links must match."""

    parent: Any
    link: Link
    prefix: str
    home: str
    place: int
    above: tuple[Any, ...]


def walk(tree: Tree, key: str = "", *, aliases: bool = False, most: int | None = None) -> list[str]:
    """Every dataset, pandas frame and broken link under a group, in natural order."""
    parts = [part for part in key.split("/") if part]
    found = _Search(tree, [*parts, "**"], aliases).names()
    return natural_sorted(itertools.islice(found, most))


def candidates(tree: Tree, pattern: str) -> list[str]:
    """The names that may match, those through hard links first. Some may not exist.

    A group that has several names is entered by one of them only.
    """
    parts = [part for part in pattern.split("/") if part]
    return list(dict.fromkeys(_Search(tree, parts, False).names()))


class _Search:
    def __init__(self, tree: Tree, parts: list[str], aliases: bool) -> None:
        self._tree, self._parts, self._aliases = tree, parts, aliases
        self._visits: collections.Counter[Any] = collections.Counter()
        self._now: list[_Visit] = []
        self._later: collections.deque[_Visit] = collections.deque()
        # The names that PyTables and MATLAB keep for themselves.
        is_pytables = h5a.exists(tree.id, b"PYTABLES_FORMAT_VERSION")
        self._hidden = ("#refs#", "#subsystem#", *["_i_"] * is_pytables)

    def names(self) -> Iterator[str]:
        root = self._tree.open("/")
        self._now.append(_Visit(root, Link(".", address_of(root)), "", "", 0, ()))
        while self._now or self._later:
            yield from self._follow(self._now.pop() if self._now else self._later.popleft())

    def _follow(self, visit: _Visit) -> Iterator[str]:
        parent, (name, address), prefix, home, place, above = visit
        rest, key, node = self._parts[place:], prefix.rstrip("/"), None
        is_deep = "**" in self._parts[: place + 1]
        if not rest and not is_deep:
            yield key
            return
        is_spelt_out = not is_deep and not any(map(is_pattern, rest))
        if address is None or not is_spelt_out:
            node = self._tree.open(name, parent)
            if not isinstance(node, h5g.GroupID) or (is_deep and prefix and is_frame(node)):
                is_leaf = node is None or isinstance(node, h5d.DatasetID) or is_frame(node)
                # A broken link on the way must be reported, not skipped.
                if (is_leaf and is_deep and not rest) or (node is None and not is_deep):
                    yield key
                return
            if address is None:
                home, address = self._tree.home_of(node), address_of(node)
        if not rest or not self._is_new((home, address), place, above, key):
            return
        if is_spelt_out:  # opening each of a million groups here would double the work
            yield prefix + "/".join(rest)
        else:
            self._enter(node, prefix, home, place, ((home, address), above, _depth(above) + 1))

    def _is_new(self, identity: Any, place: int, above: tuple[Any, ...], key: str) -> bool:
        if _depth(above) > MOST_LEVELS:
            raise ValueError(
                f"The groups of {self._tree.path} are nested over {MOST_LEVELS:,} levels deep, at "
                f"{shortened(key)!r}, which is more than is searched. Name the datasets in full."
            )
        while self._aliases and above:
            if above[0] == identity:
                return False
            above = above[1]
        self._visits[identity, place] += 1
        if self._aliases and self._visits[identity, place] > MOST_ALIASES:
            raise ValueError(
                f"Links give the group {shortened(key)!r} in {self._tree.path} over {MOST_ALIASES} "
                "names, and each would become a copy. List the datasets to take."
            )
        return self._aliases or self._visits[identity, place] == 1

    def _enter(
        self, group: Any, prefix: str, home: str, place: int, above: tuple[Any, ...]
    ) -> None:
        links, visits = self._tree.links(group, prefix), list[_Visit]()
        is_deep = "**" in self._parts[: place + 1]
        shown = [each for each in links if not (is_deep and each.name.startswith(self._hidden))]

        def follow(chosen: list[Link], onward: int) -> None:
            visits.extend(
                _Visit(group, each, f"{prefix}{each.name}/", home, onward, above) for each in chosen
            )

        while place < len(self._parts) and self._parts[place] == "**":
            follow(shown, place)
            place += 1
        if place == len(self._parts):
            follow(shown, place)
        else:
            part = self._parts[place]
            fits = re.compile(fnmatch.translate(part)).match
            literal = [each for each in links if each.name == part]
            follow(literal or [each for each in shown if fits(each.name)], place + 1)
        visits.sort(key=lambda visit: -visit.place)
        self._now += [visit for visit in reversed(visits) if visit.link.address is not None]
        self._later += [visit for visit in visits if visit.link.address is None]


def _depth(above: tuple[Any, ...]) -> int:
    return int(above[2]) if above else 0
