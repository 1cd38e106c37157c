"""Which steps one epoch of `fit`, `evaluate` or `predict` takes, on this process."""

from __future__ import annotations

import dataclasses

from keras_h5seq import machine, notify
from keras_h5seq.order.members import pick
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.order.span import Position, Share, Span
from keras_h5seq.rows import round_up
from keras_h5seq.sequence.core import Loader, core_of, view_of
from keras_h5seq.sequence.keras.call import Call
from keras_h5seq.sequence.resuming.state import fit_to_share

# Keras makes a list of an epoch's batch numbers, which takes about this much for each.
_BYTES_A_STEP = 40


def training_span(loader: Loader, call: Call) -> Span:
    """The steps of the next epoch of `fit`. A resumed epoch is cut to fit the devices first."""
    row_order = core_of(loader).row_order
    share = call.share
    if row_order.shards:  # the user has dealt the rows out already
        share = Share(devices=share.devices)
    per_epoch = _steps_in_a_pass(loader, share, call)
    # Random batches are left in order: the short one comes last, as it does with arrays.
    is_permuted = call.wants_shuffle and not row_order.is_random
    fit_to_share(loader, share, per_epoch, is_permuted)
    core = core_of(loader)
    if call.steps_per_epoch and call.steps_per_epoch < per_epoch:
        steps = round_up(call.steps_per_epoch, call.steps_per_execution)
        start = core.progress.position
        start = dataclasses.replace(start, steps=start.steps % steps)
        length = steps - start.steps
    else:
        start = core.progress.start
        length = per_epoch - start.batches // share.count
    return Span(core.row_order, start, length, per_epoch, share, is_permuted)


def _steps_in_a_pass(loader: Loader, share: Share, call: Call) -> int:
    row_order = core_of(loader).row_order
    if row_order.buckets and (
        share.count > 1 or (share.devices > 1 and not row_order.drop_remainder)
    ):
        raise ValueError(
            "Under keras.distribution, all devices need batches of one shape. Give a bucketed "
            "loader drop_remainder=True and, with several processes, a shard() each."
        )
    batch_count: int = loader.num_batches
    short_rows = row_order.num_samples % row_order.batch_size
    has_short_batch = short_rows > 0 and not row_order.chain_steps and not row_order.drop_remainder
    if has_short_batch and not share.can_split(short_rows):
        batch_count -= 1
    steps = batch_count // share.count
    machine.require_memory(
        _BYTES_A_STEP * min(steps, call.steps_per_epoch or steps),
        f"The list that Keras makes of an epoch's {steps:,} batch numbers",
        "Set the loader's `steps_per_epoch`.",
    )
    if steps == 0:
        raise ValueError(
            f"Each of {share.count} processes needs a full batch of {row_order.batch_size:,}, but "
            f"the loader has only {row_order.num_samples:,} rows. Lower `batch_size`."
        )
    return steps


def scoring_span(ordered: Loader, call: Call) -> Span:
    """One pass of `evaluate` or `predict` over this process's share of an ordered view."""
    view = ordered
    if call.share.count > 1:
        view = view_of(ordered, _own_share(core_of(ordered).row_order, call))
    count = view.num_batches
    return Span(core_of(view).row_order, Position(view.epoch), length=count, per_epoch=count)


def _own_share(row_order: RowOrder, call: Call) -> RowOrder:
    rows = len(row_order.members)
    devices = call.share.count * call.share.devices
    if rows % devices and (rows < devices or call.kind == "predict"):
        raise ValueError(
            f"{rows:,} rows do not divide among {devices} devices. Call {call.kind}() on a subset "
            "that does."
        )
    # Equal shares of every step, the short last one too. They replace any shard of the user's,
    # whose `ordered()` would differ in length; metrics are global either way.
    members = pick(row_order.members, range(rows - rows % devices))
    shards = ((call.share.index, call.share.count),)
    return row_order.replace(members=members, shards=shards, is_ordered=False)


def warn_about_call(call: Call, span: Span, row_order: RowOrder) -> None:
    """Warn where `span` serves the rows of the loader's `row_order` in a surprising way."""
    if left_out := len(row_order.members) - len(span.row_order.members):
        notify.warn(
            f"{len(row_order.members):,} rows do not divide among "
            f"{call.share.count * call.share.devices} devices, so evaluation leaves out the last "
            f"{left_out}."
        )
    if span.is_permuted:
        notify.warn(
            "fit(shuffle=True), the default, reorders whole batches of this unshuffled loader, "
            "and their rows stay together. Pass shuffle=False to fit() for stored order, or "
            "shuffle=True to the loader to train as arrays do."
        )
    steps = call.steps_per_epoch
    if call.kind == "fit" and steps and steps < span.per_epoch:
        notify.warn(
            f"fit(steps_per_epoch={steps}) is less than a pass of {span.per_epoch:,} batches. "
            "Every row still gets its turn, but `loader.epoch` will count passes. For it to count "
            f"epochs, use H5Sequence(..., steps_per_epoch={steps}) instead."
        )
