"""A loader that is read through a wrapper: a user's dataset, tf.data or torch's `DataLoader`.

A wrapper says neither when an epoch ends nor whether the batches are for training. Both are read
off the call stack, as far as it shows them.
"""

from __future__ import annotations

import inspect
import itertools
import weakref
from types import FrameType
from typing import Any

import keras
import numpy as np

from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.sequence import frames, next_epoch
from keras_h5seq.sequence.core import Loader, core_of, frozen_view, has_hooks, view_of
from keras_h5seq.sequence.keras.call import is_call, is_keras

# An augmentation that changes every second batch shows in so many with a chance of 99.6%.
_BATCHES_COMPARED = 8

_without_augmentation: weakref.WeakSet[RowOrder] = weakref.WeakSet()
_torch_iterators: weakref.WeakSet[Any] = weakref.WeakSet()


def require_right_scoring(loader: Loader) -> None:
    """Raise if `predict` or `evaluate` reads through a wrapper, and would get training batches."""
    row_order = core_of(loader).row_order
    if row_order.is_ordered:
        return
    call = _call_behind_wrapper(loader)
    if call not in ("predict", "evaluate"):
        return
    is_short = row_order.drop_remainder and row_order.num_samples % row_order.batch_size
    is_reordered = row_order.shuffle or row_order.bucketing or row_order.shards
    if row_order.chain_steps or row_order.draw or is_short:
        fault = "would not get each row once"
    elif is_reordered and call == "predict":
        fault = "would get the rows out of order"
    elif _augments(loader):
        fault = "would get augmented rows"
    else:
        return
    raise ValueError(
        f"{call}() is reading a training loader through a dataset that wraps it, and {fault}. "
        "Wrap loader.ordered() for this, or pass the loader itself."
    )


def note_new_pass(loader: Loader) -> None:
    """As a wrapper asks for the length: if that begins a pass, treat it as a plain loop."""
    for frame in frames.stack():
        if frames.module_of(frame) == "torch.utils.data.dataloader":
            _note_pass_of_torch(loader, frame)
        elif _begins_pass_of_keras(frame):
            sources = core_of(loader).sources
            next_epoch.begin_pass(loader, sources.watch_indexing())
            return


def _call_behind_wrapper(loader: Loader) -> str | None:
    """The name of the call of Keras whose data is a wrapper of `loader`, if one can be seen."""
    is_in_tf_data = False
    for frame in frames.stack():
        if is_call(frame):
            return None if frame.f_locals["x"] is loader else frame.f_code.co_name
        if is_keras(frame) and isinstance(frames.owner_of(frame), keras.callbacks.Callback):
            return None
        is_in_tf_data |= frames.module_of(frame).startswith("tensorflow.python.data")
    return _call_on_tf_data() if is_in_tf_data else None


def _call_on_tf_data() -> str | None:
    """tf.data runs generators on threads of its own. If just one call reads from it, its name."""
    threads = frames.other_threads().values()
    calls = filter(is_call, itertools.chain.from_iterable(map(frames.outwards, threads)))
    names = [call.f_code.co_name for call in calls if hasattr(call.f_locals["x"], "element_spec")]
    return names[0] if len(names) == 1 else None


def _augments(loader: Loader) -> bool:
    """Whether the first batches differ from what they would be with `training=False`."""
    core = core_of(loader)
    row_order = core.row_order
    if not has_hooks(loader) or row_order in _without_augmentation:
        return False
    training = frozen_view(loader, core.epoch, row_order)
    scoring = frozen_view(view_of(loader, row_order, is_training=False), core.epoch, row_order)
    for index in range(min(_BATCHES_COMPARED, len(training))):
        if _bytes_of(training[index]) != _bytes_of(scoring[index]):
            return True
    _without_augmentation.add(row_order)
    return False


def _bytes_of(batch: Any) -> list[bytes]:
    return [np.asarray(leaf).tobytes() for leaf in keras.tree.flatten(batch)]


def _begins_pass_of_keras(frame: FrameType) -> bool:
    """Whether a generator of Keras asks a dataset for its length, as it does before each pass."""
    caller = frame.f_back
    if frame.f_code.co_name != "num_batches" or caller is None or not is_keras(caller):
        return False
    is_generator = bool(caller.f_code.co_flags & inspect.CO_GENERATOR)
    return is_generator and isinstance(frames.owner_of(frame), keras.utils.PyDataset)


def _note_pass_of_torch(loader: Loader, frame: FrameType) -> None:
    """torch's samplers ask for the length as a pass begins, under a method of its iterator."""
    iterator = frames.owner_of(frame)
    if getattr(iterator, "_dataset", None) is not loader:
        return
    core = core_of(loader)
    is_new = iterator not in _torch_iterators
    has_workers = hasattr(iterator, "_workers")
    if frame.f_locals.get("first_iter") is False:  # persistent workers begin another pass
        is_stale = True
    else:
        is_stale = is_new and has_workers and next_epoch.is_used(core)
    if is_stale and (core.row_order.is_random or core.row_order.steps or _augments(loader)):
        raise RuntimeError(
            "This DataLoader's workers hold copies of the loader in an epoch that they have served "
            "already, so they would repeat its batches. Drop `persistent_workers` and `shuffle` "
            "from the DataLoader, since the loader shuffles by itself. Or loop over the loader, or "
            "over loader.epochs(count), and give it the `workers`."
        )
    if is_new:
        _torch_iterators.add(iterator)
        next_epoch.begin_pass(loader, _TorchPass(iterator, len(core.row_order)))


class _TorchPass:
    """Tells whether an iterator of a `DataLoader` has given more than a look, once gone too."""

    def __init__(self, iterator: Any, batch_count: int) -> None:
        self._fields = vars(iterator)
        self._least = min(2, batch_count)
        weakref.finalize(iterator, self._forget_iterator)

    def __call__(self) -> bool:
        return bool(self._fields.get("_num_yielded", self._least) >= self._least)

    def _forget_iterator(self) -> None:
        """Keep only the answer. The iterator's fields hold the loader, which holds this object."""
        self._fields = {"_num_yielded": self._least if self() else 0}
