"""Whether steps follow on in time, going by a coordinate such as "hours since 2020-01-01"."""

from __future__ import annotations

import collections
import itertools
import re
import statistics
import warnings
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import cftime
import h5py
import numpy as np

from keras_h5seq.formats import packing
from keras_h5seq.formats.alignment.dimensions import scales_of
from keras_h5seq.index.attributes import text_of
from keras_h5seq.index.tree import Tree
from keras_h5seq.rows import Array

# Units that are understood to their end. cftime passes over whatever else follows a date.
_UNITS = re.compile(
    r"(?P<step>\w+) since (?P<origin>-?\d{1,4}-\d\d?-\d\d?"
    r"([ T]\d\d?:\d\d?(:\d\d?(\.\d{1,9})?)?)?)"  # with the time of day
    r"( ?(Z|UTC|GMT)|(?P<sign> ?[-+]| (?=\d\d?:\d\d$))(?P<hours>\d\d?)(:?(?P<minutes>\d\d))?)?",
    re.IGNORECASE,
)
# cftime takes no steps that differ in length. Their mean is near enough to tell a gap.
_MEAN_DAYS = {"month": 365.2425 / 12, "year": 365.2425}
# These calendars number the same days, so their times can be compared.
_REAL_CALENDARS = ("standard", "proleptic_gregorian", "julian")
# Months differ in length, so a step may be this many times the usual one.
_TOLERANCE = 1.5


class Clock(NamedTuple):
    """How stored numbers give seconds since 1970 in a calendar: `origin + number * unit`."""

    calendar: str
    origin: float
    unit: float


class TimeSpan(NamedTuple):
    """The time that one variable covers, in its own numbers.

    Attributes:
        rounding: How far the stored times may be from the true ones.
        units: The units and the calendar, as the file gives them.
        clock: A `Clock`, if those are understood.
        jumps: The steps that do not follow on from the one before.
    """

    step_count: int
    first: float
    last: float
    longest_step: float
    rounding: float
    units: str
    clock: Sequence[object] | None
    jumps: list[int]


def time_span(tree: Tree, key: str) -> TimeSpan | None:
    """The span of a variable, or of a group's variables; None if it has no time coordinate."""
    for scale in _coordinates_under(tree, key):
        units = " ".join(text_of(scale, "units").split())
        if _counts_time(scale, units) and scale.ndim == 1 and scale.dtype.kind in "iuf":
            stored = scale[()]
            if unpack := packing.unpacking(scale.attrs, stored.dtype, tree.path):
                stored = unpack(stored)
            return _span_of(stored, units, text_of(scale, "calendar").lower() or "standard")
    return None


def _counts_time(scale: h5py.Dataset, units: str) -> bool:
    """Whether a coordinate counts time in even steps. A date such as 20200131 does not."""
    if _has_origin(units):
        return True
    is_time = "time" in str(scale.name).rpartition("/")[2].lower() or text_of(scale, "axis") == "T"
    return is_time and units.isalpha() and "yy" not in units.lower()


def _has_origin(units: str) -> bool:
    return " since " in units.lower()


def _span_of(stored: Array, units: str, calendar: str) -> TimeSpan | None:
    times = stored.astype(float)
    if not len(times) or not np.isfinite(times).all():
        return None
    rounding = float(np.spacing(np.abs(stored).max() if stored.dtype.kind == "f" else times[-1]))
    steps = np.diff(times)
    usual_step = float(np.median(steps)) if len(steps) else 0.0
    is_jump = np.zeros(len(steps), bool)
    if abs(usual_step) > 4 * abs(rounding):
        is_jump = ~_follow_on(steps, usual_step)
    longest_step = max(steps[~is_jump].tolist(), key=abs, default=0.0)
    return TimeSpan(
        step_count=len(times),
        first=float(times[0]),
        last=float(times[-1]),
        longest_step=longest_step,
        rounding=abs(rounding),
        units=f"{units} ({calendar})",
        clock=_clock_of(units, calendar),
        jumps=(np.flatnonzero(is_jump) + 1).tolist(),
    )


def _follow_on(gaps: Array | float, step: float) -> Array:
    ratios = np.divide(gaps, step)
    follow_on: Array = (ratios > 0) & (ratios <= _TOLERANCE)
    return follow_on


def _clock_of(units: str, calendar: str) -> Clock | None:
    parts = _UNITS.fullmatch(units)
    if parts is None:
        return None
    mean_days = _MEAN_DAYS.get(parts["step"].lower().removesuffix("s"))
    step = "days" if mean_days else parts["step"]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cftime.CFWarning)  # such as of years before 1
            origin, one_later = cftime.num2date([0, 1], f"{step} since {parts['origin']}", calendar)
            unit = (one_later - origin).total_seconds() * (mean_days or 1)
            calendar = origin.calendar
            if calendar in _REAL_CALENDARS:
                calendar = "proleptic_gregorian"
                origin = origin.change_calendar(calendar)
            start = float(cftime.date2num(origin, "seconds since 1970-01-01", calendar))
    except ValueError:
        return None
    zone = 3600 * int(parts["hours"] or 0) + 60 * int(parts["minutes"] or 0)
    if "-" in (parts["sign"] or ""):
        zone = -zone
    return Clock(calendar, start - zone, unit)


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


def breaks(spans: Sequence[TimeSpan | None], joins: Container[int]) -> Iterator[tuple[int, bool]]:
    """Each of `joins` where `spans[join + 1]` does not follow on, and whether time goes back."""
    measured = {}
    gaps_by_scale = collections.defaultdict(list)
    for join, (before, after) in enumerate(itertools.pairwise(map(_on_one_scale, spans))):
        if not (before and after and join in joins and before.units == after.units):
            continue
        # With plain units, such as "s", each file may count from its own start.
        if before.clock is None and not _has_origin(before.units) and after.first == before.first:
            continue
        gap = after.first - before.last
        step = max(before.longest_step, after.longest_step, key=abs)
        is_lost_in_rounding = max(abs(gap), abs(step)) < 2 * (before.rounding + after.rounding)
        if not is_lost_in_rounding:
            measured[join] = (gap, step, before.units)
            gaps_by_scale[before.units].append(abs(gap))
    # Files of a single step show the usual step only in the gaps between them.
    usual_gaps = {units: statistics.median_low(gaps) for units, gaps in gaps_by_scale.items()}
    for join, (gap, step, units) in measured.items():
        step = step or usual_gaps[units]
        if not step or not _follow_on(gap, step):
            yield join, gap * (step or 1) < 0


def _on_one_scale(span: TimeSpan | None) -> TimeSpan | None:
    """The span in seconds, with its calendar as its `units`. With no clock, it stays as it is."""
    if span is None or span.clock is None:
        return span
    calendar, origin, unit = Clock._make(span.clock)
    return span._replace(
        first=origin + span.first * unit,
        last=origin + span.last * unit,
        longest_step=span.longest_step * unit,
        rounding=span.rounding * unit,
        units=calendar,
    )
