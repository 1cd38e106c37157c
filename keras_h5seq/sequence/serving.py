"""Running one loop over a loader on its workers."""

from __future__ import annotations

import dataclasses
import sys
import weakref
from typing import Any

import keras

from keras_h5seq import notify
from keras_h5seq.order.span import Span
from keras_h5seq.prefetch.prefetcher import Cursor
from keras_h5seq.sequence import batches
from keras_h5seq.sequence.core import Loader, core_of, overrides, setting_of, view_of
from keras_h5seq.sequence.sources import order_of
from keras_h5seq.workers.ahead import ReadAhead
from keras_h5seq.workers.failures import add_note

_ROWS_NAMED = 256
_UNMADE: Any = object()


@dataclasses.dataclass
class Steps:
    """The workers' job: the batch for each step of a span."""

    loader: Loader
    span: Span
    is_for_keras: bool = False

    def __len__(self) -> int:
        return self.span.length

    def __call__(self, step: int) -> Any:
        """`loader[index]`. If its epoch or plan has changed, read from a view pinned to ours."""
        loader, (epoch, index) = self.loader, self.span.place(step)
        try:
            batch = _UNMADE
            try:
                if self._is_current(epoch):
                    batch = loader[index]
            except Exception:
                if self._is_current(epoch):
                    raise
            if batch is _UNMADE or not self._is_current(epoch):
                batch = view_of(loader, self.span.plan, epoch)[index]
            if self.is_for_keras and overrides(loader, "__getitem__"):
                batches.require_numbers(batch, core_of(loader).sources.label)
        except Exception as error:
            add_note(error, f"Raised in making {self.describe(step)}.")
            raise
        return batch

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "floatx": keras.config.floatx()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        keras.config.set_floatx(state.pop("floatx"))  # a new process starts with Keras's default
        vars(self).update(state)

    def describe(self, step: int) -> str:
        epoch, index = self.span.place(step)
        text = f"batch {index} of epoch {epoch}"
        if index >= len(self.span.plan):  # a subclass with a `__len__` of its own
            return text
        rows = self.span.plan.rows(epoch, index).tolist()
        more = f" and {len(rows) - _ROWS_NAMED:,} more" * (len(rows) > _ROWS_NAMED)
        return (
            f"{text}: rows {rows[:_ROWS_NAMED]}{more} of {core_of(self.loader).sources.label('x')}"
        )

    def runs_user_code(self) -> bool:
        has_hook = any(overrides(self.loader, name) for name in ("preprocess", "__getitem__"))
        return has_hook or core_of(self.loader).sources.runs_user_code

    def start_method(self) -> str | None:
        """As Keras does: neither CUDA nor torch's process groups survive a fork."""
        torch = sys.modules.get("torch") if keras.config.backend() == "torch" else None
        if torch and (
            torch.cuda.is_available()
            or (torch.distributed.is_available() and torch.distributed.is_initialized())
        ):
            return "spawn"
        return None

    def _is_current(self, epoch: int) -> bool:
        core = core_of(self.loader)
        return core.plan is self.span.plan and core.epoch == epoch


class Loop:
    """Hands out the batches of `steps`, and tells the prefetcher how far the consumer has come.

    Args:
        is_whole: Whether the loop is sure to go on for long, so that reading ahead starts at once.
    """

    def __init__(self, steps: Steps, is_whole: bool) -> None:
        core, span, setting = core_of(steps.loader), steps.span, setting_of(steps.loader)
        self._prefetcher = core.sources.prefetcher
        self._cursor = cursor = self._prefetcher.cursor(order_of(span.plan, span))
        self._first = (
            span.start.epoch * cursor.order.per_epoch + span.start.batches // span.share.count
        )
        cursor.is_predictable = not span.is_permuted and span.per_epoch == cursor.order.per_epoch
        cursor.depth = 0 if setting.is_alone else setting.depth
        cursor.loops += 1
        self._finalizer = weakref.finalize(self, _leave, cursor)
        if is_whole and span.length > 0:
            self._prefetcher.start(cursor, self._first)
        self._ahead = ReadAhead(core.manager, steps, setting, core.is_training)
        cursor.depth *= self._ahead.has_workers

    def take(self, step: int) -> Any:
        if not self._cursor.is_idle:
            self._prefetcher.advance(self._cursor, self._first + step)
        return self._ahead.take(step)

    def close(self) -> None:
        self._ahead.close()
        self._finalizer()


def _leave(cursor: Cursor) -> None:
    cursor.loops -= 1


def prepare(loader: Loader) -> None:
    core = core_of(loader)
    core.sources.prepare(core.plan)


def finish_epoch(loader: Loader) -> None:
    epoch = loader.epoch
    loader.on_epoch_end()
    if loader.epoch == epoch:
        loader.epoch += 1
        notify.warn(
            f"{type(loader).__name__}.on_epoch_end must call super().on_epoch_end(), which "
            "reshuffles the rows. fit() and epochs() make up for it; other loops will not."
        )
