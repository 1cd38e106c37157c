"""Checking that two arrays also pair up dataset by dataset, and patch by patch."""

from __future__ import annotations

import collections
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.views.patches import Patches
from keras_h5seq.names import listing
from keras_h5seq.opening.catalog import Catalog

_WORDS = re.compile(r"\d+|[^\W\d_]+")


class NameId(NamedTuple):
    """What sets a name apart from the others: 'img_07' and 'label_7' both give 7.

    Attributes:
        numbers: The number that follows each word, as 'day' is followed by 2.
        varying: The words whose numbers are among those that set it apart.
    """

    words: tuple[str, ...]
    numbers: dict[str, str]
    varying: frozenset[str]


def require_lined_up(named: Sequence[tuple[str, Any]]) -> None:
    """Raise unless arrays, lazy or in memory, have their samples in the same rows."""
    lazies = [(name, each) for name, each in named if isinstance(each, Lazy)]
    pairs = [((a, b), one, other) for (a, one), (b, other) in itertools.combinations(lazies, 2)]
    for names, one, other in pairs:
        require_same_patches(names, one, other)
        if one.catalog and other.catalog:
            require_same_files_left_out(names, one.catalog, other.catalog)
    (first_name, first), *others = named
    for name, each in others:
        if each.shape[0] != first.shape[0]:
            remedy = (
                "Windows line up if each series gives as many. For a series that is one step "
                "longer, take windows one step longer, or give the shorter one pad=(0, 1)."
                if any(lazy.overlaps() for _, lazy in lazies)
                else "If samples lie along another axis, pass H5Array(..., axis=-1); if each "
                "dataset is one sample, pass stack=True."
            )
            labels = [getattr(array, "label", "the array in memory") for array in (first, each)]
            raise ValueError(
                f"`{first_name}` and `{name}` must have the same number of rows, but {labels[0]} "
                f"has {first.shape[0]:,} and {labels[1]} has {each.shape[0]:,}. {remedy}"
            )
    for names, one, other in pairs:
        if one.catalog and other.catalog and one.catalog is not other.catalog:
            require_paired(names, one.catalog, other.catalog)


def require_paired(names: tuple[str, str], first: Catalog, second: Catalog) -> None:
    """Raise if row `i` of one array would belong to another sample than row `i` of the other.

    Two lists, of files or of keys, are the user's own pairing, and are taken on trust.
    """
    if first.parts and len(first.parts) == len(second.parts):
        for mine, theirs in zip(first.parts, second.parts, strict=True):
            if len(mine) != len(theirs):
                raise ValueError(
                    f"`{names[0]}` and `{names[1]}` must be concatenated in the same order, but "
                    f"{mine.label} ({len(mine):,} rows) would be paired with {theirs.label} "
                    f"({len(theirs):,} rows). The totals agree, yet rows would not."
                )
            require_paired(names, mine, theirs)
        return
    if len(first.keys) == 1 or len(second.keys) == 1:
        return
    picks: list[Any] = [first.picks, second.picks]
    if not np.array_equal(*picks):  # `take` has stated a pairing of its own
        return
    is_same_files = [f.key for f in first.files] == [f.key for f in second.files]
    choices = [(each.file_choice, each.key_choice) for each in (first, second)]
    is_matched = "matched" in choices[0] + choices[1]
    if not is_matched and not (is_same_files and len(first.keys) == len(second.keys)):
        return
    if is_same_files and _lie_together(first, second):
        return
    is_stated = [a == b == "listed" for a, b in zip(*choices, strict=True)]
    sides = []
    for catalog in (first, second):
        paths = [
            os.path.splitext(catalog.files[owner].path)[0] for owner in catalog.owners.tolist()
        ]
        parts = [
            each
            for each, stated in zip((paths, catalog.keys), is_stated, strict=True)
            if is_matched and not stated
        ]
        ids = ids_of(map("/".join, zip(*parts, strict=True)) if parts else [""] * len(paths))
        counts = np.diff(catalog.bounds).tolist()
        sides.append([(d, ids[d], count) for d, count in enumerate(counts) if count])
    spellings = collections.Counter(map(frozenset, {name_id.words for _, name_id, _ in sides[0]}))
    for one, other in zip(*sides, strict=False):  # equal totals: a fault shows before either ends
        if one[2] != other[2] or not _agree(one[1], other[1], spellings):
            raise ValueError(
                f"`{names[0]}` and `{names[1]}` must pair up file by file and group by group, but "
                f"{first.name(one[0])} ({one[2]:,} rows) would be paired with "
                f"{second.name(other[0])} ({other[2]:,} rows). The totals agree, yet rows would "
                "not. Look for a missing or extra file or group; if this pairing is right, pass "
                "lists of files or names for both, in place of globs and iterators."
            )


def require_same_files_left_out(names: tuple[str, str], first: Catalog, second: Catalog) -> None:
    is_by_file = all(len(each.files) + len(each.left_out) > 1 for each in (first, second))
    if is_by_file and first.left_out != second.left_out and first.picks is second.picks is None:
        raise ValueError(
            f"`{names[0]}` and `{names[1]}` left out different bad files (numbers "
            f"{listing(first.left_out) or 'none'} of {first.label}, and "
            f"{listing(second.left_out) or 'none'} of {second.label}), so their rows would not "
            "line "
            'up. Give the names and on_bad_files="warn" to one H5Sequence, or list the good files.'
        )


def require_same_patches(names: tuple[str, str], first: Lazy, second: Lazy) -> None:
    """Samples must be of one size, or in the ratio of their patches, as in super-resolution."""
    pairs = itertools.product(first.overlaps(), second.overlaps())
    for (one, picks), (other, other_picks) in pairs:
        if not (
            isinstance(one, Patches) and isinstance(other, Patches) and picks is other_picks is None
        ):
            continue
        count = min(one.base.shape[0], other.base.shape[0])
        rank = min(len(one.size), len(other.size))
        samples = np.arange(count if max(len(one.grids), len(other.grids)) > 1 else 1)
        shapes = one.shape_of(samples)[:, :rank], other.shape_of(samples)[:, :rank]
        is_odd = shapes[0] * other.size[:rank] != shapes[1] * one.size[:rank]
        # A margin that both the patch and the sample have, as for valid convolutions, is sound too.
        is_odd &= (shapes[0] - one.size[:rank] != shapes[1] - other.size[:rank]) | np.not_equal(
            one.stride[:rank], other.stride[:rank]
        )
        strides = (
            np.multiply(one.stride[:rank], shapes[1] - other.size[:rank]),
            np.multiply(other.stride[:rank], shapes[0] - one.size[:rank]),
        )
        is_odd |= strides[0] != strides[1]
        if is_odd.any():
            at = int(is_odd.any(axis=1).argmax())
            sizes = [tuple(each[at].tolist()) for each in shapes]
            raise ValueError(
                f"The patches of `{names[0]}` and `{names[1]}` must lie on one another, but "
                f"{one.base.locate(at)} has size {sizes[0]}, with patches of {one.size} every "
                f"{one.stride}, and {other.base.locate(at)} has size {sizes[1]}, with patches of "
                f"{other.size} every {other.stride}. Make them alike, with `select` or pad()."
            )


def ids_of(names: Iterable[str]) -> list[NameId]:
    split = [[w.lstrip("0") or "0" for w in _WORDS.findall(name.casefold())] for name in names]
    # Words are compared by position, so that the 1 of 'run1/part1' still counts.
    shared = set.intersection(*map(_placed, split))
    ids = []
    for words in split:
        apart = [at for at, w in enumerate(words) if not {(at, w), (at - len(words), w)} & shared]
        pairs = [
            (at, word, words[at])
            for at, word in enumerate(words[:-1], 1)
            if words[at].isdigit() and not word.isdigit()
        ]
        varying = frozenset(word for at, word, _ in pairs if at in apart)
        ids.append(NameId(tuple(words[at] for at in apart), {w: n for _, w, n in pairs}, varying))
    return ids


def _agree(one: NameId, other: NameId, spellings: collections.Counter[frozenset[str]]) -> bool:
    shared = (one.varying | other.varying) & one.numbers.keys() & other.numbers.keys()
    if set(one.words) != set(other.words) or any(
        one.numbers[w] != other.numbers[w] for w in shared
    ):
        return False
    # The same numbers in another order will do only if their words say which is which, or if no
    # other name has them.
    is_in_order = list(dict.fromkeys(one.words)) == list(dict.fromkeys(other.words))
    is_labelled = sum(map(str.isdigit, one.words)) <= len(shared) + 1 and bool(shared)
    return is_in_order or is_labelled or spellings[frozenset(one.words)] == 1


def _lie_together(first: Catalog, second: Catalog) -> bool:
    """The usual case, told quickly: datasets of fixed names, side by side in the same groups."""
    if not (
        np.array_equal(first.bounds, second.bounds) and np.array_equal(first.owners, second.owners)
    ):
        return False
    if first.keys == second.keys:
        return True
    sides = [[key.rpartition("/") for key in each.keys] for each in (first, second)]
    is_fixed = all(len({name for _, _, name in side}) == 1 for side in sides)
    return is_fixed and all(one[0] == other[0] for one, other in zip(*sides, strict=True))


def _placed(words: list[str]) -> set[tuple[int, str]]:
    return {(at - end, word) for at, word in enumerate(words) for end in (0, len(words))}
