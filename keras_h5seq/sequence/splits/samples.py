"""Which sample each patch lies in, so that a split can keep a sample's patches together."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from keras_h5seq.array.regions import Regions
from keras_h5seq.array.tracing import trace, trace_all_rows
from keras_h5seq.array.views.patches import Patches
from keras_h5seq.order.members import RowRanges
from keras_h5seq.rows import Rows, spanned
from keras_h5seq.sequence.splits.footprints import Footprints

# Larger than any stored row's number, so that the lowest of several origins is a real one.
_NO_ORIGIN = np.iinfo(np.int64).max


class _Found(NamedTuple):
    """Of the rows asked about, those at `positions` are patches, and lie in these `samples`."""

    patches: Patches
    positions: Rows
    samples: Rows


def samples_of(footprints: Footprints, rows: Rows) -> Rows | None:
    """A number for the sample that each row is a patch of. None if no row is a patch.

    A row that is no patch has a number of its own. Copies of one stored sample share a number.
    """
    all_found = _patches_among(footprints, rows)
    if not all_found:
        return None
    numbers = -1 - np.arange(len(rows))
    origins = np.full(len(rows), _NO_ORIGIN)
    first_number = 0
    for patches, positions, samples in all_found:
        is_new = numbers[positions] < 0
        numbers[positions[is_new]] = first_number + samples[is_new]
        origins[positions[is_new]] = _origins(footprints, patches, samples[is_new])
        first_number += patches.base.shape[0]

    has_origin = origins < _NO_ORIGIN
    distinct, places = np.unique(origins[has_origin], return_inverse=True)
    lowest_numbers = np.full(len(distinct), first_number)
    np.minimum.at(lowest_numbers, places, numbers[has_origin])
    numbers[has_origin] = lowest_numbers[places]
    return numbers


def cut_by_sample(patches: Patches, ranges: RowRanges) -> tuple[Rows, Rows]:
    """The starts and lengths of the ranges, cut wherever a new sample begins."""
    range_stops = ranges.starts + ranges.lengths
    first_samples = patches.samples_of(ranges.starts)
    sample_counts = patches.samples_of(range_stops - 1) - first_samples + 1
    samples = spanned(first_samples, sample_counts)
    starts = np.maximum(ranges.starts.repeat(sample_counts), patches.first_of(samples))
    stops = np.minimum(range_stops.repeat(sample_counts), patches.first_of(samples + 1))
    return starts, stops - starts


def _patches_among(footprints: Footprints, rows: Rows) -> list[_Found]:
    all_found = []
    for array in footprints.arrays:
        for trail in trace(array, Regions.of_rows(rows, rows + 1), stop_at_pieces=True):
            patches = trail.end
            if (
                isinstance(patches, Patches)
                and trail.keeps_samples
                and _has_separate_samples(footprints, patches)
            ):
                samples = patches.samples_of(trail.regions.starts)
                all_found.append(_Found(patches, trail.regions.owners, samples))
    return all_found


def _has_separate_samples(footprints: Footprints, patches: Patches) -> bool:
    """False if the samples are sliding windows or patches, which only a cut can keep apart."""
    trails = trace_all_rows(patches.base)
    return not any(view.slides for trail in trails for view in footprints.pieces_on(trail))


def _origins(footprints: Footprints, patches: Patches, samples: Rows) -> Rows:
    """The first stored row beneath each sample, or `_NO_ORIGIN` if the sample is itself a patch."""
    distinct, places = np.unique(samples, return_inverse=True)
    first_rows = np.full(len(distinct), _NO_ORIGIN)
    for trail in footprints.beneath(patches.base, Regions.of_rows(distinct, distinct + 1)):
        if not trail.regions.has_boxes:
            np.minimum.at(first_rows, trail.regions.owners, trail.regions.starts)
    origins: Rows = first_rows[places]
    return origins
