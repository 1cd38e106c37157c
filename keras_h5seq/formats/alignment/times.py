"""Whether files follow on in time, going by a coordinate such as "hours since 2020-01-01"."""

from __future__ import annotations

import itertools
import re
import statistics
import warnings
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import cftime
import h5py
import numpy as np

from keras_h5seq.formats.alignment.dimensions import scales_of
from keras_h5seq.index.attributes import text_of
from keras_h5seq.index.tree import Tree
from keras_h5seq.rows import Array

# The units that cftime reads to their end. It passes over whatever else follows a date.
_UNITS = re.compile(
    r"\w+ since -?\d{1,4}-\d\d?-\d\d?"
    r"([ T]\d\d?:\d\d?(:\d\d?(\.\d{1,9})?)?)?"  # the time of day
    r"( ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?))?",  # the zone
    re.IGNORECASE,
)
# These calendars number the same days, so their times can be compared.
_REAL_CALENDARS = ("standard", "proleptic_gregorian", "julian")
# Months differ in length, so a step may be this many times the longest inside a file.
_TOLERANCE = 1.5


class TimeSpan(NamedTuple):
    """The time that one variable covers, in seconds since 1970.

    Attributes:
        rounding: How far the stored times may be from the true ones.
    """

    step_count: int
    first: float
    last: float
    longest_step: float
    rounding: float
    calendar: str


def time_span(tree: Tree, key: str) -> TimeSpan | None:
    """The span of a variable, or of a group's variables; None if its times cannot be told."""
    for scale in _coordinates_under(tree, key):
        units = text_of(scale, "units").strip()
        is_packed = "scale_factor" in scale.attrs or "add_offset" in scale.attrs
        is_numeric = scale.ndim == 1 and scale.dtype.kind in "iuf" and len(scale)
        if _UNITS.fullmatch(units) and is_numeric and not is_packed:
            return _span_of(scale[()], units, text_of(scale, "calendar").lower() or "standard")
    return None


def _span_of(stored: Array, units: str, calendar: str) -> TimeSpan | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cftime.CFWarning)  # such as of years before 1
            origin, one_later = cftime.num2date([0, 1], units, calendar)
            calendar = origin.calendar
            if calendar in _REAL_CALENDARS:
                calendar = "proleptic_gregorian"
                origin = origin.change_calendar(calendar)
                one_later = one_later.change_calendar(calendar)
            start = cftime.date2num(origin, "seconds since 1970-01-01", calendar)
    except ValueError:
        return None
    unit_seconds = (one_later - origin).total_seconds()
    times = float(start) + stored.astype(float) * unit_seconds
    if not np.isfinite(times).all():
        return None
    rounding = 0.0
    if stored.dtype.kind == "f":
        rounding = float(np.spacing(np.abs(stored).max())) * unit_seconds
    steps = np.diff(times)
    longest_step = float(steps[np.abs(steps).argmax()]) if len(steps) else 0.0
    return TimeSpan(len(times), float(times[0]), float(times[-1]), longest_step, rounding, calendar)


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
        if not (before and after and join in joins and before.calendar == after.calendar):
            continue
        gap = after.first - before.last
        step = max(before.longest_step, after.longest_step, key=abs)
        is_lost_in_rounding = max(abs(gap), abs(step)) < 2 * (before.rounding + after.rounding)
        if not is_lost_in_rounding:
            gaps[join] = gap
            steps[join] = step
    if not gaps:
        return None
    # Files of a single step show the usual step only in the gaps between them.
    usual_gap = statistics.median_low(map(abs, gaps.values()))
    for join, gap in gaps.items():
        step = steps[join] or usual_gap
        if not step or not 0 < gap / step <= _TOLERANCE:
            return join, gap
    return None
