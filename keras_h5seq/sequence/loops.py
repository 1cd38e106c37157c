"""Loops of the user's own: `for batch in loader`, and `epochs()`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from keras_h5seq import notify
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.order.span import Position, Share, Span
from keras_h5seq.sequence.batches import Batch
from keras_h5seq.sequence.core import (
    Loader,
    change,
    core_of,
    note_progress,
    note_stopwatch,
    workers_of,
)
from keras_h5seq.sequence.epoch import EpochBatches, Loop, Run, finish_epoch, prepare
from keras_h5seq.sequence.resuming.state import fit_to_share

# So many passes over one shuffle suggest that the user has forgotten to move on to the next epoch.
_SUSPECT_PASSES = 3


class _BatchCounter:
    """Counts the batches that a loop over the rest of the present epoch has been handed."""

    def __init__(self, loader: Loader) -> None:
        count = len(loader)
        fit_to_share(loader, Share(), count, is_permuted=False)
        core = core_of(loader)
        start = core.progress.start
        self.span = Span(core.row_order, start, length=count - start.batches, per_epoch=count)
        self.handed = 0

    def __call__(self) -> tuple[RowOrder, Position]:
        batches = self.span.start.batches + self.handed
        return self.span.row_order, Position(self.span.start.epoch, batches, steps=batches)


def one_pass(loader: Loader) -> Iterator[Batch]:
    """The batches of the rest of the present epoch. The loader stays in that epoch."""
    counter = _BatchCounter(loader)
    note_progress(loader, counter=counter)

    def note_pass() -> None:
        core = core_of(loader)
        if core.epoch != counter.span.start.epoch:
            return
        passes = core.progress.passes
        if counter.span.start.batches == 0:
            passes += 1
        note_progress(loader, passes=passes, is_resumed=False)
        if (
            core.row_order.recut
            and core.row_order.recut.epoch == core.epoch
            and not core.row_order.chain_steps
        ):
            change(loader, row_order=core.row_order.without_recut())  # the next pass is a whole one
        if passes == _SUSPECT_PASSES and core.row_order.is_random:
            notify.warn(
                "This is the third pass over a shuffled loader in one epoch, and nothing has "
                "reshuffled it, so each pass had the same batches. Loop over loader.epochs(count), "
                "or call loader.on_epoch_end() after each pass; for scoring, use loader.ordered()."
            )

    if not counter.span.length:
        note_pass()
    yield from _batches(loader, counter, note_pass)


def epochs(loader: Loader, count: int) -> Iterator[Iterator[Batch]]:
    """The batches of each of the next `count` epochs, with the loader's hooks fired as in `fit`."""
    with contextlib.closing(Run(core_of(loader).sources, loops=count)) as run:
        for _ in range(count):
            loader.on_epoch_begin()
            prepare(loader)
            counter = _BatchCounter(loader)
            note_progress(loader, counter=counter)
            # Closed by whichever comes first: the end of the batches, or a call for the next epoch.
            ending = contextlib.ExitStack()
            ending.callback(finish_epoch, loader)
            yield _then(_batches(loader, counter, lambda: None, run), ending.close)
            ending.close()


def _then(batches: Iterator[Batch], finish: Callable[[], None]) -> Iterator[Batch]:
    yield from batches
    finish()


def _batches(
    loader: Loader, counter: _BatchCounter, at_last: Callable[[], None], run: Run | None = None
) -> Iterator[Batch]:
    """The batches of the counter's span. `at_last` is called just before the last is handed out."""
    setting = workers_of(loader)
    is_whole = run is not None
    if not is_whole and (setting.count == "auto" or setting.has_processes):
        is_whole = True  # worker processes get the loader as it is now
        prepare(loader)
    with contextlib.closing(Loop(EpochBatches(loader, counter.span), is_whole, run)) as loop:
        note_stopwatch(loader, loop.stopwatch)
        for step in range(counter.span.length):
            batch = loop.take(step)
            counter.handed = step + 1
            if step + 1 == counter.span.length:
                at_last()
            yield batch
            del batch  # so that the next can take its place in memory
