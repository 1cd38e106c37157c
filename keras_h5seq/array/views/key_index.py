"""Finding labels among the keys of a table, however each side spells them."""

from __future__ import annotations

import collections
import datetime
import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from keras_h5seq.names import as_text, decoded, listing
from keras_h5seq.properties import cached_property
from keras_h5seq.rows import Array, Rows

# The place of a label that has no key.
ABSENT = -1
# Longer strings of digits are left as text.
_MOST_DIGITS = 98
# In an array of fixed width, every text would take the room of the longest.
_WIDEST_TEXT = 64
# Values of two dtypes can be compared after a cast if both kinds are in one of these.
_FAMILIES = ("biuf", "M", "m", "S", "U")
_TIME_TYPES = (np.datetime64, np.timedelta64, datetime.date, datetime.timedelta)
# Stands for NaN and NaT, which do not equal themselves.
_MISSING = float("nan")


class _Time(NamedTuple):
    """A date or a duration, in a form that is equal for all its types and units."""

    microseconds: Any
    nanoseconds: int


class KeyIndex:
    """The place of each key in a table.

    Labels and keys of one family of dtypes are matched by sorting, which needs no Python object
    for each. All others are matched in a dict.
    """

    def __init__(self, keys: Array) -> None:
        self._keys = _in_fixed_width(keys)

    def places_of(self, labels: Array) -> Rows:
        """Where each label is among the keys, or `ABSENT`. Raises if a key comes twice."""
        labels = _in_fixed_width(labels)
        family = _family_of(labels.dtype)
        if family is None:
            return self._places_in_dict(labels)
        distinct, label_of_row = np.unique(labels, return_inverse=True)
        if family == _family_of(self._keys.dtype):
            return self._places_in_sorted(distinct)[label_of_row]
        return self._places_in_dict(distinct)[label_of_row]

    def _places_in_sorted(self, labels: Array) -> Rows:
        keys, order = self._sorted
        with np.errstate(all="ignore"):
            cast = labels.astype(keys.dtype)
            is_exact = _are_same(cast.astype(labels.dtype), labels)
        if labels.dtype.kind in "iu":  # a cast there and back hides a change of sign
            is_exact &= (cast < 0) == (labels < 0)
        nearest = keys.searchsorted(cast).clip(0, len(keys) - 1)
        return np.where(is_exact & _are_same(keys[nearest], cast), order[nearest], ABSENT)

    def _places_in_dict(self, labels: Array) -> Rows:
        """A label that is no key as it stands may match one as digits match their integer."""
        values = hashable(labels)
        found = map(self._by_value.get, values, itertools.repeat(ABSENT))
        places = np.fromiter(found, np.int64, len(values))
        for position in np.flatnonzero(places == ABSENT).tolist():
            label = values[position]
            if isinstance(label, str):
                places[position] = self._by_value.get(_as_number(label), ABSENT)
            elif label is not _MISSING:
                places[position] = self._by_number.get(label, ABSENT)
        return places

    @cached_property
    def _sorted(self) -> tuple[Array, Rows]:
        """The keys in ascending order, and the place of each."""
        order = self._keys.argsort()
        keys = self._keys[order]
        is_repeat = _are_same(keys[1:], keys[:-1])
        if is_repeat.any():
            raise _repeated(hashable(np.unique(keys[1:][is_repeat])))
        return keys, order

    @cached_property
    def _by_value(self) -> dict[Hashable, int]:
        return _numbered(hashable(self._keys))

    @cached_property
    def _by_number(self) -> dict[Hashable, int]:
        """The places of the keys that are text, with each string of digits as its integer."""
        texts = [key for key in self._by_value if isinstance(key, str)]
        numbers = _numbered(list(map(_as_number, texts)))
        return {number: self._by_value[texts[position]] for number, position in numbers.items()}


def hashable(labels: Array) -> list[Any]:
    """Labels as Python values that are equal if they mean the same. Text is `str`."""
    if labels.dtype.kind in "Mm":  # `tolist` gives plain integers for some units
        return list(map(_hashable_time, labels))
    values: list[Any] = labels.tolist()
    types = set(map(type, values))
    if types <= {str, int}:
        return values
    if types == {bytes}:
        return list(map(decoded, values))
    return list(map(_hashable_label, values))


def _hashable_label(label: Any) -> Any:
    if isinstance(label, _TIME_TYPES):
        return _hashable_time(label)
    label = as_text(label)
    if isinstance(label, float) and np.isnan(label):
        return _MISSING
    return label


def _hashable_time(time: Any) -> Any:
    """A time of NumPy, pandas or Python. One that has a zone counts as its UTC."""
    if hasattr(time, "to_numpy"):
        time = time.to_numpy()
    elif isinstance(time, datetime.datetime) and time.tzinfo:
        time = time.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    if isinstance(time, datetime.date):
        time = np.datetime64(time)
    elif isinstance(time, datetime.timedelta):
        time = np.timedelta64(time)
    if np.isnat(time):
        return _MISSING
    microseconds = time.astype(f"{time.dtype.kind}8[us]")
    nanoseconds = int((time - microseconds) // np.timedelta64(1, "ns"))
    if nanoseconds:
        return _Time(microseconds.item(), nanoseconds)
    return microseconds.item()


def _in_fixed_width(values: Array) -> Array:
    """Short Python strings as an array of bytes, which can be sorted. Other values as they are.

    A dict of ten million strings takes twice as long as sorting them.
    """
    if values.dtype != object or not set(map(type, values)) <= {str, bytes}:
        return values
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    if lengths.max(initial=0) > _WIDEST_TEXT:
        return values
    try:
        fixed = values.astype("S")
    except UnicodeEncodeError:  # NumPy encodes only ASCII
        return values
    if (np.char.str_len(fixed) != lengths).any():  # NumPy drops null bytes from the end
        return values
    return fixed


def _family_of(dtype: np.dtype[Any]) -> str | None:
    return next((family for family in _FAMILIES if dtype.kind in family), None)


def _are_same(one: Array, other: Array) -> Array:
    are_same: Array = one == other
    if one.dtype.kind in "fMm":
        are_same |= np.isnan(one) & np.isnan(other)
    return are_same


def _as_number(label: Any) -> Any:
    """The integer that a string of digits stands for; any other label as it is."""
    is_short_text = isinstance(label, str) and len(label) <= _MOST_DIGITS
    if is_short_text and label.removeprefix("-").isdecimal():
        return int(label)
    return label


def _numbered(keys: list[Any]) -> dict[Hashable, int]:
    places = dict(zip(keys, range(len(keys)), strict=True))
    if len(places) < len(keys):
        raise _repeated([key for key, count in collections.Counter(keys).items() if count > 1])
    return places


def _repeated(keys: list[Any]) -> ValueError:
    return ValueError(
        f"Each key must come once, but {len(keys):,} come again: {listing(keys)}. Drop the "
        "duplicates."
    )
