"""Whether files follow on in time, going by a coordinate such as "hours since 2020-01-01"."""

from __future__ import annotations

import datetime
import itertools
import re
from collections.abc import Container, Sequence
from typing import Any

import h5py
import numpy as np

from keras_h5seq.formats.alignment.dimensions import scales_of
from keras_h5seq.index.tree import Tree
from keras_h5seq.names import decoded

_UNITS = re.compile(
    r"\s*(?P<unit>[a-z]+?)s?\s+since\s+(-?\d{1,4})-(\d\d?)-(\d\d?)"
    r"(?:[ t]+(\d\d?):(\d\d?)(?::([\d.]{1,20}))?)?"
)
_SECONDS = {"day": 86400, "hour": 3600, "minute": 60, "second": 1, "millisecond": 1e-3}
_SECONDS |= {"microsecond": 1e-6, "nanosecond": 1e-9, "month": 2629800, "year": 31557600}
# For calendars whose years are all alike, a real year with the same months.
_MODEL_YEARS = {"noleap": 2001, "365_day": 2001, "all_leap": 2000, "366_day": 2000}
# Months differ in length, so a step may be this many times the longest inside a file.
_TOLERANCE = 1.5


def time_span(tree: Tree, key: str) -> list[float] | None:
    """A variable's count of time steps, its first and last in seconds, and its longest step."""
    node = tree.get(key)
    nodes = (
        [node]
        if isinstance(node, h5py.Dataset)
        else [tree.get(f"{key}/{name}") for name, _ in tree.links(node.id, key)]
    )
    datasets = [each for each in nodes if isinstance(each, h5py.Dataset)]
    for scale in (each for own in datasets for each in ([own] if own.is_scale else scales_of(own))):
        units = None if scale is None else _UNITS.match(_text(scale, "units"))
        if (
            units
            and units["unit"] in _SECONDS
            and scale.ndim == 1
            and scale.dtype.kind in "iuf"
            and len(scale)
        ):
            times = _origin(units, _text(scale, "calendar")) + scale[()] * float(
                _SECONDS[units["unit"]]
            )
            steps = np.diff(times)
            return [
                len(times),
                times[0],
                times[-1],
                steps[np.abs(steps).argmax()] if len(steps) else 0,
            ]
    return None


def first_break(
    spans: Sequence[list[float] | None], joins: Container[int]
) -> tuple[int, float] | None:
    """The first of `joins` where `spans[join + 1]` does not follow on, and the gap in seconds."""
    pairs = [
        (n, a, b) for n, (a, b) in enumerate(itertools.pairwise(spans)) if a and b and n in joins
    ]
    gaps = [after[1] - before[2] for _, before, after in pairs]
    for (number, before, after), gap in zip(pairs, gaps, strict=True):
        # Files of a single step show the usual step only in the gaps between them.
        step = max(before[3], after[3], key=abs) or sorted(map(abs, gaps))[(len(gaps) - 1) // 2]
        if not (step and 0 < gap / step <= _TOLERANCE):
            return number, gap
    return None


def _text(node: h5py.Dataset, name: str) -> str:
    value: Any = node.attrs.get(name, "")
    return (decoded(value) if isinstance(value, bytes) else str(value)).lower()


def _origin(units: re.Match[str], calendar: str) -> float:
    year, month, day, hour, minute, second = (float(each or 0) for each in units.groups()[1:])
    # `datetime` has no year 0, and its calendar repeats every 400 years.
    cycles, like = divmod(int(year) - 1, 400)
    start = datetime.date(_MODEL_YEARS.get(calendar, like + 1), min(max(int(month), 1), 12), 1)
    if calendar == "360_day":
        days = 360 * year + 30 * month
    elif calendar in _MODEL_YEARS:
        days = (365 + (start.year == 2000)) * year + start.timetuple().tm_yday
    else:
        days = 146_097 * cycles + start.toordinal()
    return (days + day) * 86400 + hour * 3600 + minute * 60 + second
