"""Matching a glob against the names in a file, in time that grows only with its size."""

from __future__ import annotations

import collections
import fnmatch
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from h5py import h5a, h5d, h5g

from keras_h5seq.index.tree import Link, Tree, address_of, is_frame
from keras_h5seq.names import is_pattern, natural_sorted, shortened

MOST_LEVELS = 1000
# Where every name of a group is wanted, no group may have more.
MOST_ALIASES = 100


# A group: the path of its file (empty for the file that is searched), and its address there.
_Identity = tuple[str, int | None]


class _Ancestors(NamedTuple):
    """The groups that led to a link, as a linked list from the innermost outwards."""

    identity: _Identity
    outer: _Ancestors | None
    depth: int


class _Visit(NamedTuple):
    """A link to follow.

    Attributes:
        parent: The open group that holds the link.
        prefix: The link's key, with a slash at its end.
        home: The path of the parent's file; empty for the file that is searched.
        position: The part of the pattern that the links inside this link's group must match.
    """

    parent: h5g.GroupID
    link: Link
    prefix: str
    home: str
    position: int
    ancestors: _Ancestors | None


def walk(tree: Tree, key: str = "", *, aliases: bool = False, most: int | None = None) -> list[str]:
    """Every dataset, pandas frame and broken link under a group, in natural order.

    With `aliases`, a group that has several names is entered by each of them.
    """
    parts = [part for part in key.split("/") if part]
    found = _Search(tree, [*parts, "**"], aliases).names()
    return natural_sorted(itertools.islice(found, most))


def candidates(tree: Tree, pattern: str) -> list[str]:
    """The names that may match, those through hard links first. Some may not exist.

    A group that has several names is entered by one of them only.
    """
    parts = [part for part in pattern.split("/") if part]
    return list(dict.fromkeys(_Search(tree, parts, aliases=False).names()))


class _Search:
    """One search for a pattern. It follows all hard links, depth first, before any other link."""

    def __init__(self, tree: Tree, parts: list[str], aliases: bool) -> None:
        self._tree = tree
        self._parts = parts
        self._aliases = aliases
        self._visit_counts: collections.Counter[tuple[_Identity, int]] = collections.Counter()
        self._hard_links: list[_Visit] = []
        self._other_links: collections.deque[_Visit] = collections.deque()
        # The names that MATLAB and PyTables keep for themselves.
        self._hidden: tuple[str, ...] = ("#refs#", "#subsystem#")
        if h5a.exists(tree.id, b"PYTABLES_FORMAT_VERSION"):
            self._hidden += ("_i_",)

    def names(self) -> Iterator[str]:
        root = self._tree.open("/")
        link = Link(".", address_of(root))
        yield from self._follow(_Visit(root, link, prefix="", home="", position=0, ancestors=None))
        while self._hard_links or self._other_links:
            if self._hard_links:
                yield from self._follow(self._hard_links.pop())
            else:
                yield from self._follow(self._other_links.popleft())

    def _is_recursive_at(self, position: int) -> bool:
        return "**" in self._parts[: position + 1]

    def _follow(self, visit: _Visit) -> Iterator[str]:
        """Yield the link's key if it matches, or queue the links in its group."""
        key = visit.prefix.rstrip("/")
        rest = self._parts[visit.position :]
        is_recursive = self._is_recursive_at(visit.position)
        if not rest and not is_recursive:
            yield key
            return
        # If the rest has no wildcard, a hard link is not opened: with a million groups, that
        # would double the work.
        is_spelt_out = not is_recursive and not any(map(is_pattern, rest))
        identity = (visit.home, visit.link.address)
        node = None
        if visit.link.address is None or not is_spelt_out:
            node = self._tree.open(visit.link.name, visit.parent)
            if node is None:
                # A broken link on the way must be reported, not skipped.
                if not is_recursive or not rest:
                    yield key
                return
            is_table = is_recursive and bool(key) and is_frame(node)
            if is_table or not isinstance(node, h5g.GroupID):
                if not rest and (is_table or isinstance(node, h5d.DatasetID)):
                    yield key
                return
            if visit.link.address is None:
                identity = (self._tree.home_of(node), address_of(node))
        if not rest or not self._should_enter(identity, visit, key):
            return
        if is_spelt_out:
            yield visit.prefix + "/".join(rest)
        else:
            self._enter(node, identity, visit)

    def _should_enter(self, identity: _Identity, visit: _Visit, key: str) -> bool:
        """Count a visit to a group. False if it was entered before, or if it contains itself."""
        if _depth(visit.ancestors) > MOST_LEVELS:
            raise ValueError(
                f"The groups of {self._tree.path} are nested over {MOST_LEVELS:,} levels deep, at "
                f"{shortened(key)!r}, which is more than is searched. Name the datasets in full."
            )
        if self._aliases and _is_among(identity, visit.ancestors):
            return False
        self._visit_counts[identity, visit.position] += 1
        count = self._visit_counts[identity, visit.position]
        if self._aliases and count > MOST_ALIASES:
            raise ValueError(
                f"Links give the group {shortened(key)!r} in {self._tree.path} over {MOST_ALIASES} "
                "names, and each would become a copy. List the datasets to take."
            )
        return self._aliases or count == 1

    def _enter(self, group: h5g.GroupID, identity: _Identity, visit: _Visit) -> None:
        """Queue those of a group's links that match the pattern."""
        home, _ = identity
        ancestors = _Ancestors(identity, visit.ancestors, _depth(visit.ancestors) + 1)
        position = visit.position
        links = self._tree.links(group, visit.prefix)
        visible = links
        if self._is_recursive_at(position):
            visible = [link for link in links if not link.name.startswith(self._hidden)]
        visits = []

        def queue(chosen: list[Link], next_position: int) -> None:
            for link in chosen:
                prefix = f"{visit.prefix}{link.name}/"
                visits.append(_Visit(group, link, prefix, home, next_position, ancestors))

        while position < len(self._parts) and self._parts[position] == "**":
            queue(visible, position)
            position += 1
        if position == len(self._parts):
            queue(visible, position)
        else:
            part = self._parts[position]
            fits = re.compile(fnmatch.translate(part)).match
            exact = [link for link in links if link.name == part]
            queue(exact or [link for link in visible if fits(link.name)], position + 1)
        visits.sort(key=lambda queued: -queued.position)
        self._hard_links += [queued for queued in visits[::-1] if queued.link.address is not None]
        self._other_links += [queued for queued in visits if queued.link.address is None]


def _depth(ancestors: _Ancestors | None) -> int:
    return ancestors.depth if ancestors else 0


def _is_among(identity: _Identity, ancestors: _Ancestors | None) -> bool:
    while ancestors:
        if ancestors.identity == identity:
            return True
        ancestors = ancestors.outer
    return False
