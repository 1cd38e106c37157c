"""What a split deals out: rows, or stretches of patches, each with its class and its group."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse.csgraph

from keras_h5seq import arguments
from keras_h5seq.array import regions
from keras_h5seq.array.tracing import own_pieces, trace
from keras_h5seq.array.views.patches import Patches
from keras_h5seq.array.views.windows import Windows
from keras_h5seq.order.members import Members, Remainder, RowRanges, member_rows, row_ranges_of
from keras_h5seq.rows import Array, Rows, bounds_of
from keras_h5seq.sequence import seeds
from keras_h5seq.sequence.core import Loader, core_of
from keras_h5seq.sequence.sources import Sources
from keras_h5seq.sequence.splits.copies import Copies
from keras_h5seq.sequence.splits.footprints import Footprints
from keras_h5seq.sequence.splits.labels import classes_of
from keras_h5seq.sequence.splits.samples import cut_by_sample, samples_of

# The training rows and the validation rows.
Pair = tuple[Members, Members]


@dataclasses.dataclass(frozen=True)
class Rules:
    """The options of `split` and `folds`.

    Attributes:
        seed: That of the shuffle or, in a stable split, of the hash.
        labels_at: If the split is stratified, gives the label at each of some positions in the
            view, or at all of them for None.
    """

    shuffle: bool
    seed: int
    is_stable: bool
    labels_at: Callable[[Rows | None], Array] | None
    groups: Any

    @property
    def is_by_position(self) -> bool:
        return not self.shuffle and self.labels_at is None and self.groups is None

    @property
    def scatters_rows(self) -> bool:
        return self.shuffle and self.groups is None


@dataclasses.dataclass(frozen=True)
class Units:
    """The things that go to one side of a split or the other.

    Attributes:
        rows: The row of each, or with `lengths` its first row.
        lengths: If the units are stretches of the patches of one sample, the patches in each.
        labels: The label of each, as given.
        classes: The labels, numbered.
        groups: The number of each one's group.
    """

    rows: Rows
    lengths: Rows | None
    labels: Array | None
    classes: Rows | None
    groups: Rows | None

    @property
    def classes_or_zeros(self) -> Rows:
        if self.classes is None:
            return np.zeros(len(self.rows), np.int64)
        return self.classes

    def pair(self, is_held: Array) -> Pair:
        """Both sides, given a mask of the units that are for validation."""
        if self.lengths is None:
            return self.rows[~is_held], self.rows[is_held]
        train = RowRanges(self.rows[~is_held], self.lengths[~is_held])
        return train, RowRanges(self.rows[is_held], self.lengths[is_held])

    def fold(self, held: Rows) -> Pair:
        """As `pair`, given ascending positions. All folds share one list of the rows."""
        if self.lengths is None:
            return Remainder(self.rows, held), self.rows[held]
        return self.pair(np.isin(np.arange(len(self.rows)), held))


def rules_of(
    loader: Loader, shuffle: Any, seed: Any, stable: Any, stratify: Any, groups: Any
) -> Rules:
    """The options of `split` and `folds`, checked."""

    def targets_at(positions: Rows | None) -> Array:
        view = loader if positions is None else loader.subset(positions)
        return classes_of(view.targets(), "stratify=True")

    def given_labels_at(positions: Rows | None) -> Array:
        if np.shape(stratify)[:1] != (loader.num_samples,):
            arguments.one_per_row("stratify", stratify, loader.num_samples)  # which raises
        labels = np.asarray(stratify if positions is None else stratify[positions])
        if labels.size > len(labels):  # one-hot
            return classes_of(labels, "`stratify`")
        return labels

    labels_at: Callable[[Rows | None], Array] | None
    if isinstance(stratify, bool | np.bool_):
        labels_at = targets_at if stratify else None
    elif np.ndim(stratify) > 0:
        labels_at = given_labels_at
    else:
        raise TypeError(
            f"`stratify` must be True or False, or a label for each row, but got {stratify!r}."
        )
    is_stable = arguments.flag("stable", stable)
    if is_stable and (groups is None or labels_at):
        raise ValueError(
            "stable=True decides each group's side from its value alone. So it needs `groups`, "
            "such as an id for each row, and cannot be combined with `stratify`."
        )
    shuffle = seed is not None if shuffle is None else arguments.flag("shuffle", shuffle)
    if seed is not None:
        seed = arguments.integer("seed", seed, minimum=0)
    else:
        seed = 0 if is_stable else seeds.seed_for_splits(core_of(loader))
    return Rules(shuffle, seed, is_stable, labels_at, _groups_by_row(loader, groups))


def _groups_by_row(loader: Loader, groups: Any) -> Any:
    """`groups`; or if it has a value for each time step, that of each window's first step."""
    if groups is None or isinstance(groups, str) or np.shape(groups)[:1] == (loader.num_samples,):
        return groups
    rows = loader.rows()
    for array in core_of(loader).sources.lazies:
        trails = trace(array, regions.Regions.of_rows(rows, rows + 1), stop_at_pieces=True)
        for trail in trails:
            windows = trail.end
            if not isinstance(windows, Windows) or len(trail.regions) != len(rows):
                continue
            if np.shape(groups)[:1] == windows.base.shape[:1]:
                steps = np.empty(len(rows), np.int64)
                steps[trail.regions.owners] = windows.row_at(trail.regions.starts, 0)
                return np.asarray(groups)[steps]
    return groups


def units_of(
    sources: Sources, footprints: Footprints, members: Members, rules: Rules
) -> Units | None:
    """The units of a view's rows; None if a cut in the view's order is all that it takes."""
    # All the patches of a sample stay together. The patches of a single sample cannot.
    if any(isinstance(pieces, Patches) for pieces in footprints.pieces):
        rows, lengths = _rows_or_stretches(sources, members, rules)
        samples = samples_of(footprints, rows)
        if samples is not None and samples.min() < samples.max():
            return _labelled(sources, rules, rows, lengths, samples)
    if not rules.shuffle and not rules.labels_at and rules.groups is None:
        return None
    return _labelled(sources, rules, member_rows(members, "A split"), lengths=None, samples=None)


def _rows_or_stretches(
    sources: Sources, members: Members, rules: Rules
) -> tuple[Rows, Rows | None]:
    """Each row. For very many patches, the start and the length of each sample's stretch."""
    ranges = row_ranges_of(members)
    has_groups_by_row = not isinstance(rules.groups, str | None)
    if ranges and len(members) > regions.MOST_LISTED_ROWS and not has_groups_by_row:
        all_pieces = [pieces for lazy in sources.lazies for pieces in own_pieces(lazy)]
        for pieces in all_pieces:
            if isinstance(pieces, Patches):
                return cut_by_sample(pieces, ranges)
    return member_rows(members, "A split"), None


def _labelled(
    sources: Sources, rules: Rules, rows: Rows, lengths: Rows | None, samples: Rows | None
) -> Units:
    groups = None
    if rules.groups is not None:
        groups = _group_numbers(sources, rules.groups, rows)
    elif samples is not None:
        _, groups = np.unique(samples, return_inverse=True)
    if not rules.labels_at:
        return Units(rows, lengths, labels=None, classes=None, groups=groups)
    first_positions = None if lengths is None else bounds_of(lengths)[:-1]
    labels = rules.labels_at(first_positions)
    return Units(rows, lengths, labels, arguments.codes_of("stratify", labels, len(rows)), groups)


def _group_numbers(sources: Sources, groups: Any, rows: Rows) -> Rows:
    if isinstance(groups, str):
        _, groups = sources.origins(rows, "groups", groups)
    return arguments.codes_of("groups", groups, len(rows))


def rules_for_samples(sources: Sources, rules: Rules, copies: Copies) -> Rules:
    """The rules for the first row of each sample. Groups that share a sample become one."""
    all_labels_at = rules.labels_at

    def labels_at(positions: Rows | None) -> Array:
        assert all_labels_at is not None
        return all_labels_at(copies.firsts if positions is None else copies.firsts[positions])

    groups = None
    if rules.groups is not None:
        numbers = _group_numbers(sources, rules.groups, copies.rows)
        groups = join_groups(sources, numbers, copies)[copies.firsts]
    return dataclasses.replace(rules, labels_at=labels_at if all_labels_at else None, groups=groups)


def join_groups(sources: Sources, numbers: Rows, copies: Copies) -> Rows:
    """The number of each row's group, once the groups that share a sample are one."""
    count = int(numbers.max()) + 1
    shared = (numbers, numbers[copies.firsts][copies.samples])
    links = scipy.sparse.coo_matrix((np.ones(len(numbers), bool), shared), (count, count))
    joined_count, joined = scipy.sparse.csgraph.connected_components(links, directed=False)
    if joined_count == 1 < count:
        raise ValueError(
            f"The `groups` of {sources.label('x')} cannot be kept apart, since all of them "
            "share repeated rows. Give all the copies of a row the same group."
        )
    joined_numbers: Rows = joined[numbers]
    return joined_numbers
