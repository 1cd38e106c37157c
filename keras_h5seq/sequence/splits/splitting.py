"""Dividing a view's rows between training and validation, so that no value is in both."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_h5seq import arguments, notify
from keras_h5seq.array.views.patches import Patches
from keras_h5seq.names import listing
from keras_h5seq.order import folds, splits
from keras_h5seq.order.members import (
    Members,
    Remainder,
    RowRanges,
    listed,
    pick,
    row_ranges_of,
    without,
)
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.order.streams import Stream, generator
from keras_h5seq.rows import Array, Rows, bounds_of, grouped, spanned
from keras_h5seq.sequence.sources import Sources
from keras_h5seq.sequence.splits.labels import classes_of
from keras_h5seq.sequence.splits.overlaps import apart

if TYPE_CHECKING:
    from keras_h5seq.sequence.h5sequence import H5Sequence

Pair = tuple[Members, Members]

# More patches than this are dealt out by sample, with no look at each.
_MOST_LISTED_PATCHES = 2**22


@dataclasses.dataclass(frozen=True)
class Rules:
    """`classes` gives one label for each of some positions in the view, or for all."""

    shuffle: bool
    classes: Callable[[Rows | None], Array] | None
    groups: Any


@dataclasses.dataclass(frozen=True)
class _Units:
    """What is dealt out: rows, or with `weights`, stretches of so many patches of one sample."""

    rows: Rows
    classes: Rows | None
    groups: Rows | None
    weights: Rows | None = None
    labels: Array | None = None  # as given, where `classes` numbers them

    def fold(self, held: Rows) -> Pair:
        """As `pair`, for ascending positions. All folds share one list of the rows."""
        if self.weights is None:
            return Remainder(self.rows, held), self.rows[held]
        return self.pair(np.isin(np.arange(len(self.rows)), held))

    def pair(self, is_held: Array) -> Pair:
        if self.weights is None:
            return self.rows[~is_held], self.rows[is_held]
        return RowRanges(self.rows[~is_held], self.weights[~is_held]), RowRanges(
            self.rows[is_held], self.weights[is_held]
        )


def split_members(sources: Sources, plan: RowOrder, fraction: Any, rules: Rules) -> Pair:
    """The training rows and the validation rows, each in the view's order."""
    if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
        raise ValueError(f"`validation_split` must lie between 0 and 1, but got {fraction!r}.")
    fraction, members = float(fraction), plan.members
    cut = splits.training_count(len(members), fraction)
    if rules.groups is None and cut in (0, len(members)):
        raise ValueError(
            f"validation_split={fraction} leaves one side of {len(members):,} rows empty. "
            "Use another fraction, or more data."
        )
    units, rng = _units(sources, members, rules), _generator(plan, rules)
    if units is None:
        pair = pick(members, range(cut)), pick(members, range(cut, len(members)))
    elif units.groups is None:
        pair = units.pair(splits.by_row(_or_zeros(units), fraction, rng))
    else:
        is_held = splits.by_group(units.groups, units.classes, fraction, rng, units.weights)
        pair = units.pair(is_held)
        if units.classes is not None and units.labels is not None and rules.groups is not None:
            _warn_of_one_sided(units.classes, units.labels, is_held)
    return apart(sources, *pair, is_scattered=rules.shuffle and rules.groups is None)


def fold_members(sources: Sources, plan: RowOrder, count: int, rules: Rules) -> list[Pair]:
    members = plan.members
    if count > len(members):
        raise ValueError(f"{count:,} folds need as many rows, but there are only {len(members):,}.")
    units, rng = _units(sources, members, rules), _generator(plan, rules)
    if units is None:
        size, extra = divmod(len(members), count)
        cuts = itertools.pairwise(fold * size + min(fold, extra) for fold in range(count + 1))
        pairs = [(without(members, range(*cut)), pick(members, range(*cut))) for cut in cuts]
    else:
        if units.groups is None:
            dealt = folds.by_row(_or_zeros(units), count, rng)
        else:
            dealt = folds.by_group(units.groups, units.classes, count, rng, units.weights)
        by_fold = dict(grouped(dealt))
        pairs = [units.fold(by_fold.get(fold, dealt[:0])) for fold in range(count)]
    return [
        apart(sources, *pair, is_scattered=rules.shuffle and rules.groups is None) for pair in pairs
    ]


def _generator(plan: RowOrder, rules: Rules) -> np.random.Generator | None:
    return generator(plan.seed, Stream.SPLIT) if rules.shuffle else None


def _or_zeros(units: _Units) -> Rows:
    return np.zeros(len(units.rows), np.int64) if units.classes is None else units.classes


def _units(sources: Sources, members: Members, rules: Rules) -> _Units | None:
    """None if a cut in the view's order is all it takes."""
    patches, picks = next((e for e in sources.overlaps if isinstance(e[0], Patches)), (None, None))
    stretches = row_ranges_of(members) if picks is None else None
    weights = positions = samples = None
    if (
        patches
        and stretches
        and len(members) > _MOST_LISTED_PATCHES
        and isinstance(rules.groups, str | None)
    ):
        rows, weights = _by_sample(patches, stretches)
        positions, samples = bounds_of(weights)[:-1], patches.samples_of(rows)
    elif patches:
        rows = listed(members, "A split")
        samples = _samples_of(sources, rows)
    if samples is not None and samples.min() == samples.max():  # one sample is split by position
        weights = positions = samples = None
    if samples is None:
        if not (rules.shuffle or rules.classes or rules.groups is not None):
            return None
        rows = listed(members, "A split")
    groups = None if rules.groups is None else _group_codes(sources, rows, rules.groups)
    if samples is not None and groups is None:
        groups = np.unique(samples, return_inverse=True)[1]
    labels = rules.classes(positions) if rules.classes else None
    classes = None if labels is None else arguments.codes_of("stratify", labels, len(rows))
    return _Units(rows, classes, groups, weights, labels)


def _warn_of_one_sided(classes: Rows, labels: Array, is_held: Array) -> None:
    for side, rows in (("training", ~is_held), ("validation", is_held)):
        if (is_absent := ~np.isin(classes, classes[rows])).any():
            notify.warn(
                f"Keeping the groups whole leaves no {side} rows of the classes "
                f"{listing(np.unique(labels.ravel()[is_absent]).tolist())}, which lie in too few "
                "groups. Use smaller groups, another `validation_split`, or folds()."
            )
            return


def _samples_of(sources: Sources, rows: Rows) -> Rows:
    """A number for the sample that each row is a patch of. A row that is no patch has its own."""
    samples, first = -1 - np.arange(len(rows)), 0
    for patches, picks in (each for each in sources.overlaps if isinstance(each[0], Patches)):
        numbers = rows if picks is None else picks[rows]
        is_new = (numbers >= 0) & (samples < 0)
        samples[is_new] = first + patches.samples_of(numbers[is_new])
        first += patches.base.shape[0]
    return samples


def _by_sample(patches: Patches, stretches: RowRanges) -> tuple[Rows, Rows]:
    """The stretches, cut wherever a new sample begins."""
    stops = stretches.starts + stretches.lengths
    firsts = patches.samples_of(stretches.starts)
    counts = patches.samples_of(stops - 1) - firsts + 1
    samples = spanned(firsts, counts)
    starts = np.maximum(np.repeat(stretches.starts, counts), patches.first_of(samples))
    return starts, np.minimum(np.repeat(stops, counts), patches.first_of(samples + 1)) - starts


def _group_codes(sources: Sources, rows: Rows, groups: Any) -> Rows:
    if isinstance(groups, str):
        groups = sources.origins(rows, "groups", groups)[1]
    return arguments.codes_of("groups", groups, len(rows))


def rules_of(loader: H5Sequence, shuffle: Any, stratify: Any, groups: Any) -> Rules:
    def classes(positions: Rows | None) -> Array:
        if is_flag:
            view = loader if positions is None else loader.subset(positions)
            return classes_of(view.targets(), "stratify=True")
        if np.shape(stratify)[:1] != (loader.num_samples,):
            arguments.one_per_row("stratify", stratify, loader.num_samples)
        given = np.asarray(stratify if positions is None else stratify[positions])
        return classes_of(given, "`stratify`") if given.size > len(given) else given

    is_flag = isinstance(stratify, bool | np.bool_)
    if not is_flag and np.ndim(stratify) == 0:
        raise TypeError(
            f"`stratify` must be True or False, or a label for each row, but got {stratify!r}."
        )
    return Rules(
        arguments.flag("shuffle", shuffle), classes if not is_flag or stratify else None, groups
    )
