"""Finding the datasets of a file that are many of one kind, and a glob that gives exactly them."""

from __future__ import annotations

import collections
import fnmatch
import glob
import re
from collections.abc import Hashable, Mapping
from typing import Any

SPLIT = re.compile(r"(?i)(?<![a-z])(train|val|test|dev|eval)(?:ing|id|idation)?(?![a-z])")
SHARD = re.compile(r"(?i)part|shard|chunk|batch|block|piece|split|file")
SAMPLE = re.compile(r"(?i)sample|patient|subject|case|scan|img|image|clip|volume|utt|item|example")
_NUMBERS = re.compile(r"\d+")
_SEVERAL, _MANY, _CROWD = 3, 8, 100

# A dataset's kind of type and its shape; None for the shape of what is no dataset.
Form = tuple[str, tuple[int, ...] | None]


def folded(forms: Mapping[str, Form]) -> dict[str, list[str]]:
    """Each row's name or glob, and the names it stands for."""
    tree: dict[str, Any] = {}
    for name, form in forms.items():
        *groups, leaf = name.split("/")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[leaf] = form
    families = collections.defaultdict(list)
    for name, tokens in _tokens(tree).items():
        families[tokens].append(name)
    rows, order = {}, {name: place for place, name in enumerate(forms)}
    for names in sorted(families.values(), key=lambda names: order[names[0]]):
        pattern = _exact_glob(names, tree) if len(names) > 1 else None
        rows.update({pattern: names} if pattern else {name: [name] for name in names})
    return rows


def common_glob(names: list[str], digits: str = "*") -> str:
    """One that matches all of `names`, which have the same depth."""
    parts = []
    for column in map(set, zip(*(name.split("/") for name in names), strict=True)):
        shapes = {_NUMBERS.sub(digits, glob.escape(part)) for part in column}
        parts.append(
            glob.escape(*column) if len(column) == 1 else shapes.pop() if len(shapes) == 1 else "*"
        )
    return "/".join(parts)


def _exact_glob(names: list[str], tree: dict[str, Any]) -> str | None:
    for digits in ("*", "[0-9]*"):  # 'x*' would take in 'x_mean' too
        pattern, nodes = common_glob(names, digits), [tree]
        for part in pattern.split("/"):
            groups = [node for node in nodes if isinstance(node, dict)]
            if "*" not in part and "[" not in part:
                nodes = [group[part] for group in groups if part in group]
            else:
                nodes = [group[name] for group in groups for name in fnmatch.filter(group, part)]
        if len(nodes) == len(names):
            return pattern
    return None


def _tokens(tree: dict[str, Any]) -> dict[str, tuple[Hashable, ...]]:
    """For each dataset, a path that is equal for the members of a family."""
    groups, done = [tree], dict[int, dict[str, tuple[Hashable, ...]]]()
    for group in groups:  # not recursive, since groups may nest deeply
        groups += [child for child in group.values() if isinstance(child, dict)]
    for group in reversed(groups):
        inside = {
            name: done.pop(id(child)) for name, child in group.items() if isinstance(child, dict)
        }
        kinds: dict[str, Hashable] = {
            name: frozenset(paths.values()) for name, paths in inside.items()
        }
        kinds |= {
            name: (form[0], form[1] and len(form[1]))
            for name, form in group.items()
            if name not in inside
        }
        tokens, paths = _fold(group, kinds), dict[str, tuple[Hashable, ...]]()
        for name in group:
            for rest, path in inside.get(name, {"": ()}).items():
                paths[f"{name}/{rest}" if rest else name] = (tokens[name], *path)
        done[id(group)] = paths
    return done[id(tree)]


def _fold(group: dict[str, Any], kinds: dict[str, Hashable]) -> dict[str, Hashable]:
    tokens: dict[str, Hashable] = {name: name for name in group}
    alike = collections.defaultdict(list)
    for name, kind in kinds.items():
        if not SPLIT.fullmatch(name):
            alike[kind].append(name)
    for kind, names in alike.items():
        is_group, stems = isinstance(group[names[0]], dict), collections.defaultdict(list)
        for name in names:
            stems[_NUMBERS.sub("\0", name)].append(name)
        is_all = len(names) == sum(isinstance(each, dict) == is_group for each in group.values())
        if is_all and _are_one_kind(names, stems, None if is_group else [group[n] for n in names]):
            tokens |= dict.fromkeys(names, ("all", None if is_group else kind))
            continue
        for stem, members in stems.items():
            is_series = is_group or stem.strip("\0_-") == "" or SHARD.search(stem)
            is_series = is_series or SAMPLE.search(stem)
            if len(members) >= (2 if is_series else _SEVERAL):
                tokens |= dict.fromkeys(members, (stem, None if is_group else kind))
    return tokens


def _are_one_kind(
    names: list[str], stems: Mapping[str, list[str]], forms: list[Form] | None
) -> bool:
    """Whether siblings are samples or classes, whatever they are called."""
    if len(set(map(_splits_in, names))) > 1:
        return False
    if forms is None:
        return len(names) > 1
    kind, shape = forms[0]
    if kind == "variable" or (len(stems) == 1 and len(names) < _SEVERAL):
        return kind == "bytes"
    are_numbered = all(_NUMBERS.search(name) for name in names)
    is_varied = len({form[1] for form in forms}) > max(2, len(names) // 2)
    if len(stems) == 1 or (kind == "bytes" and (is_varied or not shape)) or len(names) >= _CROWD:
        return True
    # Columns have one length and words for names.
    return len(names) >= (_SEVERAL if are_numbered else _MANY) and (
        are_numbered or is_varied or len(shape or ()) > 1
    )


def _splits_in(name: str) -> str:
    return " ".join(SPLIT.findall(name)).lower()
