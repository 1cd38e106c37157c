"""Going on in mid-epoch under another batch size or number of processes."""

from __future__ import annotations

import dataclasses

from keras_h5seq.order.row_order import Recut, RowOrder
from keras_h5seq.order.span import Position, Share


def recut(
    plan: RowOrder, position: Position, served: int, chain_rows: int, share: Share, per_epoch: int
) -> tuple[RowOrder, Position]:
    """A plan whose last batches of the epoch hold the rows not yet served, and where those begin.

    Args:
        served: How far the order of rows has come, as `Plan.served` counts.
        chain_rows: In an endless chain, the rows that the epoch had still to serve.
        per_epoch: The steps of a whole epoch, for this `share`.
    """
    if plan.chain_steps:
        steps = -(-chain_rows // (plan.step_rows * share.count))
    else:
        full, last = divmod(plan.rows_left(served), plan.batch_size)
        keeps_last = last and not (plan.drop_remainder or share.count > 1 or last % share.devices)
        steps = (full + bool(keeps_last)) // share.count
    batches = max(0, per_epoch - steps) * share.count
    is_as_it_was = (
        plan.is_recut_at(position.epoch, batches) and plan.served(position.epoch, batches) == served
    )
    if not is_as_it_was and (served or plan.recut):
        plan = plan.but(recut=Recut(position.epoch, batches, served) if served else None)
    return plan, dataclasses.replace(position, batches=batches)
