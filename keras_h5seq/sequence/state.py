"""A loader's position as plain data. Users store it, so each released version stays readable."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from keras_h5seq import arguments
from keras_h5seq.order.plan import Plan
from keras_h5seq.order.span import Position
from keras_h5seq.sequence.core import Core, Progress

VERSION = 1
_COUNTS = ("epoch", "batches", "steps")


def state_of(core: Core) -> dict[str, Any]:
    progress = core.progress
    plan, position = progress.counter() if progress.counter else (core.plan, progress.position)
    counts = {name: getattr(position, name) for name in _COUNTS}
    return {"version": VERSION, **counts, **_what_fixes_the_order(plan)}


def progress_from(state: Any, plan: Plan, num_batches: int) -> Progress:
    if not isinstance(state, Mapping):
        raise TypeError(f"`state` must be a dict from get_state(), but got {state!r:.80}.")
    if state.get("version") != VERSION:
        raise ValueError(
            f"This state has version {state.get('version')!r:.20}, and this keras_h5seq reads "
            f"version {VERSION}. Pass a dict from get_state(); if it is one, upgrade the package."
        )
    expected = _what_fixes_the_order(plan)
    if missing := [name for name in (*_COUNTS, *expected) if name not in state]:
        raise ValueError(f"This state lacks {missing[0]!r}. Pass all of what get_state() gave.")
    for name, value in expected.items():
        if state[name] != value:
            raise ValueError(
                f"This state was saved with {name}={state[name]!r:.80}, but the loader has "
                f"{name}={value!r}, so its batches would be others. Build the loader as it was, or "
                "start an epoch afresh by setting `loader.epoch`."
            )
    position = Position(*(arguments.integer(name, state[name], 0) for name in _COUNTS))
    if position.batches > num_batches:
        raise ValueError(
            f"This state is {position.batches:,} batches into an epoch of {num_batches:,}. Pass "
            "it as get_state() gave it."
        )
    return Progress(position, is_resumed=True)


def _what_fixes_the_order(plan: Plan) -> dict[str, Any]:
    return {
        "seed": plan.seed,
        "num_samples": len(plan.members),
        "batch_size": plan.batch_size,
        "shuffle": plan.shuffle,
        "drop_remainder": plan.drop_remainder,
        "steps_per_epoch": plan.steps,
        "block_size": plan.block_size,
        # Not which shard, so that one process may save the state for all.
        "shards": [count for _, count in plan.shards],
        "resampled": plan.draw is not None,
        "buckets": plan.bucketing and plan.bucketing[1],
    }
