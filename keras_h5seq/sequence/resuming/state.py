"""A loader's position as plain data. Users store it, so each released version stays readable."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_h5seq import arguments, notify
from keras_h5seq.order.resuming import recut
from keras_h5seq.order.row_order import Recut, RowOrder
from keras_h5seq.order.span import Position, Share
from keras_h5seq.sequence.core import Core, Loader, Progress, change, core_of
from keras_h5seq.sequence.resuming import fingerprints

VERSION = 2
_COUNTS = ("epoch", "batches", "steps")
_AFRESH = "To go on regardless, from the start of that epoch, pass strict=False."


def state_of(core: Core) -> dict[str, Any]:
    progress = core.progress
    plan, position = progress.counter() if progress.counter else (core.plan, progress.position)
    rows, data = fingerprints.of_rows(plan), fingerprints.of_data(core.sources)
    return {**_place(plan, position), "rows": rows, "data": data}


def restore(loader: Loader, state: Any, strict: bool) -> None:
    core = core_of(loader)
    state = _in_present_version(state, core.plan)
    if misfit := _misfit(state, core):
        if strict:
            raise ValueError(f"{misfit} {_AFRESH}")
        change(loader, plan=core.plan.but(), progress=Progress(Position(state["epoch"])))
    else:
        _resume(loader, core.plan, state)


def replan(loader: Loader, plan: RowOrder) -> None:
    """Give the loader a plan with other batches. What `set_state` has set still holds."""
    core, position = core_of(loader), core_of(loader).progress.position
    state = _place(core.plan, position)
    if core.progress.is_resumed and _order_of(plan) == _order_of(core.plan):
        _resume(loader, plan, state)
    else:
        if core.progress.is_resumed and position.batches:
            _warn_afresh("a new `seed` or `shuffle` gives the rows another order")
        change(
            loader,
            plan=plan,
            progress=Progress(Position(position.epoch), counter=core.progress.counter),
        )


def fit_to_share(loader: Loader, share: Share, per_epoch: int, is_permuted: bool) -> None:
    """Cut the rest of a resumed epoch for the processes and devices that `fit` has."""
    core = core_of(loader)
    plan, position = core.plan, core.progress.position
    if not (core.progress.is_resumed and position.batches):
        return
    if position.permuted not in (0, per_epoch * is_permuted):
        _warn_afresh("fit(shuffle=True) had reordered the batches of this unshuffled loader")
        position = Position(position.epoch)
    elif position.batches % share.count or (
        share != Share() and plan.is_recut_at(position.epoch, position.batches)
    ):
        served, left = plan.served(position.epoch, position.batches), len(plan) - position.batches
        plan, position = recut(plan, position, served, left * plan.step_rows, share, per_epoch)
    change(loader, plan=plan, progress=dataclasses.replace(core.progress, position=position))


def _place(plan: RowOrder, position: Position) -> dict[str, Any]:
    return {
        "version": VERSION,
        **{name: getattr(position, name) for name in (*_COUNTS, "permuted")},
        "served": plan.served(position.epoch, position.batches),
        "left": max(0, len(plan) - position.batches) * plan.step_rows,
        "recut": plan.is_recut_at(position.epoch, position.batches),
        **_order_of(plan),
        **_cut_of(plan),
    }


def _order_of(plan: RowOrder) -> dict[str, Any]:
    """What fixes the order of rows."""
    return {
        "seed": plan.seed,
        "num_samples": len(plan.members),
        "shuffle": plan.shuffle,
        "block_size": plan.block_size,
        "resampled": plan.draw is not None or plan.mix is not None,
        "buckets": plan.bucketing and plan.bucketing[1],
    }


def _cut_of(plan: RowOrder) -> dict[str, Any]:
    """What fixes how the order of rows is cut into batches."""
    return {
        "batch_size": plan.batch_size,
        "drop_remainder": plan.drop_remainder,
        "steps_per_epoch": plan.steps,
        # Not which shard, so that one process may save the state for all.
        "shards": [count for _, count in plan.shards],
    }


def _in_present_version(given: Any, plan: RowOrder) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"`state` must be a dict from get_state(), but got {given!r:.80}.")
    state = dict(given)
    if state.get("version") not in (1, VERSION):
        raise ValueError(
            f"This state has version {state.get('version')!r:.20}, and this keras_h5seq reads "
            f"versions up to {VERSION}. Pass a dict from get_state(); if it is one, upgrade the "
            "package."
        )
    added = ("served", "left", "permuted", "recut", "rows", "data") * (state["version"] > 1)
    for name in (*_COUNTS, *_order_of(plan), *_cut_of(plan), *added):
        if name not in state:
            raise ValueError(f"This state lacks {name!r}. Pass all of what get_state() gave.")
    epoch, batches, _ = (arguments.integer(name, state[name], 0) for name in _COUNTS)
    if not added:  # version 1, which has no fingerprints
        steps, step_rows = state["steps_per_epoch"] or 0, state["batch_size"]
        for count in () if plan.is_ordered else state["shards"]:
            step_rows *= count
        left = (
            (steps - batches) * step_rows
            if steps
            else max(0, state["num_samples"] - batches * step_rows)
        )
        state |= {"served": (epoch * steps + batches) * step_rows, "left": left}
        state |= {"permuted": 0, "recut": False}
    return state


def _misfit(state: dict[str, Any], core: Core) -> str | None:
    plan = core.plan
    for name, value in _order_of(plan).items():
        if state[name] != value:
            return (
                f"This state was saved with {name}={state[name]!r:.80}, but the loader has "
                f"{name}={value!r}, so it would serve other rows. Build the loader as it was."
            )
    if (state["steps_per_epoch"] is None) != (plan.steps is None):
        return (
            f"This state was saved with steps_per_epoch={state['steps_per_epoch']!r:.80}, but the "
            f"loader has steps_per_epoch={plan.steps}. Give one to both runs, or to neither."
        )
    if "rows" in state and state["rows"] != fingerprints.of_rows(plan):
        return (
            "This state was saved on a view of other rows, such as another fold, split or subset. "
            "Give each view a state and a backup folder of its own."
        )
    if "data" in state and state["data"] != fingerprints.of_data(core.sources):
        return (
            f"This state was saved on other data than {core.sources.label('x')}: its values, "
            "shapes or order differ. Pass the same files, in the same order."
        )
    return None


def _resume(loader: Loader, plan: RowOrder, state: dict[str, Any]) -> None:
    position = Position(*(state[name] for name in (*_COUNTS, "permuted")))
    is_same_cut = all(state[name] == value for name, value in _cut_of(plan).items())
    plan = plan.but() if plan.recut else plan
    if is_same_cut and position.batches > (
        count := len(loader) if plan is core_of(loader).plan else len(plan)
    ):
        raise ValueError(
            f"This state is {position.batches:,} batches into an epoch of {count:,}. Pass it as "
            "get_state() gave it."
        )
    if is_same_cut and state["recut"]:
        plan = plan.but(recut=Recut(position.epoch, position.batches, state["served"]))
    elif not is_same_cut and (obstacle := _obstacle(plan, state)):
        if position.batches and state["left"]:
            _warn_afresh(obstacle)
        position = Position(
            position.epoch, len(plan) * (position.batches > 0 and not state["left"])
        )
    elif not is_same_cut:
        plan, position = recut(plan, position, state["served"], state["left"], Share(), len(plan))
    change(loader, plan=plan, progress=Progress(position, is_resumed=True))


def _obstacle(plan: RowOrder, state: dict[str, Any]) -> str | None:
    """Why the rows served are not simply the first of an order that any batches could go on in."""
    if plan.bucketing and plan.draw is None:
        return "the batches of a bucket() view depend on the batch size and the shards"
    if plan.mix and state["batch_size"] != plan.batch_size:
        return "the batches of a mix() view depend on the batch size"
    if state["permuted"]:
        return "fit(shuffle=True) had reordered the batches of this unshuffled loader"
    if plan.is_ordered and state["shards"] != _cut_of(plan)["shards"]:
        return "each shard of an ordered() view has a fixed part of the rows"
    return None


def _warn_afresh(reason: str) -> None:
    notify.warn(
        f"The epoch starts afresh, and serves some rows again: the state is from another set-up, "
        f"and {reason}. Resume with the same batch size and processes to go on exactly."
    )
