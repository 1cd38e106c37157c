"""What one call of `fit`, `evaluate` or `predict` reads in place of the loader."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from typing import Any

import keras

from keras_h5seq import machine, notify
from keras_h5seq.order.members import pick
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.order.span import Position, Share, Span
from keras_h5seq.sequence.core import (
    Loader,
    Progress,
    change,
    core_of,
    note_progress,
    setting_of,
    view_of,
)
from keras_h5seq.sequence.keras_internals.bundles import bundle_size, fed_in_bundles
from keras_h5seq.sequence.keras_internals.lifecycle import Call
from keras_h5seq.sequence.keras_internals.probes import bucket_samples
from keras_h5seq.sequence.resuming.state import fit_to_share
from keras_h5seq.sequence.runs import Run
from keras_h5seq.sequence.serving import Loop, Steps, finish_epoch, prepare, take_without_prefetch


class FitCounter:
    """Where `fit` stands: by the steps that it has taken, as Keras reads ahead of those."""

    def __init__(self, span: Span, call: Call) -> None:
        self._span, self._call = span, call
        self._final: int | None = None

    def __call__(self) -> tuple[RowOrder, Position]:
        steps = self._call.steps_taken() if self._final is None else self._final
        return self._span.plan, self._span.after(min(steps, self._span.length))

    def stop(self, error: BaseException) -> None:
        self._final = self._call.steps_taken(error)


class KerasDataset(keras.utils.PyDataset):
    """Serves a span of steps in each of Keras's epochs, and tells Keras that it needs no workers.

    For training that is the loader itself, which is advanced once for each epoch really trained.
    For all else it is the `ordered()` view, and the loader is left alone.
    """

    def __init__(self, loader: Loader, call: Call) -> None:
        super().__init__()
        # Keras leaves this object in a cycle, which must not keep the loader's workers alive.
        self._reference, self._call = weakref.ref(loader), call
        self._is_training = call.kind == "fit"
        # `fit` may take a batch to build the model. Then it resets, which fires `on_epoch_end`.
        self._is_building = self._is_training
        self._loop: Loop | None = None
        self._counter: FitCounter | None = None
        self._shapes_to_show: list[Any] = []
        self._error: Exception | None = None
        self._span = self._next_span()
        prepare(loader)
        _warn_about_call(call, self._span, core_of(loader).plan)
        self._run: Run | None = None
        if self._is_training:
            self._run = Run(core_of(loader).sources, call.epochs, call.has_ended)
            call.at_end(self._run.close)
        call.install(self, self._on_error)
        if self._suits_bundles():
            call.replace_tf_dataset(functools.partial(fed_in_bundles, size=self._next_bundle_size))

    @property
    def _loader(self) -> Loader:
        loader = self._reference()
        assert loader is not None  # the call of Keras holds it
        return loader

    @property
    def _steps(self) -> Steps:
        loader, span = self._loader, self._span
        if not self._is_training and span.plan is not core_of(loader).plan:
            loader = view_of(self._scored(), span.plan)
        return Steps(loader, span, True)

    @property
    def num_batches(self) -> int:
        # Between epochs Keras asks for the sake of its progress bar.
        span = self._span
        if self._is_building and span.plan.buckets:
            return max(2, span.per_epoch)
        return span.length if self._loop else span.per_epoch

    def __getitem__(self, step: int) -> Any:
        loop = self._loop
        try:
            return loop.take(step) if loop else self._probe(step)
        except Exception as error:
            self._error = error
            raise

    def on_epoch_begin(self) -> None:
        if self._is_building:
            return
        loader, call = self._loader, self._call
        if self._is_training:
            if self._next_span().length <= 0:  # resumed just after an epoch's last batch
                finish_epoch(loader)
            loader.on_epoch_begin()
        prepare(loader)
        self._span, self._error = self._next_span(), None
        span = self._span
        is_final = self._is_training and (call.steps_per_epoch or 0) <= span.per_epoch
        call.set_epoch_length(span.length, is_final=is_final)
        if self._is_training:
            self._counter = FitCounter(span, call)
            note_progress(loader, counter=self._counter)
        self._loop = Loop(self._steps, is_whole=True, run=self._run)

    def on_epoch_end(self) -> None:
        self._is_building, self._shapes_to_show = False, []
        if not self._stop_reading() or not self._is_training:
            return
        loader, span = self._loader, self._span
        end = span.after(span.length)
        for _ in range(end.epoch - span.start.epoch):
            finish_epoch(loader)
        change(loader, progress=Progress(Position(loader.epoch, end.batches, 0, end.permuted)))

    def _probe(self, step: int) -> Any:
        """A batch outside of an epoch: to learn the shapes, or to fill a buffer after an error."""
        plan = self._span.plan
        if plan.buckets is None or not self._is_building:
            return take_without_prefetch(self._steps, step)
        self._shapes_to_show = self._shapes_to_show or bucket_samples(self._steps)
        return self._shapes_to_show[step % len(self._shapes_to_show)]

    def _suits_bundles(self) -> bool:
        """Whether the batches are small, and nobody can tell that they are made further ahead."""
        loader = self._loader
        sources = core_of(loader).sources
        # A user's code may follow what callbacks set, and `workers="auto"` times the requests.
        if Steps(loader, self._span).runs_user_code() or not setting_of(loader).is_alone:
            return False
        return sources.is_numeric and bundle_size(self._batch_bytes()) > 1

    def _next_bundle_size(self) -> int:
        if self._loop is None:
            return 1  # outside of an epoch, Keras reads only to learn the shapes
        return bundle_size(self._batch_bytes())

    def _batch_bytes(self) -> int:
        return self._span.plan.batch_size * core_of(self._loader).sources.row_bytes

    def _stop_reading(self) -> bool:
        loop, self._loop = self._loop, None
        if loop:
            loop.close()
        return loop is not None

    def _on_error(self, error: BaseException) -> None:
        if self._stop_reading() and self._counter:
            self._counter.stop(error)
        if self._run:
            self._run.close()
        ours, self._error = self._error, None
        if ours is not None and type(error).__module__.startswith("tensorflow."):
            raise ours from ours.__cause__  # TensorFlow keeps only its text

    def _scored(self) -> Loader:
        loader = self._loader
        return loader if core_of(loader).plan.is_ordered else loader.ordered()

    def _next_span(self) -> Span:
        if self._is_training:
            return _training_span(self._loader, self._call)
        view = _scoring_view(self._scored(), self._call)
        count = view.num_batches
        return Span(core_of(view).plan, Position(view.epoch), count, count)


def _training_span(loader: Loader, call: Call) -> Span:
    core, share, count = core_of(loader), call.share, loader.num_batches
    plan = core.plan
    if plan.shards:  # the user has dealt the rows out already
        share = Share(devices=share.devices)
    if plan.buckets and (share.count > 1 or (share.devices > 1 and not plan.drop_remainder)):
        raise ValueError(
            "Under keras.distribution, all devices need batches of one shape. Give a bucketed "
            "loader drop_remainder=True and, with several processes, a shard() each."
        )
    last = (
        plan.num_samples % plan.batch_size if not (plan.chain_steps or plan.drop_remainder) else 0
    )
    if last and (share.count > 1 or last % share.devices):
        count -= 1
    per_epoch = count // share.count
    machine.require_memory(
        40 * min(per_epoch, call.steps_per_epoch or per_epoch),
        f"The list that Keras makes of an epoch's {per_epoch:,} batch numbers",
        "Set the loader's `steps_per_epoch`.",
    )
    if per_epoch == 0:
        raise ValueError(
            f"Each of {share.count} processes needs a full batch of {plan.batch_size:,}, but "
            f"the loader has only {plan.num_samples:,} rows. Lower `batch_size`."
        )
    # Random batches are left in order: the short one comes last, as it does with arrays.
    is_permuted = call.wants_shuffle and not plan.is_random
    fit_to_share(loader, share, per_epoch, is_permuted)
    core = core_of(loader)
    if call.steps_per_epoch and call.steps_per_epoch < per_epoch:
        start, at_once = core.progress.position, call.steps_per_execution
        wanted = -(-call.steps_per_epoch // at_once) * at_once
        start = dataclasses.replace(start, steps=start.steps % wanted)
        length = wanted - start.steps
    else:
        start = core.progress.start
        length = per_epoch - start.batches // share.count
    return Span(core.plan, start, length, per_epoch, share, is_permuted)


def _scoring_view(view: Loader, call: Call) -> Loader:
    """This process's share of an ordered view."""
    plan, share = core_of(view).plan, call.share
    if share.count == 1:
        return view
    rows, devices = len(plan.members), share.count * share.devices
    if rows % devices and (rows < devices or call.kind == "predict"):
        raise ValueError(
            f"{rows:,} rows do not divide among {devices} devices. Call {call.kind}() on a subset "
            "that does."
        )
    # Equal shares of every step, the short last one too. They replace any shard of the user's,
    # whose `ordered()` would differ in length; metrics are global either way.
    members = pick(plan.members, range(rows - rows % devices))
    shards = ((share.index, share.count),)
    return view_of(view, plan.but(members=members, shards=shards, is_ordered=False))


def _warn_about_call(call: Call, span: Span, plan: RowOrder) -> None:
    if left_out := len(plan.members) - len(span.plan.members):
        notify.warn(
            f"{len(plan.members):,} rows do not divide among "
            f"{call.share.count * call.share.devices} devices, so evaluation leaves out the last "
            f"{left_out}."
        )
    if span.is_permuted:
        notify.warn(
            "fit(shuffle=True), the default, reorders whole batches of this unshuffled loader, "
            "and their rows stay together. Pass shuffle=False to fit() for stored order, or "
            "shuffle=True to the loader to train as arrays do."
        )
    steps = call.steps_per_epoch
    if call.kind == "fit" and steps and steps < span.per_epoch:
        notify.warn(
            f"fit(steps_per_epoch={steps}) is less than a pass of {span.per_epoch:,} batches. "
            "Every row still gets its turn, but `loader.epoch` will count passes. For it to count "
            f"epochs, use H5Sequence(..., steps_per_epoch={steps}) instead."
        )
