"""Sorting, listing and suggesting names the way people expect."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

_LISTED = 12


def is_pattern(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def spellings(name: str) -> list[str]:
    """`name` as typed, then with its accents composed or apart: they look alike but differ."""
    forms = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    return list(dict.fromkeys(forms))


def natural_sorted(names: Iterable[str]) -> list[str]:
    """Sorted with `2` before `10`."""

    def key(name: str) -> tuple[list[Any], str]:
        parts: list[Any] = re.split(r"(\d+)", name)
        parts[1::2] = map(int, parts[1::2])
        return parts, name

    return sorted(names, key=key)


def listing(names: Sequence[object]) -> str:
    shown = ", ".join(map(repr, names[:_LISTED]))
    return f"{shown} and more" if len(names) > _LISTED else shown


def suggestion(wanted: object, names: Iterable[object]) -> str:
    """A sentence, with a leading space, that offers the nearest of `names`; or nothing."""
    target = str(wanted).casefold()
    folded = {str(name).casefold(): name for name in names}
    same = [name for name in folded if name == target]
    inside = [name for name in folded if name.endswith(f"/{target}")]
    nearest = same or inside or difflib.get_close_matches(target, folded, n=1)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
