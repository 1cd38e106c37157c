"""A loader's position as plain data. Users store it, so each released version stays readable."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_h5seq import arguments, notify
from keras_h5seq.order.resuming import continued, recut
from keras_h5seq.order.row_order import Recut, RowOrder
from keras_h5seq.order.span import Bookmark, Position, Share
from keras_h5seq.sequence.core import Core, Loader, Origin, Progress, change, core_of, note_progress
from keras_h5seq.sequence.resuming import fingerprints

VERSION = 2
_COUNTS = ("epoch", "batches", "steps")
_ADDED_IN_VERSION_2 = ("served", "left", "permuted", "recut", "rows", "data")
_AFRESH = "To go on regardless, from the start of that epoch, pass strict=False."


def state_of(core: Core) -> dict[str, Any]:
    """What `get_state` returns."""
    counter = core.progress.counter
    row_order, position = counter() if counter else _bookmark_of(core)
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "batches": position.batches,
        "steps": position.steps,
        "permuted": 0,
        "served": row_order.served(position.epoch, position.batches),
        "left": _rows_left(Bookmark(row_order, position)),
        "recut": row_order.is_recut_at(position.epoch, position.batches),
        **_order_settings(row_order),
        **_batch_settings(row_order),
        "rows": fingerprints.of_rows(row_order),
        "data": fingerprints.of_data(core.sources),
    }


def restore(loader: Loader, state: Any, strict: bool) -> None:
    """What `set_state` does."""
    core = core_of(loader)
    state = _in_present_version(state, core.row_order)
    row_order = core.row_order
    if core.draws_seeds:
        row_order = row_order.replace(seed=arguments.integer("seed", state["seed"], minimum=0))
    if misfit := _misfit(state, dataclasses.replace(core, row_order=row_order)):
        if strict:
            raise ValueError(f"{misfit} {_AFRESH}")
        progress = Progress(Position(state["epoch"]), Origin.STATE)
        change(loader, row_order=row_order.without_recut(), progress=progress)
        return
    saved = _bookmark_in(state, row_order)
    # A subclass may have a `__len__` of its own.
    if _has_same_batches(saved.row_order, row_order) and saved.position.batches > len(loader):
        raise ValueError(
            f"This state is {saved.position.batches:,} batches into an epoch of {len(loader):,}. "
            "Pass it as get_state() gave it."
        )
    if state["permuted"]:
        saved = _translate(saved, row_order, is_resumed=False)
    progress = Progress(saved.position, Origin.STATE, saved)
    # The arguments of a `fit` may yet give the batches that the state counts.
    of_fit = core.progress.bookmark
    is_for_fit = of_fit is not None and _has_same_batches(of_fit.row_order, saved.row_order)
    if is_for_fit or saved.row_order.shuffle != row_order.shuffle:
        _place(loader, row_order, progress)
    else:
        _place_or_restart(loader, row_order, progress)


def set_row_order(loader: Loader, row_order: RowOrder) -> None:
    """Give the loader other batches. A position that `set_state` has set still holds, if it can."""
    core = core_of(loader)
    progress = core.progress
    if _order_settings(row_order) == _order_settings(core.row_order):
        _place_or_restart(
            loader, row_order, dataclasses.replace(progress, bookmark=_bookmark_of(core))
        )
        if progress.bookmark is None:
            note_progress(loader, bookmark=None)
        return
    if progress.origin is Origin.STATE and progress.position.batches:
        _warn_afresh("a new `seed` gives the rows another order")
    origin = Origin.USER if progress.origin is Origin.USER else Origin.NEW
    progress = Progress(Position(core.epoch), origin, counter=progress.counter)
    change(loader, row_order=row_order, progress=progress)


def set_epoch(loader: Loader, epoch: int, origin: Origin) -> None:
    """Put the loader at the top of an epoch."""
    core = core_of(loader)
    row_order = order_at_top(core.row_order, epoch)
    if core.progress.counter and epoch == core.epoch + 1:
        looped, _ = core.progress.counter()
        was_resized = looped.batch_size != row_order.batch_size
        if was_resized and _order_settings(looped) == _order_settings(row_order):
            # The size was set during the last loop or after it, and that loop kept the old one.
            row_order = continued(looped, looped.served(epoch, 0), row_order, Position(epoch))
    change(loader, row_order=row_order, progress=Progress(Position(epoch), origin))


def order_at_top(row_order: RowOrder, epoch: int) -> RowOrder:
    """The row order for a loader that is put at the top of an epoch."""
    # Only an endless chain goes on, in later epochs, from where it was resumed.
    if row_order.recut and (epoch <= row_order.recut.epoch or not row_order.chain_steps):
        return row_order.without_recut()
    return row_order


def start_of_fit(core: Core, row_order: RowOrder, share: Share, per_epoch: int) -> Bookmark:
    """Where the loader stands in the batches of a `fit`, cut for its processes and devices."""
    progress = core.progress
    if progress.origin in (Origin.NEW, Origin.USER) and progress.bookmark is None:
        return Bookmark(row_order, progress.position)  # no loop has set a chain of passes going
    warn_if_restarting(progress, row_order)
    is_resumed = progress.origin is Origin.STATE
    bookmark = _translate(_bookmark_of(core), row_order, is_resumed)
    row_order, position = bookmark
    if not (is_resumed and position.batches):
        return bookmark
    is_recut = row_order.is_recut_at(position.epoch, position.batches)
    was_cut_for_one_device = share != Share() and is_recut
    if position.batches % share.count or was_cut_for_one_device:
        served = row_order.served(position.epoch, position.batches)
        return recut(row_order, position, served, _rows_left(bookmark), share, per_epoch)
    return bookmark


def move_to(loader: Loader, bookmark: Bookmark, *, is_own_order: bool) -> None:
    """Put the loader where a `fit` stands, which may count other batches than the loader's own."""
    core = core_of(loader)
    origin = Origin.LOOP if core.progress.origin is Origin.PASS else core.progress.origin
    if is_own_order:
        change(loader, row_order=bookmark.row_order, progress=Progress(bookmark.position, origin))
    elif _order_settings(bookmark.row_order) == _order_settings(core.row_order):
        _place(loader, core.row_order, Progress(bookmark.position, origin, bookmark))
    else:  # a callback has set another seed
        change(loader, progress=Progress(Position(bookmark.position.epoch), origin))


def warn_if_restarting(progress: Progress, row_order: RowOrder) -> bool:
    """Warn if a loop over `row_order` cannot go on from a state. Returns whether it did."""
    saved = progress.bookmark
    if progress.origin is not Origin.STATE or saved is None:
        return False
    obstacle = _obstacle_to_recut(saved.row_order, row_order)
    if obstacle and saved.position.batches and _rows_left(saved):
        _warn_afresh(obstacle)
        return True
    return False


def _place(loader: Loader, row_order: RowOrder, progress: Progress) -> None:
    """Give the loader this row order and progress, at the place of the progress's bookmark."""
    assert progress.bookmark is not None
    row_order, position = _translate(progress.bookmark, row_order, progress.origin is Origin.STATE)
    change(loader, row_order=row_order, progress=dataclasses.replace(progress, position=position))


def _place_or_restart(loader: Loader, row_order: RowOrder, progress: Progress) -> None:
    _place(loader, row_order, progress)
    if warn_if_restarting(progress, row_order):
        note_progress(loader, bookmark=None)


def _translate(bookmark: Bookmark, row_order: RowOrder, is_resumed: bool) -> Bookmark:
    """The place of a bookmark, among the batches of another cut of the same rows.

    Args:
        is_resumed: Whether the rest of the epoch is wanted, and not all of it.
    """
    old, position = bookmark
    if _has_same_batches(old, row_order):
        if old.shards != row_order.shards:  # a state does not say which shard it is from
            return Bookmark(row_order.replace(recut=old.recut), position)
        return bookmark
    start = Position(position.epoch)
    if not is_resumed:
        return Bookmark(continued(old, old.served(start.epoch, 0), row_order, start), start)
    served = old.served(position.epoch, position.batches)
    rows_left = _rows_left(bookmark)
    if not _obstacle_to_recut(old, row_order):
        row_order = row_order.without_recut()
        return recut(row_order, position, served, rows_left, Share(), len(row_order))
    if position.batches and not rows_left:  # the epoch was over
        start = Position(position.epoch, len(row_order))
    return Bookmark(continued(old, served, row_order, start), start)


def _bookmark_of(core: Core) -> Bookmark:
    return core.progress.bookmark or Bookmark(core.row_order, core.progress.position)


def _rows_left(bookmark: Bookmark) -> int:
    """The rows of the epoch's remaining batches, with a short one counted as full."""
    row_order, position = bookmark
    return max(0, len(row_order) - position.batches) * row_order.step_rows


def _has_same_batches(one: RowOrder, other: RowOrder) -> bool:
    return _batch_settings(one) == _batch_settings(other) and one.is_ordered == other.is_ordered


def _order_settings(row_order: RowOrder) -> dict[str, Any]:
    """What fixes the order of rows, and no call of Keras can change."""
    return {
        "seed": row_order.seed,
        "num_samples": len(row_order.members),
        "block_size": row_order.block_size,
        "resampled": row_order.draw is not None or row_order.mix is not None,
        "buckets": row_order.bucketing and row_order.bucketing.bucket_count,
    }


def _batch_settings(row_order: RowOrder) -> dict[str, Any]:
    """What else fixes the rows of each batch."""
    return {
        "shuffle": row_order.shuffle,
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
    if state["version"] == 1:  # which has no fingerprints
        return {**state, "permuted": 0, "recut": False}
    return state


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


def _bookmark_in(state: dict[str, Any], row_order: RowOrder) -> Bookmark:
    """The place that a state holds, in the loader's row order as it was cut then."""
    position = Position(state["epoch"], state["batches"], state["steps"])
    saved = row_order.replace(
        shuffle=state["shuffle"],
        batch_size=arguments.integer("batch_size", state["batch_size"], minimum=1),
        drop_remainder=state["drop_remainder"],
        steps=state["steps_per_epoch"],
        shards=tuple((0, count) for count in state["shards"]),
    )
    rows_to_repeat = 0
    if state["permuted"]:  # release 0.1.0 let `fit` reorder whole batches
        _warn_afresh("fit(shuffle=True) had reordered the batches of this unshuffled loader")
        rows_to_repeat = position.batches * saved.step_rows
        position = Position(position.epoch)
    if state["recut"]:
        served = max(0, state["served"] - rows_to_repeat)
        saved = saved.replace(recut=Recut(position.epoch, position.batches, served))
    return Bookmark(saved, position)


def _obstacle_to_recut(old: RowOrder, new: RowOrder) -> str | None:
    """Why `new` cannot go on from the middle of an epoch of `old`. None if it can."""
    if _has_same_batches(old, new):
        return None
    if old.shuffle != new.shuffle:
        return f"its rows came in the order of shuffle={old.shuffle}"
    if new.bucketing and new.draw is None:
        return "the batches of a bucket() view depend on the batch size and the shards"
    if new.mix and old.batch_size != new.batch_size:
        return "the batches of a mix() view depend on the batch size"
    if new.is_ordered and _batch_settings(old)["shards"] != _batch_settings(new)["shards"]:
        return "each shard of an ordered() view has a fixed part of the rows"
    return None


def _warn_afresh(reason: str) -> None:
    notify.warn(
        f"The epoch starts afresh, and serves some rows again: the state is from another set-up, "
        f"and {reason}. Resume with the same batch size and processes to go on exactly."
    )
