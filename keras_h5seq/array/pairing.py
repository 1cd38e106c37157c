"""Checking that two arrays of equal length also pair up dataset by dataset."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable

import numpy as np

from keras_h5seq.array.catalog import Catalog


def require_paired(names: tuple[str, str], first: Catalog, second: Catalog) -> None:
    """Raise if row `i` of one array would belong to another sample than row `i` of the other.

    Lists of different files or keys are the user's own pairing, and are taken on trust.
    """
    if len(first.keys) == 1 or len(second.keys) == 1:
        return
    are_matched = first.is_matched and second.is_matched
    if not are_matched and not (
        first.paths == second.paths and len(first.keys) == len(second.keys)
    ):
        return
    sides = []
    for catalog in (first, second):
        counts = np.diff(catalog.bounds).tolist()
        paths = [os.path.splitext(catalog.paths[owner])[0] for owner in catalog.owners.tolist()]
        full_names = map("/".join, zip(paths, catalog.keys, strict=True))
        marks = marks_of(full_names) if are_matched else [frozenset()] * len(counts)
        sides.append([(d, marks[d], count) for d, count in enumerate(counts) if count])
    for one, other in itertools.zip_longest(*sides):
        if one[1:] != other[1:]:  # equal totals mean that this comes before either runs out
            raise ValueError(
                f"`{names[0]}` and `{names[1]}` must pair up file by file and group by group, but "
                f"{first.name(one[0])} ({one[2]:,} rows) would be paired with "
                f"{second.name(other[0])} ({other[2]:,} rows). The totals agree, yet rows would "
                "not. Look for a missing or extra file or group; if this pairing is right, pass "
                "lists of files or names in place of the globs."
            )


def marks_of(names: Iterable[str]) -> list[frozenset[str]]:
    """What sets each name apart from the others: 'img_07' and 'label_7' both give 7."""
    marks = [_words(name) for name in names]
    # Words are compared by position, so that the 1 of 'run1/part1' still counts.
    shared = set.intersection(*(_placed(words) for words in marks))
    return [
        frozenset(
            word
            for at, word in enumerate(words)
            if (at, word) not in shared and (at - len(words), word) not in shared
        )
        for words in marks
    ]


def _words(name: str) -> list[str]:
    return [w.lstrip("0") or "0" for w in re.findall(r"\d+|[^\W\d_]+", name.casefold())]


def _placed(words: list[str]) -> set[tuple[int, str]]:
    return {(at - end, word) for at, word in enumerate(words) for end in (0, len(words))}
