"""A loader's position as plain data. Users store it, so each released version stays readable."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from keras_h5seq import arguments, notify
from keras_h5seq.order.resuming import continued, recut
from keras_h5seq.order.row_order import Recut, RowOrder
from keras_h5seq.order.span import Position, Share
from keras_h5seq.sequence.core import Core, Loader, Progress, change, core_of
from keras_h5seq.sequence.resuming import fingerprints

VERSION = 2
_COUNTS = ("epoch", "batches", "steps")
_ADDED_IN_VERSION_2 = ("served", "left", "permuted", "recut", "rows", "data")
_AFRESH = "To go on regardless, from the start of that epoch, pass strict=False."
_WAS_PERMUTED = "fit(shuffle=True) had reordered the batches of this unshuffled loader"


def state_of(core: Core) -> dict[str, Any]:
    """What `get_state` returns."""
    row_order = core.row_order
    position = core.progress.position
    if counter := core.progress.counter:
        row_order, position = counter()
    state = _state_at(row_order, position)
    state["rows"] = fingerprints.of_rows(row_order)
    state["data"] = fingerprints.of_data(core.sources)
    return state


def restore(loader: Loader, state: Any, strict: bool) -> None:
    """What `set_state` does."""
    core = core_of(loader)
    state = _in_present_version(state, core.row_order)
    row_order = core.row_order
    if core.draws_seeds:
        row_order = row_order.replace(seed=arguments.integer("seed", state["seed"], minimum=0))
    misfit = _misfit(state, dataclasses.replace(core, row_order=row_order))
    if misfit and strict:
        raise ValueError(f"{misfit} {_AFRESH}")
    change(loader, row_order=row_order)
    if misfit:
        progress = Progress(Position(state["epoch"]), is_resumed=True)
        change(loader, row_order=row_order.without_recut(), progress=progress)
    else:
        _resume(loader, row_order, state)


def set_row_order(loader: Loader, row_order: RowOrder) -> None:
    """Give the loader other batches. A position that `set_state` has set still holds, if it can."""
    core = core_of(loader)
    position = core.progress.position
    start = Position(position.epoch)
    if _order_settings(row_order) == _order_settings(core.row_order):
        if core.progress.is_resumed:
            _resume(loader, row_order, _state_at(core.row_order, position))
            return
        served = core.row_order.served(start.epoch, 0)
        row_order = continued(core.row_order, served, row_order, start)
    elif core.progress.is_resumed and position.batches:
        _warn_afresh("a new `seed` or `shuffle` gives the rows another order")
    change(loader, row_order=row_order, progress=Progress(start, counter=core.progress.counter))


def set_epoch(loader: Loader, epoch: int) -> None:
    """Put the loader at the top of an epoch."""
    core = core_of(loader)
    row_order = core.row_order
    # Only an endless chain goes on, in later epochs, from where it was resumed.
    if row_order.recut and (epoch <= row_order.recut.epoch or not row_order.chain_steps):
        row_order = row_order.without_recut()
    if core.progress.counter and epoch == core.epoch + 1:
        looped, _ = core.progress.counter()
        was_resized = looped.batch_size != row_order.batch_size
        if was_resized and _order_settings(looped) == _order_settings(row_order):
            # The size was set during the last loop or after it, and that loop kept the old one.
            row_order = continued(looped, looped.served(epoch, 0), row_order, Position(epoch))
    change(loader, row_order=row_order, progress=Progress(Position(epoch)))


def fit_to_share(loader: Loader, share: Share, per_epoch: int, is_permuted: bool) -> None:
    """Cut the rest of a resumed epoch for the processes and devices that `fit` has."""
    core = core_of(loader)
    row_order = core.row_order
    position = core.progress.position
    if not (core.progress.is_resumed and position.batches):
        return
    has_same_permutation = is_permuted and position.permuted == per_epoch
    was_cut_for_one_device = share != Share() and row_order.is_recut_at(
        position.epoch, position.batches
    )
    if position.permuted and not has_same_permutation:
        _warn_afresh(_WAS_PERMUTED)
        position = Position(position.epoch)
    elif position.batches % share.count or was_cut_for_one_device:
        served = row_order.served(position.epoch, position.batches)
        rows_left = (len(row_order) - position.batches) * row_order.step_rows
        row_order, position = recut(row_order, position, served, rows_left, share, per_epoch)
    change(
        loader, row_order=row_order, progress=dataclasses.replace(core.progress, position=position)
    )


def _state_at(row_order: RowOrder, position: Position) -> dict[str, Any]:
    """A state without its fingerprints."""
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "batches": position.batches,
        "steps": position.steps,
        "permuted": position.permuted,
        "served": row_order.served(position.epoch, position.batches),
        "left": max(0, len(row_order) - position.batches) * row_order.step_rows,
        "recut": row_order.is_recut_at(position.epoch, position.batches),
        **_order_settings(row_order),
        **_batch_settings(row_order),
    }


def _order_settings(row_order: RowOrder) -> dict[str, Any]:
    """What fixes the order of rows."""
    return {
        "seed": row_order.seed,
        "num_samples": len(row_order.members),
        "shuffle": row_order.shuffle,
        "block_size": row_order.block_size,
        "resampled": row_order.draw is not None or row_order.mix is not None,
        "buckets": row_order.bucketing and row_order.bucketing.bucket_count,
    }


def _batch_settings(row_order: RowOrder) -> dict[str, Any]:
    """What fixes how the order of rows is cut into batches."""
    return {
        "batch_size": row_order.batch_size,
        "drop_remainder": row_order.drop_remainder,
        "steps_per_epoch": row_order.steps,
        # Not which shard, so that one process may save the state for all.
        "shards": [count for _, count in row_order.shards],
    }


def _in_present_version(given: Any, row_order: RowOrder) -> dict[str, Any]:
    """A state that was stored by any release, checked and with all that this one needs."""
    if not isinstance(given, Mapping):
        raise TypeError(f"`state` must be a dict from get_state(), but got {given!r:.80}.")
    state = dict(given)
    if state.get("version") not in (1, VERSION):
        raise ValueError(
            f"This state has version {state.get('version')!r:.20}, and this keras_h5seq reads "
            f"versions up to {VERSION}. Pass a dict from get_state(); if it is one, upgrade the "
            "package."
        )
    names = [*_COUNTS, *_order_settings(row_order), *_batch_settings(row_order)]
    if state["version"] > 1:
        names += _ADDED_IN_VERSION_2
    for name in names:
        if name not in state:
            raise ValueError(f"This state lacks {name!r}. Pass all of what get_state() gave.")
    for name in _COUNTS:
        arguments.integer(name, state[name], minimum=0)
    if state["version"] == 1:
        return _from_version_1(state, row_order)
    return state


def _from_version_1(state: dict[str, Any], row_order: RowOrder) -> dict[str, Any]:
    """Add what version 2 has, but for the fingerprints, which cannot be known."""
    step_rows = state["batch_size"]
    if not row_order.is_ordered:
        step_rows *= math.prod(state["shards"])
    served = state["batches"] * step_rows
    if steps := state["steps_per_epoch"]:
        left = steps * step_rows - served
        served += state["epoch"] * steps * step_rows
    else:
        left = max(0, state["num_samples"] - served)
    return {**state, "served": served, "left": left, "permuted": 0, "recut": False}


def _misfit(state: dict[str, Any], core: Core) -> str | None:
    """Why the state is not of this loader's rows and data; None if it is."""
    row_order = core.row_order
    for name, value in _order_settings(row_order).items():
        if state[name] != value:
            return (
                f"This state was saved with {name}={state[name]!r:.80}, but the loader has "
                f"{name}={value!r}, so it would serve other rows. Build the loader as it was."
            )
    if (state["steps_per_epoch"] is None) != (row_order.steps is None):
        return (
            f"This state was saved with steps_per_epoch={state['steps_per_epoch']!r:.80}, but the "
            f"loader has steps_per_epoch={row_order.steps}. Give one to both runs, or to neither."
        )
    if "rows" in state and state["rows"] != fingerprints.of_rows(row_order):
        remedy = "Give each view a state and a backup folder of its own."
        if core.draws_seeds:
            remedy += " Under seed=None, only keras.utils.set_random_seed repeats a shuffled split."
        return (
            "This state was saved on a view of other rows, such as another fold, split or subset. "
            f"{remedy}"
        )
    if "data" in state and state["data"] != fingerprints.of_data(core.sources):
        return (
            f"This state was saved on other data than {core.sources.label('x')}: its values, "
            "shapes or order differ. Pass the same files, in the same order."
        )
    return None


def _resume(loader: Loader, row_order: RowOrder, state: dict[str, Any]) -> None:
    """Give the loader this row order, at the position that `state` holds."""
    position = Position(state["epoch"], state["batches"], state["steps"], state["permuted"])
    if row_order.recut:
        row_order = row_order.without_recut()
    if all(state[name] == value for name, value in _batch_settings(row_order).items()):
        # A subclass may have a `__len__` of its own.
        count = len(loader) if row_order is core_of(loader).row_order else len(row_order)
        if position.batches > count:
            raise ValueError(
                f"This state is {position.batches:,} batches into an epoch of {count:,}. Pass it "
                "as get_state() gave it."
            )
        if state["recut"]:
            row_order = row_order.replace(
                recut=Recut(position.epoch, position.batches, state["served"])
            )
    elif obstacle := _obstacle_to_recut(row_order, state):
        if position.batches and not state["left"]:  # the epoch was over
            position = Position(position.epoch, len(row_order))
        elif position.batches:
            _warn_afresh(obstacle)
            position = Position(position.epoch)
        else:
            position = Position(position.epoch)
        saved = _as_saved(row_order, state)
        served = state["served"]
        if state["permuted"] and state["left"]:  # any of the epoch's batches may be yet to come
            served -= state["batches"] * saved.step_rows
        row_order = continued(saved, served, row_order, position)
    else:
        row_order, position = recut(
            row_order, position, state["served"], state["left"], Share(), len(row_order)
        )
    change(loader, row_order=row_order, progress=Progress(position, is_resumed=True))


def _as_saved(row_order: RowOrder, state: dict[str, Any]) -> RowOrder:
    """The row order with the batch settings that `state` was saved under."""
    return row_order.replace(
        batch_size=state["batch_size"],
        drop_remainder=state["drop_remainder"],
        steps=state["steps_per_epoch"],
        shards=tuple((0, count) for count in state["shards"]),
    )


def _obstacle_to_recut(row_order: RowOrder, state: dict[str, Any]) -> str | None:
    """Why a loader with other batch settings cannot go on from the state. None if it can."""
    if row_order.bucketing and row_order.draw is None:
        return "the batches of a bucket() view depend on the batch size and the shards"
    if row_order.mix and state["batch_size"] != row_order.batch_size:
        return "the batches of a mix() view depend on the batch size"
    if state["permuted"]:
        return _WAS_PERMUTED
    if row_order.is_ordered and state["shards"] != _batch_settings(row_order)["shards"]:
        return "each shard of an ordered() view has a fixed part of the rows"
    return None


def _warn_afresh(reason: str) -> None:
    notify.warn(
        f"The epoch starts afresh, and serves some rows again: the state is from another set-up, "
        f"and {reason}. Resume with the same batch size and processes to go on exactly."
    )
