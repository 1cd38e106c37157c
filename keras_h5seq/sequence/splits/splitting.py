"""Dividing a view's rows between training and validation, so that no value is in both."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_h5seq import notify
from keras_h5seq.names import listing
from keras_h5seq.order import folds, splits
from keras_h5seq.order.members import Members, Remainder, member_rows, pick, without
from keras_h5seq.order.streams import Stream, generator
from keras_h5seq.rows import Array, grouped
from keras_h5seq.sequence.sources import Sources
from keras_h5seq.sequence.splits import stable
from keras_h5seq.sequence.splits.copies import Copies, copies_among
from keras_h5seq.sequence.splits.footprints import Footprints
from keras_h5seq.sequence.splits.overlaps import drop_overlaps
from keras_h5seq.sequence.splits.sorted_classes import require_classes_in_training
from keras_h5seq.sequence.splits.units import (
    Pair,
    Rules,
    Units,
    join_groups,
    rules_for_samples,
    units_of,
)


def split_members(sources: Sources, members: Members, fraction: Any, rules: Rules) -> Pair:
    """The training rows and the validation rows, each in the view's order."""
    if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
        raise ValueError(f"`validation_split` must lie between 0 and 1, but got {fraction!r}.")
    if rules.is_stable:
        return _stable_pairs(sources, members, rules, [0, float(fraction)])[0]
    rng = _generator(rules)

    def divide(units: Units | None, members: Members) -> list[Pair]:
        return [_split(units, members, float(fraction), rng, rules)]

    return _pairs(sources, members, rules, divide)[0]


def fold_members(sources: Sources, members: Members, count: int, rules: Rules) -> list[Pair]:
    """The training rows and the validation rows of each of `count` folds."""
    if rules.is_stable:
        return _stable_pairs(sources, members, rules, np.arange(count + 1) / count)

    def divide(units: Units | None, members: Members) -> list[Pair]:
        if count > len(members):
            raise ValueError(
                f"{count:,} folds need as many distinct rows, but there are only {len(members):,}."
            )
        if units is None:
            return _consecutive_folds(members, count)
        return _dealt_folds(units, count, _generator(rules))

    return _pairs(sources, members, rules, divide)


def _pairs(
    sources: Sources,
    members: Members,
    rules: Rules,
    divide: Callable[[Units | None, Members], list[Pair]],
) -> list[Pair]:
    """Divide the samples, send each copy after its sample, and drop the rows that overlap."""
    footprints = Footprints(sources.lazies)
    copies = copies_among(sources, footprints, members)
    samples = members
    sample_rules = rules
    if copies:
        samples = copies.rows[copies.firsts]
        sample_rules = rules_for_samples(sources, rules, copies)
    pairs = divide(units_of(sources, footprints, samples, sample_rules), samples)
    if rules.is_by_position:
        require_classes_in_training(sources, samples, [validation for _, validation in pairs])
    if copies:
        pairs = [_with_copies(validation, copies) for _, validation in pairs]
    return [drop_overlaps(footprints, *pair, is_scattered=rules.scatters_rows) for pair in pairs]


def _stable_pairs(sources: Sources, members: Members, rules: Rules, bounds: Any) -> list[Pair]:
    """A pair for each interval between `bounds`, which holds out the groups that score in it."""
    rows = member_rows(members, "A split")
    scores = stable.scores_of(sources, rules.groups, rows, rules.seed)
    footprints = Footprints(sources.lazies)
    if copies := copies_among(sources, footprints, members):  # joined groups take their lowest
        distinct, groups = np.unique(scores, return_inverse=True)
        groups = join_groups(sources, groups, copies)
        lowest = np.ones(len(distinct))
        np.minimum.at(lowest, groups, scores)
        scores = lowest[groups]
    held_in = dict(grouped(np.searchsorted(bounds, scores, side="right") - 1))
    pairs = []
    for number in range(len(bounds) - 1):
        held = held_in.get(number, rows[:0])
        if len(held) in (0, len(rows)):
            count = len(np.unique(scores))
            raise ValueError(
                f"With stable=True, chance leaves one side without any of the {count:,} "
                f"distinct groups of {sources.label('x')}. Use smaller groups or another `seed`."
            )
        pairs.append(
            drop_overlaps(footprints, Remainder(rows, held), rows[held], is_scattered=False)
        )
    return pairs


def _with_copies(validation: Members, copies: Copies) -> Pair:
    """Both sides, given the first row of each sample that is for validation."""
    is_held = np.isin(copies.rows[copies.firsts], member_rows(validation, "A split"))
    held = np.flatnonzero(is_held[copies.samples])
    return Remainder(copies.rows, held), copies.rows[held]


def _split(
    units: Units | None,
    members: Members,
    fraction: float,
    rng: np.random.Generator | None,
    rules: Rules,
) -> Pair:
    cut = splits.training_count(len(members), fraction)
    if rules.groups is None and cut in (0, len(members)):
        raise ValueError(
            f"validation_split={fraction} leaves one side of {len(members):,} distinct rows empty. "
            "Use another fraction, or more data."
        )
    if units is None:
        return pick(members, range(cut)), pick(members, range(cut, len(members)))
    if units.groups is None:
        return units.pair(splits.by_row(units.classes_or_zeros, fraction, rng))
    is_held = splits.by_group(units.groups, units.classes, fraction, rng, units.lengths)
    if rules.groups is not None:
        _warn_of_one_sided_classes(units, is_held)
    return units.pair(is_held)


def _consecutive_folds(members: Members, count: int) -> list[Pair]:
    size, rows_left_over = divmod(len(members), count)
    bounds = [fold * size + min(fold, rows_left_over) for fold in range(count + 1)]
    held = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
    return [(without(members, positions), pick(members, positions)) for positions in held]


def _dealt_folds(units: Units, count: int, rng: np.random.Generator | None) -> list[Pair]:
    if units.groups is None:
        fold_of_unit = folds.by_row(units.classes_or_zeros, count, rng)
    else:
        fold_of_unit = folds.by_group(units.groups, units.classes, count, rng, units.lengths)
    held = dict(grouped(fold_of_unit))
    nothing = np.zeros(0, np.int64)
    return [units.fold(held.get(fold, nothing)) for fold in range(count)]


def _generator(rules: Rules) -> np.random.Generator | None:
    if rules.shuffle:
        return generator(rules.seed, Stream.SPLIT)
    return None


def _warn_of_one_sided_classes(units: Units, is_held: Array) -> None:
    if units.classes is None or units.labels is None:
        return
    for side, is_on_side in (("training", ~is_held), ("validation", is_held)):
        is_absent = ~np.isin(units.classes, units.classes[is_on_side])
        if is_absent.any():
            absent = np.unique(units.labels.ravel()[is_absent]).tolist()
            notify.warn(
                f"Keeping the groups whole leaves no {side} rows of the classes {listing(absent)}, "
                "which lie in too few groups. Use smaller groups, another `validation_split`, or "
                "folds()."
            )
            return
