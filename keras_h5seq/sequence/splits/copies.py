"""Finding the rows of a view that are one sample, such as an image and its flipped copy."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.regions import Regions, joined
from keras_h5seq.array.stored import Stored
from keras_h5seq.array.tracing import Trail, trace, trace_all_rows
from keras_h5seq.array.views.take import Taken
from keras_h5seq.order.members import Members, member_rows, row_ranges_of
from keras_h5seq.rows import Array, Rows
from keras_h5seq.sequence import nests
from keras_h5seq.sequence.parts import LoaderSource
from keras_h5seq.sequence.sources import Sources
from keras_h5seq.sequence.splits.footprints import DatasetNumbering, Footprints


class Copies(NamedTuple):
    """The samples of a view in which some come more than once.

    Attributes:
        rows: All the view's rows.
        firsts: The position among those of each sample's first row, ascending.
        samples: The number of each row's sample.
    """

    rows: Rows
    firsts: Rows
    samples: Rows


def copies_among(sources: Sources, footprints: Footprints, members: Members) -> Copies | None:
    """Which rows have inputs that all rest on the same stored rows. None if no two rows do.

    Windows and patches are never taken for copies, since a split keeps those apart by their values.
    """
    inputs: list[LoaderSource] = [leaf for _, leaf in nests.leaves(sources.parts[0], "x")]
    trails = {leaf: list(trace_all_rows(leaf)) for leaf in inputs if isinstance(leaf, Lazy)}
    if any(all(map(footprints.pieces_on, own)) for own in trails.values()):
        return None
    stored = [leaf for leaf, own in trails.items() if any(map(_ends_in_file, own))]
    traced = stored or list(trails)
    repeats_rows = bool(traced) and all(_may_repeat(trails[leaf]) for leaf in traced)
    if not repeats_rows and _are_distinct(members):
        return None

    rows = member_rows(members, "A split of repeated rows")
    labels = rows
    if repeats_rows:
        labels = _combined([_labels_of(leaf, rows) for leaf in traced])
        # NumPy copies what it repeats, so in memory only the values show that rows are the same.
        for leaf in inputs:
            if not any(leaf is array for array in traced):
                labels = _refined_by_values(labels, leaf, rows)
    have_pieces = _have_pieces(list(trails), footprints, rows)
    labels = np.where(have_pieces, -1 - np.arange(len(rows)), labels)
    _, firsts, samples = np.unique(labels, return_index=True, return_inverse=True)
    if len(firsts) == len(rows):
        return None
    is_first = np.zeros(len(rows), bool)
    is_first[firsts] = True
    numbers_by_first_row = is_first.cumsum() - 1
    return Copies(rows, np.flatnonzero(is_first), numbers_by_first_row[firsts[samples]])


def _ends_in_file(trail: Trail) -> bool:
    return isinstance(trail.end, Stored)


def _are_distinct(members: Members) -> bool:
    if isinstance(members, range) or row_ranges_of(members):
        return True
    rows = np.sort(member_rows(members, "A split"))
    return bool((rows[1:] != rows[:-1]).all())


def _may_repeat(trails: list[Trail]) -> bool:
    """Whether two rows of an array may rest on one stored row. It looks at no row."""
    branches_by_dataset: dict[Hashable, set[tuple[int, ...]]] = collections.defaultdict(set)
    for trail in trails:
        if any(isinstance(view, Taken) and view.repeats_rows for view in trail.arrays):
            return True
        names = trail.end.dataset_names(with_select=False)
        if len(set(names)) < len(names):
            return True
        for name in names:
            branches_by_dataset[name].add(trail.regions.branch)
    return any(len(branches) > 1 for branches in branches_by_dataset.values())


def _have_pieces(arrays: list[Lazy], footprints: Footprints, rows: Rows) -> Array:
    """Whether each row has a window or a patch among its inputs."""
    have_pieces = np.zeros(len(rows), bool)
    if footprints.pieces:
        for array in arrays:
            for trail in trace(array, Regions.of_rows(rows, rows + 1)):
                have_pieces[trail.regions.owners] |= bool(footprints.pieces_on(trail))
    return have_pieces


def _labels_of(array: Lazy, rows: Rows) -> Rows:
    """A number for each row, which is equal for rows that rest on the same stored rows.

    A row such as `x[i] + noise[i]` gets the number of `x[i]`, if that is a row of the array too.
    """
    trails = list(trace(array, Regions.of_rows(rows, rows + 1)))
    numbering = DatasetNumbering([trail.end for trail in trails], with_select=False)
    # A row that rests on nothing, such as an empty segment, is like no other row.
    labels = _hashed(-1 - rows)
    if not trails:
        return labels
    regions = joined([numbering.locate(trail) for trail in trails])
    hashes = _hashed(_hashed(regions.starts) + regions.stops)
    if np.bincount(regions.owners, minlength=1).max() <= 1:  # no row rests on several
        labels[regions.owners] = hashes
        return labels

    _, firsts = np.unique(_hashed(hashes + regions.owners), return_index=True)
    firsts.sort()
    owners = regions.owners[firsts]
    hashes = hashes[firsts]
    labels[owners] = 0
    np.add.at(labels, owners, hashes)

    is_alone = np.bincount(owners)[owners] == 1
    is_original = ~is_alone & np.isin(hashes, hashes[is_alone])
    varied, first_originals = np.unique(owners[is_original], return_index=True)
    labels[varied] = hashes[is_original][first_originals]
    return labels


def _refined_by_values(labels: Rows, array: LoaderSource, rows: Rows) -> Rows:
    """Labels that are equal only where the values of `array` are too."""
    is_shared = np.bincount(labels)[labels] > 1
    if not is_shared.any():
        return labels
    values = array[rows[is_shared]]
    if values.dtype.hasobject:
        values = np.array([repr(np.asarray(value).tolist()) for value in values])
    hashes = np.zeros(len(rows), np.int64)
    hashes[is_shared] = [hash(value.tobytes()) for value in values]
    return _combined([labels, hashes])


def _combined(all_labels: list[Rows]) -> Rows:
    """Numbers from 0, which are equal where all of these are."""
    hashes = np.zeros(len(all_labels[0]), np.int64)
    for labels in all_labels:
        hashes = _hashed(hashes) + labels
    return np.unique(hashes, return_inverse=True)[1].astype(np.int64)


def _hashed(numbers: Rows) -> Rows:
    """The numbers scattered over 64 bits, by the last steps of the generator SplitMix64."""
    bits = numbers.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits ^ (bits >> np.uint64(31))).view(np.int64)
