"""Whether files follow on in time, going by a coordinate such as "hours since 2020-01-01"."""

from __future__ import annotations

import datetime
import itertools
import re
import statistics
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import h5py
import numpy as np

from keras_h5seq.formats.alignment.dimensions import scales_of
from keras_h5seq.index.tree import Tree
from keras_h5seq.names import as_text

_UNITS = re.compile(
    r"\s*(?P<unit>[a-z]+?)s?\s+since\s+(-?\d{1,4})-(\d\d?)-(\d\d?)"
    r"(?:[ t]+(\d\d?):(\d\d?)(?::([\d.]{1,20}))?)?"
)
_SECONDS = {
    "nanosecond": 1e-9,
    "microsecond": 1e-6,
    "millisecond": 1e-3,
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": 86_400,
    "month": 2_629_800,
    "year": 31_557_600,
}
_DAYS_IN_400_YEARS = 146_097
# For calendars whose years are all alike, a real year with the same months.
_MODEL_YEARS = {"noleap": 2001, "365_day": 2001, "all_leap": 2000, "366_day": 2000}
# Months differ in length, so a step may be this many times the longest inside a file.
_TOLERANCE = 1.5


class TimeSpan(NamedTuple):
    """The time that one variable covers, in seconds."""

    step_count: int
    first: float
    last: float
    longest_step: float


def time_span(tree: Tree, key: str) -> TimeSpan | None:
    """The span of a variable, or of a group's variables; None if it has no time coordinate."""
    for scale in _coordinates_under(tree, key):
        units = _UNITS.match(_text(scale, "units"))
        if not units or units["unit"] not in _SECONDS:
            continue
        if scale.ndim != 1 or scale.dtype.kind not in "iuf" or not len(scale):
            continue
        since_origin = scale[()] * float(_SECONDS[units["unit"]])
        times = _origin(units, _text(scale, "calendar")) + since_origin
        steps = np.diff(times)
        longest_step = steps[np.abs(steps).argmax()] if len(steps) else 0
        return TimeSpan(len(times), times[0], times[-1], longest_step)
    return None


def _coordinates_under(tree: Tree, key: str) -> Iterator[h5py.Dataset]:
    node = tree.get(key)
    variables = [node]
    if not isinstance(node, h5py.Dataset):
        variables = [tree.get(f"{key}/{link.name}") for link in tree.links(node.id, key)]
    for variable in variables:
        if not isinstance(variable, h5py.Dataset):
            continue
        if variable.is_scale:
            yield variable
        else:
            yield from (scale for scale in scales_of(variable) if scale is not None)


def first_break(
    spans: Sequence[TimeSpan | None], joins: Container[int]
) -> tuple[int, float] | None:
    """The first of `joins` where `spans[join + 1]` does not follow on, and the gap in seconds."""
    gaps = {}
    steps = {}
    for join, (before, after) in enumerate(itertools.pairwise(spans)):
        if before and after and join in joins:
            gaps[join] = after.first - before.last
            steps[join] = max(before.longest_step, after.longest_step, key=abs)
    if not gaps:
        return None
    # Files of a single step show the usual step only in the gaps between them.
    usual_gap = statistics.median_low(map(abs, gaps.values()))
    for join, gap in gaps.items():
        step = steps[join] or usual_gap
        if not step or not 0 < gap / step <= _TOLERANCE:
            return join, gap
    return None


def _text(node: h5py.Dataset, name: str) -> str:
    return str(as_text(node.attrs.get(name, ""))).lower()


def _origin(units: re.Match[str], calendar: str) -> float:
    """The date after "since", in seconds from a start that is the same for one calendar."""
    year, month, day, hour, minute, second = (float(part or 0) for part in units.groups()[1:])
    known_month = min(max(int(month), 1), 12)
    if calendar == "360_day":
        days = 360 * year + 30 * month
    elif calendar in _MODEL_YEARS:
        model_year = _MODEL_YEARS[calendar]
        days_in_year = datetime.date(model_year, 12, 31).timetuple().tm_yday
        days = days_in_year * year + datetime.date(model_year, known_month, 1).timetuple().tm_yday
    else:
        # `datetime` has no year 0, and its calendar repeats every 400 years.
        cycles, year_in_cycle = divmod(int(year) - 1, 400)
        month_start = datetime.date(year_in_cycle + 1, known_month, 1)
        days = _DAYS_IN_400_YEARS * cycles + month_start.toordinal()
    return (days + day) * 86_400 + hour * 3600 + minute * 60 + second
