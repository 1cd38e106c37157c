"""Noticing that a model is trained again on the same random draws of rows.

A new view starts in its parent's epoch. So with a fixed seed, a loop that calls `resample` or `mix`
anew in each round repeats the draws of its first round, and some rows are never seen.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Hashable

import keras

from keras_h5seq import notify
from keras_h5seq.sequence.core import Loader, core_of


@dataclasses.dataclass
class _History:
    """For each epoch of draws that one model has had, the view that served it."""

    views: dict[Hashable, weakref.ref[Loader]] = dataclasses.field(default_factory=dict)
    warn: notify.WarnOnce = dataclasses.field(default_factory=notify.WarnOnce)


_histories: weakref.WeakKeyDictionary[keras.Model, _History] = weakref.WeakKeyDictionary()


def warn_if_draws_repeat(model: keras.Model, loader: Loader) -> None:
    """Note that `model` begins an epoch of `loader`, and warn if another view gave it the same."""
    core = core_of(loader)
    row_order = core.row_order
    if not (row_order.draw or row_order.mix) or core.draws_seeds or core.progress.is_resumed:
        return
    method = "mix" if row_order.mix else "resample"
    rows = (core.sources.label("x"), len(row_order.members), row_order.shards)
    draws = (method, rows, row_order.seed, core.epoch)
    history = _histories.setdefault(model, _History())
    first_view = history.views.setdefault(draws, weakref.ref(loader))
    if first_view() is not loader:
        history.warn(
            f"This model has already had the draws of epoch {core.epoch} under "
            f"seed={row_order.seed}, from another {method}() view. Each new view repeats them, so "
            "some rows may never be seen. Build the loader with seed=None, or set `view.epoch` to "
            "the number of epochs trained so far."
        )
