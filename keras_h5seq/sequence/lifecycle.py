"""Everything that depends on Keras's internals, with the reasons.

Keras tells a dataset neither who is reading it nor when an epoch really ends: it fires the hooks
before training, in `evaluate` and `predict`, and in mid-pass. The one signal is the call stack.

Each call of `fit`, `evaluate` or `predict` makes its own `PyDatasetAdapter`, whose constructor
begins by reading `dataset.workers`. At that moment `attach` looks up the stack and puts a *feed*
in the loader's place, in that adapter only. The feed knows which call it serves, so calls that
overlap, such as `predict` from a callback, share no state.

If the stack looks different, nothing is swapped: the loader is a plain PyDataset, and warns.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import queue
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import keras

from keras_h5seq import notify
from keras_h5seq.sequence import batches

if TYPE_CHECKING:
    from keras_h5seq.sequence.h5sequence import H5Sequence

# Keras's worker pools, each with the epoch iterator of the call that it works for.
_pools: list[tuple[weakref.ref[Any], Any]] = []


@dataclasses.dataclass(frozen=True)
class Progress:
    """Epochs finished, and the batches of the next that `fit(steps_per_epoch=)` has used."""

    epoch: int
    batches: int = 0


@dataclasses.dataclass(frozen=True)
class Share:
    """This process's part of the data under `keras.distribution`, split over its `devices`."""

    index: int = 0
    count: int = 1
    devices: int = 1


@dataclasses.dataclass(frozen=True)
class _Call:
    """The Keras call that is setting up: `kind` is "fit", "evaluate" or "predict"."""

    kind: str
    adapter: Any
    iterator: Any


def attach(loader: H5Sequence) -> None:
    """If Keras is adopting `loader` right now, give that call a feed of its own."""
    call = _current_call(loader)
    if call is None:
        return
    stop_abandoned_workers()
    _prepare(loader)
    adapter = call.adapter
    share = _take_over_sharding(adapter)
    feed: _Feed
    if call.kind != "fit":
        feed = _Evaluation(loader, call, share)
    else:
        feed = _Training(loader, call, share)
        if loader._plan.is_random:
            # The batches are random already. Left in order, the short one comes last as it does
            # with arrays, and `seed` alone decides the run.
            adapter.shuffle = False
        elif adapter.shuffle is True:
            notify.warn(
                "fit(shuffle=True), the default, reorders whole batches of this unshuffled loader, "
                "and their rows stay together. Pass shuffle=False to fit() for stored order, or "
                "shuffle=True to the loader to train as arrays do."
            )
        steps = call.iterator.steps_per_epoch
        if steps and steps < feed.steps:
            notify.warn(
                f"fit(steps_per_epoch={steps}) is less than a pass of {feed.steps:,} batches. "
                "Every row still gets its turn, but `loader.epoch` will count passes. For epochs "
                f"that resume exactly, use H5Sequence(..., steps_per_epoch={steps}) instead."
            )
            feed = _Endless(loader, call, share)
    adapter.py_dataset = feed


def warn_if_unattached(loader: H5Sequence) -> None:
    """Keras reaches a loader's hooks directly only if `attach` did not recognise the call."""
    for frame in itertools.islice(_stack(), 1, None):
        if frame.f_locals.get("self") is loader:
            continue
        if _is_keras(frame):
            notify.warn(
                f"keras_h5seq does not recognise how Keras {keras.__version__} reads datasets, so "
                "this loader acts as a plain PyDataset and cannot tell training from evaluation. "
                "Pass loader.ordered() to predict(), evaluate() and validation_data."
            )
        return


def stop_abandoned_workers() -> None:
    """End the pools of interrupted calls, which Keras leaves waiting for ever."""
    for entry in list(_pools):
        iterator, enqueuer = entry
        if iterator() is None:
            with contextlib.suppress(ValueError):
                _pools.remove(entry)
            # Without waiting for results: Ctrl-C may have killed the workers that owe them.
            enqueuer.stop(drain_queue_and_join=False)
            _empty_queues(enqueuer)


def _prepare(loader: H5Sequence) -> None:
    """Notice changed files and fill caches here, once, and not in each new worker."""
    loader._sources.prepare(len(loader._plan.members))


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _is_keras(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("keras.src."))


def _is_called_by(function: str) -> bool:
    nearest = itertools.islice(_stack(), 8)
    return any(_is_keras(frame) and frame.f_code.co_name == function for frame in nearest)


def _current_call(loader: H5Sequence) -> _Call | None:
    nearby = itertools.islice(_stack(), 16)
    from_keras = itertools.dropwhile(lambda frame: not _is_keras(frame), nearby)
    frames = list(itertools.takewhile(_is_keras, from_keras))
    if not frames or frames[0].f_code.co_name != "__init__":
        return None
    adapter = frames[0].f_locals.get("self")
    is_familiar = hasattr(adapter, "shuffle") and hasattr(adapter, "enqueuer")
    if not is_familiar or getattr(adapter, "py_dataset", None) is not loader:
        return None
    iterator: Any = None
    for frame in frames[1:]:
        code, owner = frame.f_code, frame.f_locals.get("self")
        if code.co_name == "__init__" and hasattr(owner, "steps_per_execution"):
            iterator = owner
        elif code.co_name in ("fit", "evaluate", "predict"):
            if "epoch_iterator" not in code.co_varnames or not hasattr(iterator, "steps_per_epoch"):
                return None
            # `fit` makes a second iterator, for validation, once it has the first.
            kind = "evaluate" if "epoch_iterator" in frame.f_locals else code.co_name
            return _Call(kind, adapter, iterator)
    return None


def _take_over_sharding(adapter: Any) -> Share:
    """Keras deals batches out in turn, and processes that get unequal shares wait for ever."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return Share()
    index, count = getattr(adapter, "_data_shard_id", 0), getattr(adapter, "_num_data_shards", 1)
    adapter._data_shard_id, adapter._num_data_shards = 0, 1
    mesh = distribution.device_mesh
    sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    replicas = sizes.get(distribution.batch_dim_name, 1)
    return Share(index, count, max(1, replicas // getattr(distribution, "num_data_shards", 1)))


def _empty_queues(enqueuer: Any) -> None:
    for name in ("ready_queue", "future_queue"):
        with contextlib.suppress(queue.Empty, AttributeError):
            while True:
                getattr(enqueuer, name).get_nowait()


class _Feed(keras.utils.PyDataset):
    """What one Keras call, and its workers, read in place of the loader."""

    def __init__(self, loader: H5Sequence, call: _Call) -> None:
        super().__init__(loader._workers, loader.use_multiprocessing, loader.max_queue_size)
        self.loader = loader
        self._iterator: weakref.ref[Any] | None = weakref.ref(call.iterator)
        self._floatx: str | None = None  # set only in a spawned worker
        self._is_between_epochs = False
        self._is_overridden = loader._overrides("__getitem__")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_floatx": keras.config.floatx()}

    @property
    def num_batches(self) -> int | None:
        # Keras asks just before it starts each pool, which in 3.8 is ahead of `on_epoch_begin`.
        if self._is_between_epochs and self.use_multiprocessing:
            self._is_between_epochs = False
            _prepare(self.loader)
        return self._count()

    def _count(self) -> int | None:
        raise NotImplementedError

    def _served(self, view: H5Sequence, index: int) -> Any:
        if self._floatx:  # a new process starts with Keras's default
            keras.config.set_floatx(self._floatx)
        batch = view[index]
        if self._is_overridden:
            batches.require_numbers(batch, view._sources.label)
        return batch

    def _enqueuer(self) -> Any:
        """Keras's worker pool for this call, if it has one."""
        iterator = self._iterator and self._iterator()
        enqueuer = getattr(getattr(iterator, "data_adapter", None), "enqueuer", None)
        if enqueuer and self._iterator and not any(known is enqueuer for _, known in _pools):
            _pools.append((self._iterator, enqueuer))
        return enqueuer

    def on_epoch_begin(self) -> None:
        self._enqueuer()

    def on_epoch_end(self) -> None:
        self._is_between_epochs = True

    def _discard_read_ahead(self) -> None:
        # Keras keeps whatever its workers had read ahead, as when it took one batch to build the
        # model, and would serve it again on top of the next full pass.
        _empty_queues(self._enqueuer())


class _Evaluation(_Feed):
    """Serves the loader's `ordered()` view, and leaves the loader alone."""

    def __init__(self, loader: H5Sequence, call: _Call, share: Share) -> None:
        super().__init__(loader, call)
        self._share = share
        rows, devices = len(loader._plan.members), share.count * share.devices
        if share.count > 1 and rows % devices:
            uneven = f"{rows:,} rows do not divide among {devices} devices"
            if rows < devices or call.kind == "predict":
                raise ValueError(f"{uneven}. Call {call.kind}() on a subset that does.")
            notify.warn(f"{uneven}, so evaluation leaves out the last {rows % devices}.")
        self._view = self._current_view()

    def _count(self) -> int:
        count: int = self._view.num_batches
        return count

    def __getitem__(self, index: int) -> Any:
        return self._served(self._view, index)

    def on_epoch_end(self) -> None:
        super().on_epoch_end()
        self._discard_read_ahead()
        # `fit` keeps one adapter for all its validations, and fires this before each.
        self._view = self._current_view()

    def _current_view(self) -> H5Sequence:
        loader, share = self.loader, self._share
        view = loader if loader._plan.is_ordered else loader.ordered()
        if share.count == 1:
            return view
        # Equal shares of every step, the short last one too. They replace any shard of the
        # user's, whose `ordered()` would differ in length; metrics are global either way.
        members = view._plan.members
        members = members[: len(members) - len(members) % (share.count * share.devices)]
        shards = ((share.index, share.count),)
        return view._view(view._plan.but(members=members, shards=shards, is_ordered=False))


class _Training(_Feed):
    """Serves the loader itself, and advances it once for each epoch really trained."""

    def __init__(self, loader: H5Sequence, call: _Call, share: Share) -> None:
        super().__init__(loader, call)
        self._is_in_epoch = False
        plan, count = loader._plan, loader.num_batches
        last = plan.num_samples % plan.batch_size if not (plan.steps or plan.drop_remainder) else 0
        if plan.shards:  # the user has dealt the rows out already
            share = Share(devices=share.devices)
        if last and (share.count > 1 or last % share.devices):
            count -= 1
        self._share = share
        self.steps: int = count // share.count
        if self.steps == 0:
            raise ValueError(
                f"Each of {share.count} processes needs a full batch of {plan.batch_size:,}, but "
                f"the loader has only {plan.num_samples:,} rows. Lower `batch_size`."
            )

    def _count(self) -> int | None:
        return self.steps

    def __getitem__(self, index: int) -> Any:
        return self._served(self.loader, index * self._share.count + self._share.index)

    def on_epoch_begin(self) -> None:
        super().on_epoch_begin()
        if not _is_called_by("_symbolic_build"):  # which takes one batch as if an epoch began
            self._is_in_epoch = True
            self.loader.on_epoch_begin()

    def on_epoch_end(self) -> None:
        super().on_epoch_end()
        # Keras resets its iterator after building the model, and may fire this twice at the end.
        was_in_epoch, self._is_in_epoch = self._is_in_epoch, False
        if _is_called_by("reset"):
            self._restart()
        elif was_in_epoch:
            self._finish_epoch()

    def _restart(self) -> None:
        self._discard_read_ahead()

    def _finish_epoch(self) -> None:
        self._discard_read_ahead()
        self._finish_pass()

    def _finish_pass(self) -> None:
        loader, epoch = self.loader, self.loader.epoch
        loader.on_epoch_end()
        if loader.epoch == epoch:
            loader.epoch += 1
            notify.warn(
                f"{type(loader).__name__}.on_epoch_end must call super().on_epoch_end(), which "
                "reshuffles the rows. fit() has made up for it; other loops will not."
            )


class _Endless(_Training):
    """Serves pass after pass, for a `fit(steps_per_epoch=)` that stops in mid-pass.

    Keras's workers start again from batch 0 in each epoch of a finite dataset, which starves the
    rest. With an endless one they keep counting, and what they read ahead is still owed.
    """

    def __init__(self, loader: H5Sequence, call: _Call, share: Share) -> None:
        super().__init__(loader, call, share)
        steps, at_once = call.iterator.steps_per_epoch, call.iterator.steps_per_execution
        self._steps_per_epoch = -(-steps // at_once) * at_once
        self._origin: Progress | None = None

    def _count(self) -> None:
        return None

    def __getitem__(self, index: int) -> Any:
        origin = self._origin or self.loader._progress
        passes, index = divmod(origin.batches + index, self.steps)
        view = self.loader._copy()  # reading ahead may be a pass further than training
        view.epoch = origin.epoch + passes
        return self._served(view, index * self._share.count + self._share.index)

    def on_epoch_begin(self) -> None:
        super().on_epoch_begin()
        # Not earlier, since a callback may set `loader.epoch` when training begins.
        if self._origin is None:
            self._origin = self._reached = self.loader._progress

    def _restart(self) -> None:
        super()._restart()
        self._origin = None
        if enqueuer := self._enqueuer():
            enqueuer.indices = itertools.count()

    def _finish_epoch(self) -> None:
        passes, used = divmod(self._reached.batches + self._steps_per_epoch, self.steps)
        self.loader.epoch = self._reached.epoch
        for _ in range(passes):
            self._finish_pass()
        self.loader._progress = self._reached = Progress(self._reached.epoch + passes, used)
