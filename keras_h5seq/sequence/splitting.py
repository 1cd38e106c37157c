"""Dividing a view's rows between training and validation, so that no time step is in both."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.windows import Windows
from keras_h5seq.order import splits
from keras_h5seq.order.plan import Members, Plan, pick
from keras_h5seq.order.streams import Stream, generator
from keras_h5seq.sequence.sources import Sources
from keras_h5seq.storage.reader import Array, Rows, as_rows


def split_members(
    sources: Sources,
    plan: Plan,
    fraction: Any,
    shuffle: bool,
    classes: Callable[[], Array] | None,
    groups: Any,
) -> tuple[Members, Members]:
    """The training rows and the validation rows, each in the view's order."""
    if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
        raise ValueError(f"`validation_split` must lie between 0 and 1, but got {fraction!r}.")
    fraction, members = float(fraction), plan.members
    cut = splits.training_count(len(members), fraction)
    if groups is None and cut in (0, len(members)):
        raise ValueError(
            f"validation_split={fraction} leaves one side of {len(members):,} rows empty. "
            "Use another fraction, or more data."
        )
    train, validation = members[:cut], members[cut:]
    if shuffle or classes or groups is not None:
        rng = generator(plan.seed, Stream.SPLIT) if shuffle else None
        codes = np.unique(classes(), return_inverse=True)[1] if classes else None
        rows = as_rows(members)
        if groups is not None:
            mask = splits.by_group(_group_values(sources, rows, groups), codes, fraction, rng)
        else:
            mask = splits.by_row(
                np.zeros(len(rows), int) if codes is None else codes, fraction, rng
            )
        train, validation = rows[~mask], rows[mask]

    for windows in sources.windows:
        apart = _apart(train, validation, windows)
        if shuffle and groups is None and len(apart) < len(train):
            raise ValueError(
                "A shuffled split of overlapping windows would leak: validation windows would "
                "share time steps with training windows. Pass shuffle=False to hold out the end, "
                "or `groups` ('file', 'dataset' or one value a window) to hold out whole series."
            )
        if len(apart) == 0:
            raise ValueError(
                f"Every training window of {windows.length:,} steps overlaps a validation window. "
                "Use shorter windows or a smaller `validation_split`, or split by `groups`."
            )
        train = apart
    return train, validation


def _group_values(sources: Sources, rows: Rows, groups: Any) -> Array:
    if not isinstance(groups, str):
        return arguments.one_per_row("groups", groups, len(rows))
    if groups not in ("file", "dataset") or not sources.catalogs:
        raise ValueError(
            "`groups` must be one value for each row or, for data in files, 'file' or 'dataset', "
            f"but got {groups!r}."
        )
    catalog = max(sources.catalogs, key=lambda each: len(each.keys))
    datasets = catalog.dataset_of(rows)
    return datasets if groups == "dataset" else catalog.owners[datasets]


def _apart(train: Members, validation: Members, windows: Windows) -> Members:
    """The training windows that share no time step with a validation window."""
    if isinstance(train, range) and isinstance(validation, range):
        # Only those next to the seam can, so a billion windows need no array.
        seam = train[max(0, len(train) - windows.reach) :]
        return train[: len(train) - len(seam) + len(_apart(as_rows(seam), validation[:1], windows))]
    starts = windows.starts(as_rows(train))
    held = np.sort(windows.starts(as_rows(validation)))
    overlapping = held.searchsorted(starts + windows.length) - held.searchsorted(
        starts - windows.length, side="right"
    )
    return pick(train, np.flatnonzero(overlapping == 0))
