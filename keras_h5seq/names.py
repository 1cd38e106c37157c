"""Sorting, listing and suggesting names the way people expect."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

Text = TypeVar("Text", bound=str)

_LISTED = 12
_NUMBERS = re.compile(r"(\d{1,4000})")


def encoded(name: str) -> bytes:
    """A name for HDF5, in which names need not be UTF-8."""
    return name.encode(errors="surrogateescape")


def decoded(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def as_text(label: Any) -> Any:
    """A label as a Python value, with bytes as `str`, so that both spellings compare equal."""
    label = label.item() if isinstance(label, np.generic) else label
    return decoded(label) if isinstance(label, bytes) else label


def is_pattern(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def spellings(name: str) -> list[str]:
    """`name` as typed, then with its accents composed or apart: they look alike but differ."""
    if name.isascii():
        return [name]
    forms = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    return list(dict.fromkeys(forms))


def natural_key(name: str) -> tuple[list[Any], str]:
    parts: list[Any] = _NUMBERS.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def natural_sorted(names: Iterable[Text]) -> list[Text]:
    """Sorted with `2` before `10`."""
    return sorted(names, key=natural_key)


def shortened(text: str) -> str:
    return text if len(text) < 200 else f"{text[:80]}...{text[-80:]}"


def listing(names: Sequence[object]) -> str:
    shown = ", ".join(map(shortened, map(repr, names[:_LISTED])))
    return f"{shown} and more" if len(names) > _LISTED else shown


def suggestion(wanted: object, names: Iterable[object]) -> str:
    """A sentence, with a leading space, that offers the nearest of `names`; or nothing."""
    target = str(wanted).casefold()
    folded = {str(name).casefold(): name for name in names}
    same = [name for name in folded if name == target]
    inside = [name for name in folded if name.endswith(f"/{target}")]
    nearest = same or inside or difflib.get_close_matches(target, folded, n=1)
    return f" Did you mean {shortened(repr(folded[nearest[0]]))}?" if nearest else ""
