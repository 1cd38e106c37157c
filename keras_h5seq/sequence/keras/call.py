"""Finding out which call of Keras is reading a loader.

Keras tells a dataset neither who is reading it nor when an epoch really ends: it fires the hooks
before training, in `evaluate` and `predict`, and in mid-pass. The one signal is the call stack.

Each call of `fit`, `evaluate` or `predict` makes its own `PyDatasetAdapter`, whose constructor
begins by reading `dataset.workers`. At that moment `current_call` looks up the stack, and the
loader puts a `KerasDataset` in its own place, in that adapter only. So calls that overlap, such as
`predict` from a callback, share no state.

A call is known by its public name and arguments. Every private name that is used here is checked
first, and a Keras that lacks one is refused.
"""

from __future__ import annotations

import contextlib
import itertools
import math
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
from keras_h5seq.sequence import frames
from keras_h5seq.sequence.core import Loader

_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
_TESTED_VERSIONS = "3.8, 3.12, 3.15 and 3.16"
_CALLS = ("fit", "evaluate", "predict")
# What the code of the adapter, of the epoch iterator and of `fit` must be seen to use.
_ADAPTER_NAMES = {
    *("py_dataset", "shuffle", "num_batches", "on_epoch_begin", "on_epoch_end"),
    *("get_tf_dataset", "get_numpy_iterator"),
}
_SHARD_NAMES = {"_data_shard_id", "_num_data_shards"}
_ITERATOR_NAMES = {
    *("steps_per_epoch", "steps_per_execution", "_num_batches", "_steps_seen"),
    *("on_epoch_begin", "on_epoch_end", "catch_stop_iteration", "_enumerate_iterator", "reset"),
}
_FIT_NAMES = {"reset", "_initial_epoch", "stop_training", "on_train_batch_end"}


class Call:
    """One call of Keras. `kind` is "fit", "evaluate" or "predict"; validation is "evaluate".

    Attributes:
        epochs: The most epochs that a `fit` will train for; infinite if that cannot be seen.
        shuffles: The `shuffle` of a `fit`.
        scoring_batch_size: The batch size of `evaluate`, of `predict` or of a `fit`'s validation.
        scoring_steps: Likewise, its steps.
    """

    def __init__(self, kind: str, frame: FrameType, adapter: Any, iterator: Any) -> None:
        # Weak, so that the dataset goes, and stops reading ahead, as soon as the call is over.
        self._adapter = weakref.ref(adapter)
        self._iterator = weakref.ref(iterator)
        self._model = weakref.ref(frames.owner_of(frame))
        # Not the frame itself, which would keep all that the call has made alive.
        self._frame = (id(frame), frame.f_code)
        self._thread = threading.get_ident()
        given = frame.f_locals
        self.kind = kind
        self._initial_epoch = int(given.get("initial_epoch") or 0)
        self.epochs = math.inf
        if isinstance(given.get("epochs"), int):
            self.epochs = given["epochs"] - self._initial_epoch
        self.batch_size: int | None = given["batch_size"]
        self.shuffles = bool(given.get("shuffle"))
        self.scoring_batch_size: int | None = given.get("validation_batch_size") or self.batch_size
        self.scoring_steps: int | None = given.get("validation_steps") or given.get("steps")
        validation = given.get("validation_data")
        self.validation_loader: Callable[[], Loader | None] = lambda: None
        if kind == "fit" and isinstance(validation, Loader):
            self.validation_loader = weakref.ref(validation)
        self.steps_per_epoch: int | None = iterator.steps_per_epoch
        self.steps_per_execution: int = iterator.steps_per_execution
        self.share = _share_of(adapter)
        self._steps = 0

    @property
    def initial_epoch(self) -> int:
        """Keras's number for the first epoch of `fit`. `BackupAndRestore` sets it on the model."""
        return int(self.model._initial_epoch or self._initial_epoch)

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

    def skip_device_put(self) -> None:
        """On JAX, hand NumPy's batches to the model's step, where that gives the same result.

        On the CPU, `jax.device_put` takes 40 us for each array, and a compiled function needs none.
        """
        if self.steps_per_execution == 1 and _takes_numpy_as_jax_arrays(self.model):
            iterator: Any = self._iterator()
            adapter: Any = self._adapter()
            iterator._get_iterator = adapter.get_jax_iterator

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
        """Whether the call has returned or raised. Only another thread may ask."""
        stack = frames.outwards(frames.other_threads().get(self._thread))
        return all((id(frame), frame.f_code) != self._frame for frame in stack)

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
        stack = frames.stack()
        if error:
            stack = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        self._remember_steps()
        has_stopped = getattr(self.model, "stop_training", False)
        if has_stopped or _is_under("on_train_batch_end", stack):
            return self._steps
        return max(0, self._steps - self.steps_per_execution)

    def _remember_steps(self) -> None:
        """Note the steps that have begun, for when the iterator has gone."""
        if iterator := self._iterator():
            self._steps = iterator._steps_seen


def current_call(loader: Loader) -> Call | None:
    """The call of Keras that is adopting `loader` right now, if one is."""
    stack = _keras_frames_behind(loader)
    frame = next(filter(is_call, stack), None)
    if frame is None:
        return None
    owners = [frames.owner_of(inner) for inner in stack if inner.f_code.co_name == "__init__"]
    adapter = frames.owner_of(stack[0])
    iterator = next((owner for owner in owners if hasattr(owner, "steps_per_execution")), None)
    holders = [name for name, held in getattr(adapter, "__dict__", {}).items() if held is loader]
    adapter_names = _ADAPTER_NAMES
    if _VERSION >= (3, 16) and keras.distribution.distribution():
        adapter_names = adapter_names | _SHARD_NAMES
    kind = frame.f_code.co_name
    if not (
        holders == ["py_dataset"]
        and _uses(adapter, adapter_names)
        and _uses(iterator, _ITERATOR_NAMES)
        and (kind != "fit" or set(frame.f_code.co_names) >= _FIT_NAMES)
    ):
        raise unrecognised("reads datasets")
    # `fit` makes a second iterator, for validation, once it has the first.
    has_iterator = any(isinstance(local, type(iterator)) for local in frame.f_locals.values())
    if kind == "fit" and (frame.f_locals["x"] is not loader or has_iterator):
        kind = "evaluate"
    return Call(kind, frame, adapter, iterator)


def is_read_by_keras(loader: Loader) -> bool:
    """Whether a function of Keras has called the loader directly."""
    return bool(_keras_frames_behind(loader))


def is_read_by_adapt(loader: Loader) -> bool:
    return any(frame.f_code.co_name == "adapt" for frame in _keras_frames_behind(loader)[:1])


def is_read_whole_by_adapt(loader: Loader) -> bool:
    """Whether `adapt` is reading the loader, and has not been given a number of `steps`."""
    return any(
        frame.f_code.co_name == "adapt" and frame.f_locals.get("steps") is None
        for frame in _keras_frames_behind(loader)[:1]
    )


def require_adoption(loader: Loader) -> None:
    """Raise if a call of Keras trains or scores on the loader itself, and no `KerasDataset`."""
    if any(map(is_call, _keras_frames_behind(loader))):
        raise unrecognised("reads datasets")


def require_sound_adapt(loader: Loader) -> None:
    """Raise if a layer's `adapt` is reading the loader in a way that gives wrong statistics.

    Keras 3.13 takes only the first batch. Until 3.16, layers other than `Normalization` mix `y` in.
    """
    if _VERSION >= (3, 16):
        return
    for frame in _keras_frames_behind(loader):
        layer = frames.owner_of(frame)
        is_sound = _VERSION >= (3, 14) and isinstance(layer, keras.layers.Normalization)
        if frame.f_code.co_name == "adapt" and not is_sound:
            raise RuntimeError(
                f"In Keras {keras.__version__}, {type(layer).__name__}.adapt does not read all "
                "the inputs of a loader, and only those. Upgrade to Keras 3.16, set Normalization "
                "from loader.stats(), or adapt the layer to a sample in memory, such as x[::100]."
            )


def is_resetting() -> bool:
    """Whether Keras is giving up a pass, as it does after taking a batch to build the model."""
    return _is_under("reset", frames.stack())


def unrecognised(what: str) -> RuntimeError:
    return RuntimeError(
        f"keras_h5seq does not recognise how Keras {keras.__version__} {what}, and would risk "
        f"wrong results. It is tested on Keras {_TESTED_VERSIONS}. Install one of those, or "
        "upgrade keras_h5seq."
    )


def begin_fit_at(model: keras.Model, epoch: int | None) -> None:
    """From `on_train_begin`, override `fit(initial_epoch=)`, as `BackupAndRestore` does."""
    if not hasattr(model, "_initial_epoch"):
        raise unrecognised("resumes training")
    model._initial_epoch = epoch


def callback_list_of(callback: keras.callbacks.Callback) -> keras.callbacks.CallbackList | None:
    """The list that is calling a method of `callback` right now."""
    for frame in filter(is_keras, frames.stack()):
        owner = frames.owner_of(frame)
        if isinstance(owner, keras.callbacks.CallbackList) and callback in owner.callbacks:
            return owner
    return None


def keep_in_step(callbacks: keras.callbacks.CallbackList) -> None:
    """Have Keras wait for the callbacks after each step. It does not for one given with no list."""
    callbacks._async_train = False


def is_keras(frame: FrameType) -> bool:
    return notify.package_of(frame) == "keras"


def is_call(frame: FrameType) -> bool:
    """Whether this is Keras's own `fit`, `evaluate` or `predict` of a model."""
    if frame.f_code.co_name not in _CALLS or not is_keras(frame):
        return False
    return isinstance(frames.owner_of(frame), keras.Model)


def has_default(model: keras.Model, method: str) -> bool:
    """Whether this method of the model is Keras's own."""
    return getattr(getattr(model, method), "__func__", None) is getattr(keras.Model, method)


def _takes_numpy_as_jax_arrays(model: keras.Model) -> bool:
    """Whether Keras would only call `jax.device_put` on a batch, for compiled code alone to see."""
    if _VERSION != (3, 16):  # another version may do more with a batch
        return False
    jax = sys.modules["jax"]
    if jax.default_backend() != "cpu" or keras.distribution.distribution():
        return False
    if keras.config.x64_mode() == "explicit_x64":
        return False
    is_compiled = model.jit_compile and not model.run_eagerly and not jax.config.jax_disable_jit
    makers = ("make_train_function", "make_test_function", "make_predict_function")
    return is_compiled and all(has_default(model, maker) for maker in makers)


def _share_of(adapter: Any) -> Share:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return Share()
    # Before 3.16, Keras has no shard fields, and refuses a dataset that it would have to divide.
    index = getattr(adapter, "_data_shard_id", 0)
    count = getattr(adapter, "_num_data_shards", 1)
    mesh = distribution.device_mesh
    sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    replicas = sizes.get(distribution.batch_dim_name, 1)
    return Share(index, count, max(1, replicas // getattr(distribution, "num_data_shards", 1)))


def _is_under(function: str, stack: Iterator[FrameType]) -> bool:
    return any(frame.f_code.co_name == function and is_keras(frame) for frame in stack)


def _keras_frames_behind(loader: Loader) -> list[FrameType]:
    """Keras's frames that led to this method of `loader`, with nothing of the user's between."""

    def is_inside(frame: FrameType) -> bool:
        return frame.f_globals is globals() or frames.owner_of(frame) is loader

    return list(itertools.takewhile(is_keras, itertools.dropwhile(is_inside, frames.stack())))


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
