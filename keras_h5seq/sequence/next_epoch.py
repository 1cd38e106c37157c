"""Which epoch comes next. Only a loop moves a loader on, and `loader[i]` never does.

- A plain loop that follows another in the same epoch moves on first. A look at one batch is none.
- `fit` starts no earlier than Keras's own count of epochs.
- `fit` starts past the epochs of the same data and seed that its model has had.
- An epoch or a state that the user has set wins over these.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from fractions import Fraction

import keras

from keras_h5seq.sequence.core import Core, Loader, Origin, core_of, note_progress
from keras_h5seq.sequence.resuming import fingerprints
from keras_h5seq.sequence.resuming.state import set_epoch


def advance(loader: Loader) -> None:
    """What `on_epoch_end` does: move on, unless a mere look at one batch has just done so."""
    core = core_of(loader)
    if core.progress.origin is Origin.PASS and not is_used(core):
        note_progress(loader, origin=Origin.LOOP, has_passed=None)
    else:
        set_epoch(loader, core.epoch + 1, Origin.LOOP)


def finish_epoch(loader: Loader) -> None:
    """Call the loader's `on_epoch_end`, and make up for an override that does not move on."""
    epoch = loader.epoch
    note_progress(loader, origin=Origin.LOOP, has_passed=None)
    loader.on_epoch_end()
    if loader.epoch == epoch:
        advance(loader)
    note_progress(loader, origin=Origin.LOOP)


def finish_scoring(loader: Loader) -> None:
    """After a whole pass of predictions, give an `ordered(training=True)` view its next draws."""
    core = core_of(loader)
    if core.row_order.is_ordered and core.is_training:
        set_epoch(loader, core.epoch + 1, Origin.LOOP)


def begin_pass(loader: Loader, has_passed: Callable[[], bool]) -> None:
    """Begin a plain loop. `has_passed` says whether it has been more than a look at one batch."""
    core = core_of(loader)
    if core.row_order.is_ordered and not core.is_training:
        return
    if is_used(core):
        finish_epoch(loader)
        note_progress(loader, origin=Origin.PASS)
    note_progress(loader, has_passed=has_passed)


def is_used(core: Core) -> bool:
    """Whether a plain loop has been through the present epoch."""
    has_passed = core.progress.has_passed
    return has_passed is not None and has_passed()


@dataclasses.dataclass
class _History:
    """How many epochs one model has had, by data and seed.

    The counts are fractions, since `fit(steps_per_epoch=)` may end inside an epoch of the loader.

    Attributes:
        once_finished: The count that the epoch under way will bring about.
    """

    epochs: dict[Hashable, Fraction] = dataclasses.field(default_factory=dict)
    once_finished: dict[Hashable, Fraction] = dataclasses.field(default_factory=dict)


_histories: weakref.WeakKeyDictionary[keras.Model, _History] = weakref.WeakKeyDictionary()


def earliest_for_fit(model: keras.Model, core: Core, keras_epochs: Fraction) -> Fraction:
    """How many of the loader's epochs must lie before the start of a `fit`.

    Args:
        keras_epochs: Those that lie before it by Keras's own count.
    """
    history = _histories.setdefault(model, _History())
    # Keras does not end an epoch that a callback has stopped. One that an error has cut short
    # comes again, so that its rows keep their turn.
    if getattr(model, "stop_training", False):
        note_epoch_finished(model)
    history.once_finished = {}
    if core.progress.origin in (Origin.USER, Origin.STATE):
        return Fraction(0)
    return max(keras_epochs, history.epochs.get(_data_and_seed(core), Fraction(0)))


def note_epoch_begun(model: keras.Model, core: Core, start: Fraction, end: Fraction) -> None:
    """Note that `model` trains on the loader's epochs from `start` to `end`."""
    if key := _data_and_seed(core):
        history = _histories[model]
        history.epochs[key] = start
        history.once_finished = {key: end}


def note_epoch_finished(model: keras.Model) -> None:
    history = _histories[model]
    history.epochs.update(history.once_finished)


def _data_and_seed(core: Core) -> tuple[str, int] | None:
    """None under `seed=None`, where no seed comes twice."""
    if core.draws_seeds:
        return None
    return fingerprints.of_inputs(core.sources), core.row_order.seed
