"""Checking that two arrays pair up dataset by dataset, going by their names and row counts."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from keras_h5seq.names import listing
from keras_h5seq.opening.catalog import Catalog

_WORDS = re.compile(r"\d+|[^\W\d_]+")


class NameId(NamedTuple):
    """What sets a name apart from the others: 'img_07' and 'label_7' both give 7.

    Attributes:
        words: The words and numbers that not all names have.
        numbers: The number that follows each word, as 'day' is followed by 2.
        varying: The words whose numbers are among those that set the name apart.
    """

    words: tuple[str, ...]
    numbers: dict[str, str]
    varying: frozenset[str]


class _NamedRows(NamedTuple):
    """One dataset of a catalog that has rows."""

    dataset: int
    name_id: NameId
    row_count: int


def require_paired(names: tuple[str, str], first: Catalog, second: Catalog) -> None:
    """Raise if row `i` of one array would belong to another sample than row `i` of the other.

    Two lists, of files or of keys, are the user's own pairing. They are taken on trust, unless they
    hold the same names in different orders.
    """
    if first.parts and len(first.parts) == len(second.parts):
        _require_parts_paired(names, first, second)
        _require_same_order(names, first, second)
        return
    if len(first.keys) == 1 or len(second.keys) == 1:
        return
    if not _have_same_picks(first, second):  # `take` has stated a pairing of its own
        return
    is_same_files = [file.key for file in first.files] == [file.key for file in second.files]
    choices = (first.file_choice, first.key_choice, second.file_choice, second.key_choice)
    is_matched = "matched" in choices
    if is_same_files and _lie_together(first, second):
        return
    if is_matched or (is_same_files and len(first.keys) == len(second.keys)):
        by_path = is_matched and not first.file_choice == second.file_choice == "listed"
        by_key = is_matched and not first.key_choice == second.key_choice == "listed"
        _require_like_datasets(names, first, second, by_path, by_key)
    if "listed" in choices:
        _require_same_order(names, first, second)


def _require_like_datasets(
    names: tuple[str, str], first: Catalog, second: Catalog, by_path: bool, by_key: bool
) -> None:
    """Raise unless the datasets in each pair agree in their length and their names."""
    ours = _named_rows(first, by_path, by_key)
    theirs = _named_rows(second, by_path, by_key)
    distinct_words = {rows.name_id.words for rows in ours}
    orders_of_words = collections.Counter(map(frozenset, distinct_words))
    # The totals are equal, so a fault shows before either list ends.
    for one, other in zip(ours, theirs, strict=False):
        is_same_name = _agree(one.name_id, other.name_id, orders_of_words)
        if one.row_count != other.row_count or not is_same_name:
            raise ValueError(
                f"`{names[0]}` and `{names[1]}` must pair up file by file and group by group, but "
                f"{first.name(one.dataset)} ({one.row_count:,} rows) would be paired with "
                f"{second.name(other.dataset)} ({other.row_count:,} rows). The totals agree, yet "
                "rows would not. Look for a missing or extra file or group; if this pairing is "
                "right, pass lists of files or names for both, or state it with take()."
            )


def _require_same_order(names: tuple[str, str], first: Catalog, second: Catalog) -> None:
    """Raise if two lists hold the same names in different orders, as two of `glob.glob` may."""
    if not _have_same_picks(first, second) or _datasets_in(first) == _datasets_in(second):
        return  # the same datasets in another order are meant to make pairs of samples
    ours = _named_rows(first, by_path=True, by_key=True)
    theirs = _named_rows(second, by_path=True, by_key=True)
    own_words, their_words = (
        [frozenset(rows.name_id.words) for rows in side] for side in (ours, theirs)
    )
    if collections.Counter(own_words) != collections.Counter(their_words):
        return
    orders_of_words = collections.Counter(map(frozenset, {rows.name_id.words for rows in ours}))
    for one, other in zip(ours, theirs, strict=True):
        if not _agree(one.name_id, other.name_id, orders_of_words):
            raise ValueError(
                f"`{names[0]}` and `{names[1]}` list the same names in different orders, so "
                f"{first.name(one.dataset)} would be paired with {second.name(other.dataset)}. "
                "Sort both lists, or pass globs. If this pairing is right, state it with take()."
            )


def _datasets_in(catalog: Catalog) -> set[tuple[str, str]]:
    files = [catalog.files[owner].key for owner in catalog.owners.tolist()]
    return set(zip(files, catalog.keys, strict=True))


def require_same_files_left_out(names: tuple[str, str], first: Catalog, second: Catalog) -> None:
    if first.picks is not None or second.picks is not None:
        return
    have_several_files = all(
        len(catalog.files) + len(catalog.left_out) > 1 for catalog in (first, second)
    )
    if have_several_files and first.left_out != second.left_out:
        raise ValueError(
            f"`{names[0]}` and `{names[1]}` left out different bad files (numbers "
            f"{listing(first.left_out) or 'none'} of {first.label}, and "
            f"{listing(second.left_out) or 'none'} of {second.label}), so their rows would not "
            'line up. Give the names and on_bad_files="warn" to one H5Sequence, or list the good '
            "files."
        )


def ids_of(names: Iterable[str]) -> list[NameId]:
    """What sets each of these names apart from the others."""
    split_names = [_words_of(name) for name in names]
    # Words are compared by position, so that the 1 of 'run1/part1' still counts.
    shared = set.intersection(*map(_with_positions, split_names))
    ids = []
    for words in split_names:
        own_words = []
        numbers = {}
        varying = set()
        for position, word in enumerate(words):
            is_shared = (position, word) in shared or (position - len(words), word) in shared
            if not is_shared:
                own_words.append(word)
            if position and word.isdigit() and not words[position - 1].isdigit():
                numbers[words[position - 1]] = word
                if not is_shared:
                    varying.add(words[position - 1])
        ids.append(NameId(tuple(own_words), numbers, frozenset(varying)))
    return ids


def _require_parts_paired(names: tuple[str, str], first: Catalog, second: Catalog) -> None:
    for ours, theirs in zip(first.parts, second.parts, strict=True):
        if len(ours) != len(theirs):
            raise ValueError(
                f"`{names[0]}` and `{names[1]}` must be concatenated in the same order, but "
                f"{ours.label} ({len(ours):,} rows) would be paired with {theirs.label} "
                f"({len(theirs):,} rows). The totals agree, yet rows would not."
            )
        require_paired(names, ours, theirs)


def _have_same_picks(first: Catalog, second: Catalog) -> bool:
    if first.picks is None or second.picks is None:
        return first.picks is second.picks
    return np.array_equal(first.picks, second.picks)


def _lie_together(first: Catalog, second: Catalog) -> bool:
    """The usual case, told quickly: datasets of fixed names, side by side in the same groups."""
    if not np.array_equal(first.bounds, second.bounds):
        return False
    if not np.array_equal(first.owners, second.owners):
        return False
    if first.keys == second.keys:
        return True
    groups = []
    for catalog in (first, second):
        split_keys = [key.rpartition("/") for key in catalog.keys]
        if len({name for _, _, name in split_keys}) > 1:
            return False
        groups.append([group for group, _, _ in split_keys])
    return groups[0] == groups[1]


def _named_rows(catalog: Catalog, by_path: bool, by_key: bool) -> list[_NamedRows]:
    """The datasets that have rows, each known by its file's path, its key, both or neither."""
    names = []
    for owner, key in zip(catalog.owners.tolist(), catalog.keys, strict=True):
        path = os.path.splitext(catalog.files[owner].path)[0] if by_path else ""
        names.append(f"{path}/{key}" if by_key else path)
    ids = ids_of(names)
    counts = np.diff(catalog.bounds).tolist()
    return [_NamedRows(number, ids[number], count) for number, count in enumerate(counts) if count]


def _agree(
    one: NameId, other: NameId, orders_of_words: collections.Counter[frozenset[str]]
) -> bool:
    """Whether two names stand for the same samples."""
    if set(one.words) != set(other.words):
        return False
    numbered_in_both = (one.varying | other.varying) & one.numbers.keys() & other.numbers.keys()
    if any(one.numbers[word] != other.numbers[word] for word in numbered_in_both):
        return False
    if list(dict.fromkeys(one.words)) == list(dict.fromkeys(other.words)):
        return True
    # The same numbers in another order will do only if their words say which is which, or if no
    # other name has them.
    number_count = sum(map(str.isdigit, one.words))
    if numbered_in_both and number_count <= len(numbered_in_both) + 1:
        return True
    return orders_of_words[frozenset(one.words)] == 1


def _words_of(name: str) -> list[str]:
    """The runs of letters and of digits in a name, in lower case and without leading zeros."""
    return [word.lstrip("0") or "0" for word in _WORDS.findall(name.casefold())]


def _with_positions(words: list[str]) -> set[tuple[int, str]]:
    """Each word with its position from the start, and again with that from the end."""
    return {*enumerate(words), *enumerate(words, -len(words))}
