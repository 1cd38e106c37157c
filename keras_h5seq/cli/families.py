"""Finding the datasets of a file that are many of one kind, and a glob that gives exactly them."""

from __future__ import annotations

import collections
import fnmatch
import glob
import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

SPLIT = re.compile(r"(?i)(?<![a-z])(train|val|test|dev|eval)(?:ing|id|idation)?(?![a-z])")
SHARD = re.compile(r"(?i)part|shard|chunk|batch|block|piece|split|file")
SAMPLE = re.compile(r"(?i)sample|patient|subject|case|scan|img|image|clip|volume|utt|item|example")
_NUMBERS = re.compile(r"\d+")
# So many siblings are one kind: if they are numbered; if their shapes suggest it; in any case.
_SEVERAL = 3
_MANY = 8
_CROWD = 100


class Form(NamedTuple):
    """A dataset's kind of type, and its shape. What is no dataset has None for its shape."""

    kind: str
    shape: tuple[int, ...] | None


# A group: from each name in it to a `Form`, or to another group.
_Group = dict[str, Any]
# For each dataset under a group, a path that is equal for the members of a family.
_Signatures = dict[str, tuple[Hashable, ...]]


def folded(forms: Mapping[str, Form]) -> dict[str, list[str]]:
    """The lines of a file's table: each one's name or glob, and the datasets that it stands for."""
    root: _Group = {}
    for name, form in forms.items():
        *group_names, leaf = name.split("/")
        group = root
        for group_name in group_names:
            group = group.setdefault(group_name, {})
        group[leaf] = form
    families = collections.defaultdict(list)
    for name, signature in _signatures(root).items():
        families[signature].append(name)
    positions = {name: position for position, name in enumerate(forms)}
    lines = {}
    for names in sorted(families.values(), key=lambda names: positions[names[0]]):
        if len(names) > 1 and (pattern := _exact_glob(names, root)):
            lines[pattern] = names
        else:
            lines.update({name: [name] for name in names})
    return lines


def common_glob(names: list[str], digits: str = "*") -> str:
    """A glob that matches all of `names`, which have one depth. `digits` stands for a number."""
    parts = []
    for level in map(set, zip(*(name.split("/") for name in names), strict=True)):
        patterns = {_NUMBERS.sub(digits, glob.escape(part)) for part in level}
        if len(level) == 1:
            parts.append(glob.escape(level.pop()))
        elif len(patterns) == 1:
            parts.append(patterns.pop())
        else:
            parts.append("*")
    return "/".join(parts)


def _exact_glob(names: list[str], root: _Group) -> str | None:
    """A glob that matches these names and no other, if there is one."""
    for digits in ("*", "[0-9]*"):  # 'x*' would take in 'x_mean' too
        pattern = common_glob(names, digits)
        nodes = [root]
        for part in pattern.split("/"):
            groups = [node for node in nodes if isinstance(node, dict)]
            if "*" not in part and "[" not in part:
                nodes = [group[part] for group in groups if part in group]
            else:
                nodes = [group[name] for group in groups for name in fnmatch.filter(group, part)]
        if len(nodes) == len(names):
            return pattern
    return None


def _signatures(root: _Group) -> _Signatures:
    # Groups may nest deeply, so they are listed and then done from the innermost, not by recursion.
    groups = [root]
    for group in groups:
        groups += [child for child in group.values() if isinstance(child, dict)]
    done: dict[int, _Signatures] = {}  # by the id of each group
    for group in reversed(groups):
        subgroups = {}
        kinds: dict[str, Hashable] = {}
        for name, child in group.items():
            if isinstance(child, dict):
                subgroups[name] = done.pop(id(child))
                kinds[name] = frozenset(subgroups[name].values())
            else:
                kinds[name] = (child.kind, child.shape and len(child.shape))
        signatures: _Signatures = {}
        for name, token in _tokens(group, kinds).items():
            if name not in subgroups:
                signatures[name] = (token,)
                continue
            for inner_name, inner in subgroups[name].items():
                signatures[f"{name}/{inner_name}" if inner_name else name] = (token, *inner)
        done[id(group)] = signatures
    return done[id(root)]


def _tokens(group: _Group, kinds: dict[str, Hashable]) -> dict[str, Hashable]:
    """For each name in a group, a token that is equal for the siblings that make a family."""
    tokens: dict[str, Hashable] = {name: name for name in group}
    names_by_kind = collections.defaultdict(list)
    for name, kind in kinds.items():
        if not SPLIT.fullmatch(name):
            names_by_kind[kind].append(name)
    group_count = sum(isinstance(child, dict) for child in group.values())
    for kind, names in names_by_kind.items():
        are_groups = isinstance(group[names[0]], dict)
        by_stem = collections.defaultdict(list)
        for name in names:
            by_stem[_NUMBERS.sub("\0", name)].append(name)
        if are_groups:
            kind = None  # so that the same family may hold other things in another group
            is_one_family = len(names) == group_count and len(names) > 1
        else:
            forms = [group[name] for name in names]
            are_all = len(names) == len(group) - group_count
            is_one_family = are_all and _are_one_kind(names, len(by_stem), forms)
        if is_one_family and len(set(map(splits_in, names))) == 1:
            tokens |= dict.fromkeys(names, ("all", kind))
            continue
        for stem, members in by_stem.items():
            fewest = 2 if are_groups or _names_a_series(stem) else _SEVERAL
            if len(members) >= fewest:
                tokens |= dict.fromkeys(members, (stem, kind))
    return tokens


def _names_a_series(stem: str) -> bool:
    """Whether a name without its numbers is empty, or a word for shards or samples."""
    return not stem.strip("\0_-") or bool(SHARD.search(stem) or SAMPLE.search(stem))


def _are_one_kind(names: list[str], stem_count: int, forms: list[Form]) -> bool:
    """Whether sibling datasets are samples or classes, whatever they are called."""
    kind, shape = forms[0]
    if kind == "variable" or (stem_count == 1 and len(names) < _SEVERAL):
        return kind == "bytes"
    are_varied = len({form.shape for form in forms}) > max(2, len(names) // 2)
    are_encoded_files = kind == "bytes" and (are_varied or not shape)
    if stem_count == 1 or are_encoded_files or len(names) >= _CROWD:
        return True
    if all(_NUMBERS.search(name) for name in names):
        return len(names) >= _SEVERAL
    # Columns have one length, and words for names.
    return len(names) >= _MANY and (are_varied or len(shape or ()) > 1)


def splits_in(name: str) -> str:
    """The words such as "train" and "test" in a name, in lower case."""
    return " ".join(SPLIT.findall(name)).lower()
