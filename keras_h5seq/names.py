"""Sorting, listing and suggesting names the way people expect."""

from __future__ import annotations

import difflib
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

Text = TypeVar("Text", bound=str)

_MOST_LISTED = 12
# Python refuses to convert more than about 4,000 digits to an integer.
_NUMBERS = re.compile(r"(\d{1,4000})")


def encoded(name: str) -> bytes:
    """A name for HDF5, in which names need not be UTF-8."""
    return name.encode(errors="surrogateescape")


def decoded(text: bytes, encoding: str = "utf-8") -> str:
    """Bytes from a file as text. Bytes that the encoding lacks stay distinct."""
    return text.decode(encoding, errors="surrogateescape")


def as_text(label: Any) -> Any:
    """A label as a Python value, with bytes as `str`, so that both spellings compare equal."""
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, bytes):
        return decoded(label)
    return label


def is_pattern(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def name_in_archive(name: str) -> str:
    """A member's name as it would lie in the unpacked folder: "./a//b.h5" becomes "a/b.h5"."""
    return posixpath.normpath(f"/{name}").lstrip("/")


def spellings(name: str) -> list[str]:
    """`name` as typed, then with its accents composed or apart: they look alike but differ."""
    if name.isascii():
        return [name]
    forms = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    return list(dict.fromkeys(forms))


def natural_key(name: str) -> tuple[list[Any], str]:
    """A sort key that compares runs of digits as numbers."""
    parts: list[Any] = _NUMBERS.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def natural_sorted(names: Iterable[Text]) -> list[Text]:
    """Sorted with `2` before `10`."""
    return sorted(names, key=natural_key)


def shortened(text: str) -> str:
    """`text` without its middle, if it is too long for a message."""
    if len(text) < 200:
        return text
    return f"{text[:80]}...{text[-80:]}"


def counted(count: int, noun: str, plural: str = "") -> str:
    """A number with its noun, such as "1 file" or "2,000 files"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"


def listing(names: Sequence[object]) -> str:
    """The first few names, quoted, for a message."""
    shown = ", ".join(shortened(repr(name)) for name in names[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        return f"{shown} and more"
    return shown


def suggestion(wanted: object, names: Iterable[object]) -> str:
    """A sentence, with a leading space, that offers the nearest of `names`; or nothing."""
    target = str(wanted).casefold()
    by_folded_name = {str(name).casefold(): name for name in names}
    same = [name for name in by_folded_name if name == target]
    in_a_group = [name for name in by_folded_name if name.endswith(f"/{target}")]
    nearest = same or in_a_group or difflib.get_close_matches(target, by_folded_name, n=1)
    if not nearest:
        return ""
    return f" Did you mean {shortened(repr(by_folded_name[nearest[0]]))}?"
