"""Which rows and steps one epoch of `fit`, `evaluate` or `predict` takes, on this process."""

from __future__ import annotations

import dataclasses
import math
from fractions import Fraction

from keras_h5seq import arguments, machine, notify
from keras_h5seq.order.members import pick
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.order.span import Bookmark, Position, Share, Span
from keras_h5seq.rows import round_up
from keras_h5seq.sequence import next_epoch
from keras_h5seq.sequence.core import (
    Loader,
    Origin,
    core_of,
    frozen_view,
    require_all_rows,
    validate_order,
)
from keras_h5seq.sequence.keras.call import Call
from keras_h5seq.sequence.resuming import state

# Keras makes a list of an epoch's batch numbers, which takes about this much for each.
_BYTES_A_STEP = 40


def training_order(loader: Loader, call: Call, shard: tuple[int, int] | None) -> RowOrder:
    """The loader's row order, with the arguments of `fit` and this process's `shard` applied."""
    core = core_of(loader)
    row_order = _with_batch_size(core.row_order, call.batch_size)
    if not call.shuffles and row_order.is_random:
        if request := _request_for_random_order(row_order, core.is_shuffle_explicit):
            raise ValueError(
                f"fit(shuffle=False) asks for the rows in stored order, but the loader has "
                f"{request}. Leave out one of the two. A loader that shuffles needs no argument "
                "from fit()."
            )
        row_order = row_order.replace(shuffle=False)
    if shard:
        row_order = row_order.replace(shards=(shard,), is_ordered=False)
    if row_order is not core.row_order:
        validate_order(row_order, core.sources)
    return row_order


def plan_training(loader: Loader, row_order: RowOrder, call: Call, *, is_first: bool) -> Span:
    """Move the loader to the start of the next epoch of `fit`, and return that epoch's steps."""
    core = core_of(loader)
    share = call.share
    if row_order.shards:  # the rows have been dealt out already
        share = Share(devices=share.devices)
    per_epoch = _steps_in_a_pass(_batch_count(loader, row_order), row_order, share, call)
    steps = None
    if call.steps_per_epoch and call.steps_per_epoch < per_epoch:
        steps = round_up(call.steps_per_epoch, call.steps_per_execution)

    is_resumed = core.progress.origin is Origin.STATE
    bookmark = state.start_of_fit(core, row_order, share, per_epoch)
    start = bookmark.position
    if steps:
        start = dataclasses.replace(start, steps=start.steps % steps)
    elif not is_resumed:
        start = Position(start.epoch)
    if is_first:
        keras_epochs = call.initial_epoch * Fraction(steps or per_epoch, per_epoch)
        earliest = next_epoch.earliest_for_fit(call.model, core, keras_epochs)
        if not steps:
            earliest = Fraction(math.ceil(earliest))
        epoch, step = divmod(math.ceil(earliest * per_epoch), per_epoch)
        start = max(start, Position(epoch, step * share.count))
    if start.epoch > bookmark.position.epoch:
        bookmark = Bookmark(state.order_at_top(bookmark.row_order, start.epoch), start)
    else:
        bookmark = Bookmark(bookmark.row_order, start)
    state.move_to(loader, bookmark, is_own_order=row_order is core.row_order)

    length = per_epoch - start.batches // share.count
    if steps:
        length = steps - start.steps
    return Span(bookmark.row_order, start, length, per_epoch, share)


def scoring_span(ordered: Loader, call: Call) -> Span:
    """One pass of `evaluate` or `predict` over this process's share of an ordered view.

    For a call of `fit`, it is a pass of its validation.
    """
    core = core_of(ordered)
    row_order = _with_batch_size(core.row_order, call.scoring_batch_size)
    validate_order(row_order, core.sources)
    if call.share.count > 1 and call.kind != "predict":
        row_order = _own_share(row_order, call.share)
    count = _batch_count(ordered, row_order)
    if (call.scoring_steps or math.inf) > count:
        require_all_rows(frozen_view(ordered, core.epoch, row_order))
    return Span(row_order, Position(core.epoch), length=count, per_epoch=count)


def warn_of_rows_left_out(span: Span, row_order: RowOrder, share: Share) -> None:
    """Warn if the processes that score a loader's `row_order` together leave rows out."""
    if left_out := len(row_order.members) - len(span.row_order.members):
        notify.warn(
            f"{len(row_order.members):,} rows do not divide among {share.count * share.devices} "
            f"devices, so evaluation leaves out the last {left_out}."
        )


def _with_batch_size(row_order: RowOrder, batch_size: int | None) -> RowOrder:
    if batch_size is None or batch_size == row_order.batch_size:
        return row_order
    return row_order.replace(batch_size=arguments.integer("batch_size", batch_size, minimum=1))


def _request_for_random_order(row_order: RowOrder, is_shuffle_explicit: bool) -> str | None:
    if row_order.draw:
        return "resample()"
    if row_order.mix:
        return "mix()"
    if row_order.block_size > 1:
        return f"block_size={row_order.block_size}"
    return "shuffle=True" if is_shuffle_explicit else None


def _batch_count(loader: Loader, row_order: RowOrder) -> int:
    """The loader's length under this row order. A subclass may have a `__len__` of its own."""
    core = core_of(loader)
    count: int = frozen_view(loader, core.epoch, row_order).num_batches
    if count == len(core.row_order) != len(row_order):
        raise ValueError(
            f"This call cuts the rows into {len(row_order):,} batches of {row_order.batch_size:,}, "
            f"but {type(loader).__name__}.__len__ still gives {count:,}. Delete `__len__`, or "
            "compute it from `self.num_samples` and `self.batch_size`."
        )
    return count


def _steps_in_a_pass(batch_count: int, row_order: RowOrder, share: Share, call: Call) -> int:
    if row_order.buckets and (
        share.count > 1 or (share.devices > 1 and not row_order.drop_remainder)
    ):
        raise ValueError(
            "Under keras.distribution, all devices need batches of one shape. Give a bucketed "
            "loader drop_remainder=True and, with several processes, a shard() each."
        )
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


def _own_share(row_order: RowOrder, share: Share) -> RowOrder:
    rows = len(row_order.members)
    devices = share.count * share.devices
    if rows < devices:
        raise ValueError(
            f"Evaluation on {devices} devices needs a row for each, but the loader has {rows}. "
            "Hold out more rows."
        )
    # Equal shares of every step, the short last one too. They replace any shard of the user's,
    # whose `ordered()` would differ in length; metrics are global either way.
    members = pick(row_order.members, range(rows - rows % devices))
    shards = ((share.index, share.count),)
    return row_order.replace(members=members, shards=shards, is_ordered=False)
