"""Finding out which call of Keras is reading a loader.

Keras tells a dataset neither who is reading it nor when an epoch really ends: it fires the hooks
before training, in `evaluate` and `predict`, and in mid-pass. The one signal is the call stack.

Each call of `fit`, `evaluate` or `predict` makes its own `PyDatasetAdapter`, whose constructor
begins by reading `dataset.workers`. At that moment `current_call` looks up the stack, and the
loader puts a `KerasDataset` in its own place, in that adapter only. So calls that overlap, such as
`predict` from a callback, share no state.

Every name used here is checked first. If one is missing, nothing is swapped: the loader is a plain
PyDataset, and warns.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import math
import operator
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import keras

from keras_h5seq import notify
from keras_h5seq.order.span import Share
from keras_h5seq.sequence.core import Loader
from keras_h5seq.workers import child

_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
_CALLS = ("fit", "evaluate", "predict")
# What the adapter's and the epoch iterator's own code must be seen to use.
_ADAPTER_NAMES = {
    *("py_dataset", "shuffle", "num_batches", "on_epoch_begin", "on_epoch_end"),
    *("get_tf_dataset", "get_numpy_iterator"),
}
_ITERATOR_NAMES = {
    *("steps_per_epoch", "steps_per_execution", "_num_batches", "_steps_seen"),
    *("on_epoch_begin", "on_epoch_end", "catch_stop_iteration", "_enumerate_iterator"),
}


class Call:
    """One call of Keras. `kind` is "fit", "evaluate" or "predict".

    Attributes:
        epochs: The most epochs that a `fit` will train for; infinite if that cannot be seen.
    """

    def __init__(self, kind: str, frame: FrameType, adapter: Any, iterator: Any) -> None:
        # Weak, so that the dataset goes, and stops reading ahead, as soon as the call is over.
        self._adapter = weakref.ref(adapter)
        self._iterator = weakref.ref(iterator)
        self._model = weakref.ref(_owner(frame))
        # Not the frame itself, which would keep all that the call has made alive.
        self._frame = (id(frame), frame.f_code)
        self._thread = threading.get_ident()
        self.initial_epoch = int(frame.f_locals.get("initial_epoch") or 0)
        self.epochs = _epochs_in(frame)
        validation = frame.f_locals.get("validation_data")
        self.validation_loader: Callable[[], Loader | None] = lambda: None
        if kind == "fit" and isinstance(validation, Loader):
            self.validation_loader = weakref.ref(validation)
        self.kind = kind
        self.wants_shuffle = adapter.shuffle is True
        self.steps_per_epoch: int | None = iterator.steps_per_epoch
        self.steps_per_execution: int = iterator.steps_per_execution
        self.share = _share_of(adapter)
        self._steps = 0

    @property
    def model(self) -> keras.Model:
        return self._model()

    def replace_dataset(self, dataset: Any, on_error: Callable[[BaseException], None]) -> None:
        """Have Keras read all of `dataset` in order. `on_error` gets what ends a loop early."""
        adapter: Any = self._adapter()
        iterator: Any = self._iterator()
        adapter.py_dataset = dataset
        adapter.shuffle = False
        # Keras deals batches out in turn, and processes that get unequal shares wait for ever.
        adapter._data_shard_id = 0
        adapter._num_data_shards = 1
        reference = self._iterator
        guard = type(iterator).catch_stop_iteration

        @contextlib.contextmanager
        def catch_stop_iteration() -> Iterator[None]:
            try:
                with guard(reference()):
                    yield
            except BaseException as error:
                on_error(error)
                raise
            self._remember_steps()

        iterator.catch_stop_iteration = catch_stop_iteration

    def replace_tf_dataset(self, replace: Callable[[Any, Callable[[], Any]], Any]) -> None:
        """On TensorFlow, have Keras read `replace(its dataset, the function that feeds that)`."""
        reference = self._adapter

        def get_tf_dataset() -> Any:
            adapter: Any = reference()
            dataset = type(adapter).get_tf_dataset(adapter)
            return replace(dataset, adapter.get_numpy_iterator)

        adapter: Any = reference()
        adapter.get_tf_dataset = get_tf_dataset

    def on_each_step(self, action: Callable[[int], None]) -> None:
        """As the model begins a step, have `action` called with the epoch's steps begun so far."""
        reference = self._iterator

        def enumerate_steps() -> Iterator[Any]:
            iterator: Any = reference()
            for step in type(iterator)._enumerate_iterator(iterator):
                action(iterator._steps_seen)
                yield step

        iterator: Any = reference()
        iterator._enumerate_iterator = enumerate_steps

    def at_end(self, action: Callable[[], None]) -> None:
        """Have `action` called as the call returns. After an error, it may be called much later."""
        weakref.finalize(self._iterator(), action)

    def has_ended(self) -> bool:
        """Whether the call has returned or raised. Any thread may ask."""
        frame = innermost_frame(self._thread)
        while frame and (id(frame), frame.f_code) != self._frame:
            frame = frame.f_back
        return frame is None

    def set_epoch_length(self, steps: int, *, is_final: bool = False) -> None:
        """Set the coming epoch's steps. `is_final` overrides `fit(steps_per_epoch=)`."""
        if iterator := self._iterator():
            iterator._num_batches = steps
            iterator._steps_seen = 0
            self._steps = 0
            if is_final:
                iterator.steps_per_epoch = None

    def steps_taken(self, error: BaseException | None = None) -> int:
        """The steps of this epoch so far. The latest counts only if it is known to have ended."""
        frames = _stack()
        if error:
            frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        self._remember_steps()
        has_stopped = getattr(self.model, "stop_training", False)
        if has_stopped or _is_under("on_train_batch_end", frames):
            return self._steps
        return max(0, self._steps - self.steps_per_execution)

    def _remember_steps(self) -> None:
        """Note the steps that have begun, for when the iterator has gone."""
        if iterator := self._iterator():
            self._steps = iterator._steps_seen


def current_call(loader: Loader) -> Call | None:
    """The call of Keras that is adopting `loader` right now, if it looks as expected."""
    frames = _keras_frames_behind(loader)
    if not frames or frames[0].f_code.co_name != "__init__":
        return None
    adapter = _owner(frames[0])
    holders = [name for name, held in getattr(adapter, "__dict__", {}).items() if held is loader]
    if holders != ["py_dataset"] or not _uses(adapter, _ADAPTER_NAMES):
        return None
    iterator = None
    for frame in frames[1:]:
        code = frame.f_code
        owner = _owner(frame)
        if code.co_name == "__init__" and hasattr(owner, "steps_per_execution"):
            iterator = owner
        elif code.co_name in _CALLS:
            if "epoch_iterator" not in code.co_varnames or not _uses(iterator, _ITERATOR_NAMES):
                return None
            if code.co_name == "fit" and "reset" not in code.co_names:
                return None
            # `fit` makes a second iterator, for validation, once it has the first.
            kind = "evaluate" if "epoch_iterator" in frame.f_locals else code.co_name
            return Call(kind, frame, adapter, iterator)
    return None


def keras_function_reading(loader: Loader) -> str | None:
    """The name of the function of Keras that has called the loader directly, if one has."""
    frames = _keras_frames_behind(loader)
    if not frames:
        return None
    return frames[0].f_code.co_name


def require_sound_adapt(loader: Loader) -> None:
    """Raise if a layer's `adapt` is reading the loader in a way that gives wrong statistics.

    Keras 3.13 takes only the first batch. Until 3.16, layers other than `Normalization` mix `y` in.
    """
    if _VERSION >= (3, 16):
        return
    for frame in _keras_frames_behind(loader):
        layer = _owner(frame)
        is_sound = _VERSION >= (3, 14) and isinstance(layer, keras.layers.Normalization)
        if frame.f_code.co_name == "adapt" and not is_sound:
            raise RuntimeError(
                f"In Keras {keras.__version__}, {type(layer).__name__}.adapt does not read all "
                "the inputs of a loader, and only those. Upgrade to Keras 3.16, set Normalization "
                "from loader.stats(), or adapt the layer to a sample in memory, such as x[::100]."
            )


def is_resetting() -> bool:
    """Whether Keras is giving up a pass, as it does after taking a batch to build the model."""
    return _is_under("reset", _stack())


def warn_unrecognised() -> None:
    notify.warn(
        f"keras_h5seq does not recognise how Keras {keras.__version__} reads datasets, so this "
        "loader acts as a plain PyDataset without workers, and cannot tell training from "
        "evaluation. Pass loader.ordered() to predict(), evaluate() and validation_data."
    )


def warn_if_wrapped() -> None:
    """Warn if Keras is scoring a shuffled loader through a dataset of the user's own."""
    # A forked worker's stack goes on into the call that started it, which may have ended long ago.
    own_frames = itertools.takewhile(lambda frame: _module_of(frame) != child.__name__, _stack())
    frames = list(own_frames)[1:]  # a frame that held itself would keep the loader alive
    calls = [frame for frame in frames if _is_keras(frame) and frame.f_code.co_name in _CALLS]
    if not calls or calls[0].f_code.co_name == "fit":
        return
    call = calls[0]
    # The modules between the loader and that call, innermost first.
    modules = [
        _module_of(frame)
        for frame in frames[: frames.index(call)]
        if not isinstance(_owner(frame), Loader)
        and not _module_of(frame).startswith("keras_h5seq.")
    ]
    reader = next((module for module in modules if module.startswith("keras.src.")), "")
    if ".data_adapters" in reader and modules[0] != reader:
        notify.warn(
            f"{call.f_code.co_name}() is reading a shuffled loader through a dataset that wraps "
            "it, so it gets shuffled, augmented rows. Wrap loader.ordered() for this."
        )


def begin_fit_at(model: keras.Model, epoch: int | None) -> None:
    """From `on_train_begin`, override `fit(initial_epoch=)`, as `BackupAndRestore` does."""
    if not hasattr(model, "_initial_epoch"):
        raise RuntimeError(
            f"keras_h5seq does not recognise how Keras {keras.__version__} resumes training. Save "
            "loader.get_state() yourself, and pass `initial_epoch` to fit()."
        )
    model._initial_epoch = epoch


def _epochs_in(frame: FrameType) -> float:
    arguments = frame.f_locals
    epochs = arguments.get("epochs")
    initial_epoch = arguments.get("initial_epoch")
    if isinstance(epochs, int) and isinstance(initial_epoch, int):
        return epochs - initial_epoch
    return math.inf


def _share_of(adapter: Any) -> Share:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return Share()
    index = getattr(adapter, "_data_shard_id", 0)
    count = getattr(adapter, "_num_data_shards", 1)
    mesh = distribution.device_mesh
    sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    replicas = sizes.get(distribution.batch_dim_name, 1)
    return Share(index, count, max(1, replicas // getattr(distribution, "num_data_shards", 1)))


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_keras(frame: FrameType) -> bool:
    return _module_of(frame).startswith("keras.src.")


def _owner(frame: FrameType) -> Any:
    """The object whose method runs in `frame`; None for a plain function."""
    if frame.f_code.co_varnames[:1] != ("self",):
        return None  # without a look at the locals, which would keep them alive for longer
    return frame.f_locals.get("self")


def _is_under(function: str, frames: Iterator[FrameType]) -> bool:
    return any(_is_keras(frame) and frame.f_code.co_name == function for frame in frames)


def _keras_frames_behind(loader: Loader) -> list[FrameType]:
    """Keras's frames that led to this method of `loader`, with nothing of the user's between."""

    def is_inside(frame: FrameType) -> bool:
        return frame.f_globals is globals() or _owner(frame) is loader

    return list(itertools.takewhile(_is_keras, itertools.dropwhile(is_inside, _stack())))


def _uses(item: object, names: set[str]) -> bool:
    """Whether the methods of `item` have, or refer to, all of these attributes."""
    found: set[str] = set()
    for kind in type(item).__mro__:
        for name, member in vars(kind).items():
            found.add(name)
            function = getattr(member, "fget", member)
            if code := getattr(function, "__code__", None):
                found.update(code.co_names)
    return names <= found


def innermost_frame(thread: int) -> FrameType | None:
    """The frame that the thread with this id is running; None if the thread has ended.

    On Python 3.11, garbage that is collected during `sys._current_frames` can freeze the whole
    process (CPython's gh-106883). So the collector is off for that call.
    """
    if not gc.isenabled():
        return sys._current_frames().get(thread)
    # `map` makes the three calls with no bytecode between them. So no other thread can run, or
    # fork, while the collector is off.
    steps = (gc.disable, sys._current_frames, gc.enable)
    _, frames, _ = map(operator.methodcaller("__call__"), steps)
    frame: FrameType | None = frames.get(thread)
    # `frames` includes this function's own frame. That cycle would keep every thread's call alive.
    frames.clear()
    return frame
