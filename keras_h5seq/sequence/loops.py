"""Loops of the user's own: `for batch in loader`, and `epochs()`."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator

from keras_h5seq.order.span import Bookmark, Position, Span
from keras_h5seq.sequence import next_epoch, wrappers
from keras_h5seq.sequence.batches import Batch
from keras_h5seq.sequence.core import (
    Loader,
    Origin,
    change,
    core_of,
    note_progress,
    note_stopwatch,
    workers_of,
)
from keras_h5seq.sequence.epoch import EpochBatches, Loop, Run, prepare
from keras_h5seq.sequence.resuming.state import warn_if_restarting


class _BatchCounter:
    """Counts the batches that a loop over the rest of the present epoch has been handed."""

    def __init__(self, loader: Loader) -> None:
        count = len(loader)
        core = core_of(loader)
        warn_if_restarting(core.progress, core.row_order)
        start = core.progress.start
        self.span = Span(core.row_order, start, length=count - start.batches, per_epoch=count)
        self.handed = 0

    def __call__(self) -> Bookmark:
        batches = self.span.start.batches + self.handed
        return Bookmark(self.span.row_order, Position(self.span.start.epoch, batches, batches))


def one_pass(loader: Loader) -> Iterator[Batch]:
    """The batches of the rest of the present epoch, or of the next if a loop has had this one."""
    wrappers.require_right_scoring(loader)
    has_passed = False
    next_epoch.begin_pass(loader, lambda: has_passed)
    counter = _BatchCounter(loader)
    note_progress(loader, counter=counter)
    end_resuming = functools.partial(_end_resuming, loader, counter.span.start.epoch)
    if not counter.span.length:
        end_resuming()
    with contextlib.closing(_batches(loader, counter, end_resuming)) as batches:
        yield from itertools.islice(batches, 1)
        has_passed = True
        yield from batches


def _end_resuming(loader: Loader, epoch: int) -> None:
    """Once the rest of a resumed epoch has been served, have the loader hold all of it again."""
    core = core_of(loader)
    row_order = core.row_order
    if core.epoch != epoch or core.progress.origin is not Origin.STATE:
        return
    note_progress(loader, origin=Origin.LOOP, bookmark=None)
    if row_order.recut and not row_order.chain_steps:
        change(loader, row_order=row_order.without_recut())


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
            ending.callback(next_epoch.finish_epoch, loader)
            yield _then(_batches(loader, counter, lambda: None, run), ending.close)
            ending.close()


def _then(batches: Iterator[Batch], finish: Callable[[], None]) -> Iterator[Batch]:
    yield from batches
    finish()


def _batches(
    loader: Loader, counter: _BatchCounter, at_last: Callable[[], None], run: Run | None = None
) -> Generator[Batch, None, None]:
    """The batches of the counter's span. `at_last` is called just before the last is handed out."""
    workers = workers_of(loader)
    is_whole = run is not None
    if not is_whole and (workers.count == "auto" or workers.has_processes):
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
