"""Going on in mid-epoch under another batch size or number of processes."""

from __future__ import annotations

import dataclasses

from keras_h5seq.order.row_order import Recut, RowOrder
from keras_h5seq.order.span import Bookmark, Position, Share
from keras_h5seq.rows import ceil_div


def recut(
    row_order: RowOrder,
    position: Position,
    served: int,
    chain_rows: int,
    share: Share,
    per_epoch: int,
) -> Bookmark:
    """A row order whose epoch ends with the rows not yet served, and where those begin.

    Args:
        served: How far the order of rows has come, as `RowOrder.served` counts.
        chain_rows: In an endless chain, the rows that the epoch had still to serve.
        per_epoch: The steps of a whole epoch, for this `share`.
    """
    if row_order.chain_steps:
        steps_left = ceil_div(chain_rows, row_order.step_rows * share.count)
    else:
        batches_left, short_rows = divmod(row_order.rows_left(served), row_order.batch_size)
        if short_rows and not row_order.drop_remainder and share.can_split(short_rows):
            batches_left += 1
        steps_left = batches_left // share.count
    batches = max(0, per_epoch - steps_left) * share.count
    position = dataclasses.replace(position, batches=batches)
    if (
        row_order.is_recut_at(position.epoch, batches)
        and row_order.served(position.epoch, batches) == served
    ):
        return Bookmark(row_order, position)
    if served or batches:
        row_order = row_order.replace(recut=Recut(position.epoch, batches, served))
    elif row_order.recut:
        row_order = row_order.without_recut()
    return Bookmark(row_order, position)


def continued(old: RowOrder, served: int, new: RowOrder, start: Position) -> RowOrder:
    """`new`, whose endless chain goes on at `start` from where that of `old` has come.

    Args:
        served: How far the chain of `old` has come, as `RowOrder.served` counts.
    """
    new = new.without_recut()
    if not new.chain_steps or new.draw:  # draws with replacement have no turns to keep
        return new
    own_position = new.served(start.epoch, start.batches)
    # Epochs of `mix` without `steps` are about as long at any size, so the chains stay close.
    if not new.steps and own_position <= served:
        return new
    # Mixed and bucketed batches depend on their size. They go back to where both chains agree.
    position = served
    if new.mix:
        mixed_rows = served - served % new.mix.cycle_rows(old.batch_size)
        position = mixed_rows - mixed_rows % new.mix.cycle_rows(new.batch_size)
    elif new.buckets:
        position = served // old.bucket_pass_rows * new.bucket_pass_rows
    if position == own_position:
        return new
    return new.replace(recut=Recut(start.epoch, start.batches, position))
