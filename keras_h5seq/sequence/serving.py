"""Running one loop over a loader on its workers."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

import keras

from keras_h5seq import notify
from keras_h5seq.order.span import Span
from keras_h5seq.sequence import batches
from keras_h5seq.sequence.core import Loader, core_of, overrides, setting_of, view_of
from keras_h5seq.workers.ahead import ReadAhead
from keras_h5seq.workers.failures import add_note

_ROWS_NAMED = 256


@dataclasses.dataclass
class Steps:
    """The workers' job: the batch for each step of a span."""

    loader: Loader
    span: Span
    is_for_keras: bool = False

    def __len__(self) -> int:
        return self.span.length

    def __call__(self, step: int) -> Any:
        epoch, index = self.span.place(step)
        try:
            batch = self._batch(epoch, index)
            if self.is_for_keras and overrides(self.loader, "__getitem__"):
                batches.require_numbers(batch, core_of(self.loader).sources.label)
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

    def start_method(self) -> str | None:
        """As Keras does: neither CUDA nor torch's process groups survive a fork."""
        torch = sys.modules.get("torch") if keras.config.backend() == "torch" else None
        if torch and (
            torch.cuda.is_available()
            or (torch.distributed.is_available() and torch.distributed.is_initialized())
        ):
            return "spawn"
        return None

    def _batch(self, epoch: int, index: int) -> Any:
        """From the loader itself, unless it is, or meanwhile goes, to another epoch or size."""
        if self._is_current(epoch):
            try:
                batch = self.loader[index]
                if self._is_current(epoch):
                    return batch
            except Exception:
                if self._is_current(epoch):
                    raise
        return view_of(self.loader, self.span.plan, epoch)[index]

    def _is_current(self, epoch: int) -> bool:
        core = core_of(self.loader)
        return core.plan is self.span.plan and core.epoch == epoch


def read_ahead(steps: Steps) -> ReadAhead:
    """Start on `steps` with the loader as it is now."""
    core = core_of(steps.loader)
    return ReadAhead(core.manager, steps, setting_of(steps.loader), core.is_training)


def prepare(loader: Loader) -> None:
    """Notice changed files and fill caches here, once, and not in each worker."""
    core = core_of(loader)
    core.sources.prepare(len(core.plan.members))


def finish_epoch(loader: Loader) -> None:
    epoch = loader.epoch
    loader.on_epoch_end()
    if loader.epoch == epoch:
        loader.epoch += 1
        notify.warn(
            f"{type(loader).__name__}.on_epoch_end must call super().on_epoch_end(), which "
            "reshuffles the rows. fit() and epochs() make up for it; other loops will not."
        )
