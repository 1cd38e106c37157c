"""What one call of `fit`, `evaluate` or `predict` reads in place of the loader."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_h5seq import waits
from keras_h5seq.order.members import member_rows, take
from keras_h5seq.order.span import Bookmark, Position, Span
from keras_h5seq.sequence import next_epoch, seeds
from keras_h5seq.sequence.core import (
    Loader,
    Origin,
    core_of,
    note_progress,
    note_stopwatch,
    workers_of,
)
from keras_h5seq.sequence.epoch import EpochBatches, Loop, Run
from keras_h5seq.sequence.keras import classes, processes, spans
from keras_h5seq.sequence.keras.bundles import Demand, bundle_size, fed_in_bundles
from keras_h5seq.sequence.keras.call import Call, has_default, is_resetting
from keras_h5seq.sequence.resuming import state


class FitCounter:
    """Gives where `fit` stands, by the steps taken: Keras asks for batches ahead of those."""

    def __init__(self, span: Span, call: Call) -> None:
        self._span = span
        self._call = call
        self._final_steps: int | None = None

    def __call__(self) -> Bookmark:
        steps = self._final_steps
        if steps is None:
            steps = self._call.steps_taken()
        return Bookmark(self._span.row_order, self._span.after(min(steps, self._span.length)))

    def stop(self, error: BaseException) -> None:
        self._final_steps = self._call.steps_taken(error)


class KerasDataset(keras.utils.PyDataset):
    """Serves a span of steps in each of Keras's epochs, and tells Keras that it needs no workers.

    For training that is the loader itself, which is advanced once for each epoch really trained.
    For all else it is the `ordered()` view, and only `ordered(training=True)` is advanced.
    """

    def __init__(self, loader: Loader, call: Call) -> None:
        super().__init__()
        # Keras leaves this object in a cycle, which must not keep the loader's workers alive.
        self._reference = weakref.ref(loader)
        self._call = call
        self._is_training = call.kind == "fit"
        # `fit` may take a batch to build the model. Then it resets, which fires `on_epoch_end`.
        self._is_building = self._is_training
        self._loop: Loop | None = None
        self._counter: FitCounter | None = None
        self._shapes_to_show: list[Any] = []
        # For each batch that Keras has probed, the most of its like in a bundle.
        self._bundle_sizes: set[int] = set()
        self._error: Exception | None = None
        self._is_first_epoch = True
        # Whether the batches of training are the loader's own, and not cut by the call's arguments.
        self._has_own_order = True
        self._shard: tuple[int, int] | None = None
        self._run: Run | None = None
        core = core_of(loader)
        sources = core.sources
        is_predict = call.kind == "predict"
        # Keras's own `predict_step` looks at nothing but the inputs.
        self._needs_only_inputs = is_predict and has_default(call.model, "predict_step")
        # Under `ordered(training=True)`, `preprocess` is allowed to add rows.
        is_augmented = core.row_order.is_ordered and core.is_training
        self._may_have_added_rows = is_predict and is_augmented and not sources.has_ragged
        classes.require_trained_classes(call.model, sources, call.kind)
        if is_predict:
            processes.require_one_process_to_predict()
        elif call.share.count > 1:
            seeds.require_fixed_seed(core_of(loader), "keras.distribution on several processes")
        if self._is_training:
            self._begin_fit()
        self._span = self._plan_epoch()
        spans.warn_of_rows_left_out(self._span, core_of(loader).row_order, call.share)
        sources.prepare(self._span.row_order)
        self._demand = Demand()
        self._waits_since: Callable[[int], float] | None = None

    def install(self) -> None:
        """Take the loader's place in the call."""
        call = self._call
        call.replace_dataset(self, self._on_error)
        if keras.config.backend() == "tensorflow":
            call.on_each_step(self._demand.begin_steps)
            self._waits_since = self._demand.waits_since
        elif keras.config.backend() == "jax":
            call.skip_device_put()
        if workers_of(self._loader).is_alone:  # `workers="auto"` times the requests
            call.replace_tf_dataset(self._in_bundles_if_small)

    @property
    def _loader(self) -> Loader:
        loader = self._reference()
        assert loader is not None  # the call of Keras holds it
        return loader

    @property
    def _job(self) -> EpochBatches:
        loader = self._loader if self._is_training else _ordered(self._loader)
        return EpochBatches(loader, self._span, is_for_keras=True)

    @property
    def num_batches(self) -> int:
        span = self._span
        if self._is_building and span.row_order.buckets:  # see `bucket_samples`
            return max(2, span.per_epoch)
        if self._loop:
            return span.length
        return span.per_epoch  # between epochs, Keras asks for the sake of its progress bar

    def __getitem__(self, step: int) -> Any:
        try:
            loop = self._loop
            batch = loop.take(step) if loop else self._probe(step)
            if loop and self._may_have_added_rows:
                self._require_no_added_rows(batch, step)
        except Exception as error:
            self._error = error
            raise
        if self._needs_only_inputs and isinstance(batch, tuple):
            return batch[:1]  # Keras would move the targets to the device too, and then drop them
        return batch

    def on_epoch_begin(self) -> None:
        if self._is_building:
            return
        loader = self._loader
        call = self._call
        if self._is_training:
            self._span = self._plan_epoch()
            self._is_first_epoch = False
            if self._span.length <= 0:  # resumed just after an epoch's last batch
                self._finish_training_span()
            loader.on_epoch_begin()
        span = self._span = self._plan_epoch()
        core_of(loader).sources.prepare(span.row_order)
        self._error = None
        is_final = self._is_training and (call.steps_per_epoch or 0) <= span.per_epoch
        call.set_epoch_length(span.length, is_final=is_final)
        if self._is_training:
            self._begin_training_span()
        self._demand.begin_epoch()
        self._loop = Loop(self._job, is_whole=True, run=self._run, waits_since=self._waits_since)
        note_stopwatch(loader, self._loop.stopwatch)

    def on_epoch_end(self) -> None:
        self._is_building = False
        self._shapes_to_show = []
        if not self._stop_reading():
            return
        if self._is_training:
            self._finish_training_span()
        elif self._has_scored_all_rows():
            next_epoch.finish_scoring(self._loader)

    def _require_no_added_rows(self, batch: Any, step: int) -> None:
        count = len(self._span.row_order.rows(*self._span.place(step)))
        if keras.tree.flatten(batch)[0].shape[0] > count:
            raise ValueError(
                "`preprocess` adds rows in training, so predictions on ordered(training=True) "
                "would not line up with the rows. Predict on ordered()."
            )

    def _has_scored_all_rows(self) -> bool:
        steps = self._call.steps_per_epoch or self._span.length
        return steps >= self._span.length and not is_resetting()

    def _begin_fit(self) -> None:
        loader = self._loader
        call = self._call
        sources = core_of(loader).sources
        if (validation := call.validation_loader()) is not None:  # its faults show before training
            classes.require_same_classes(sources, core_of(validation).sources)
            spans.scoring_span(_ordered(validation), call)
        seeds.begin_fit(loader)
        self._shard = processes.divide_among_ranks(loader, call.model)
        self._run = Run(sources, call.epochs, call.has_ended)
        call.at_end(self._run.close)

    def _plan_epoch(self) -> Span:
        loader = self._loader
        if not self._is_training:
            return spans.scoring_span(_ordered(loader), self._call)
        row_order = spans.training_order(loader, self._call, self._shard)
        self._has_own_order = row_order is core_of(loader).row_order
        return spans.plan_training(loader, row_order, self._call, is_first=self._is_first_epoch)

    def _begin_training_span(self) -> None:
        loader = self._loader
        span = self._span
        model = self._call.model
        core = core_of(loader)
        self._counter = FitCounter(span, self._call)
        origin = Origin.STATE if core.progress.origin is Origin.STATE else Origin.LOOP
        note_progress(loader, origin=origin, counter=self._counter)
        classes.note_trained_classes(model, core.sources)
        end = span.epochs_after(span.length)
        next_epoch.note_epoch_begun(model, core, span.epochs_after(0), end)

    def _finish_training_span(self) -> None:
        loader = self._loader
        span = self._span
        end = span.after(span.length)
        next_epoch.note_epoch_finished(self._call.model)
        for _ in range(end.epoch - span.start.epoch):
            next_epoch.finish_epoch(loader)
        note_progress(loader, origin=Origin.LOOP)
        row_order = span.row_order
        if self._has_own_order:  # which a callback may have changed meanwhile
            row_order = core_of(loader).row_order
        elif loader.epoch != span.start.epoch:
            row_order = state.order_at_top(row_order, loader.epoch)
        bookmark = Bookmark(row_order, Position(loader.epoch, end.batches))
        state.move_to(loader, bookmark, is_own_order=self._has_own_order)

    def _probe(self, step: int) -> Any:
        """A batch outside of an epoch: to learn the shapes, or to fill a buffer after an error."""
        job = self._job
        if job.span.row_order.buckets is None or not self._is_building:
            batch, _, _ = job(step)
        else:
            self._shapes_to_show = self._shapes_to_show or bucket_samples(job)
            batch = self._shapes_to_show[step % len(self._shapes_to_show)]
        self._bundle_sizes.add(bundle_size(batch, has_user_code=job.runs_user_code()))
        return batch

    def _in_bundles_if_small(self, dataset: Any, batches: Callable[[], Iterator[Any]]) -> Any:
        if min(self._bundle_sizes, default=1) == 1:
            return dataset
        return fed_in_bundles(dataset, batches, self._next_bundle_size)

    def _next_bundle_size(self) -> int:
        if self._loop is None:
            return 1  # outside of an epoch, Keras reads only to learn the shapes
        self._demand.begin_bundle()
        return min(self._bundle_sizes)

    def _stop_reading(self) -> bool:
        """Close the loop, and return whether there was one."""
        loop = self._loop
        self._loop = None
        if loop:
            loop.close()
        return loop is not None

    def _on_error(self, error: BaseException) -> None:
        if self._stop_reading() and self._counter:
            self._counter.stop(error)
        if self._run:
            self._run.close()
        own_error = self._error
        self._error = None
        if isinstance(own_error, waits.Interrupted) and isinstance(error, Exception):
            raise KeyboardInterrupt from None  # which TensorFlow has turned into another error
        if own_error is not None and type(error).__module__.startswith("tensorflow."):
            raise own_error from own_error.__cause__  # TensorFlow keeps only its text


def _ordered(loader: Loader) -> Loader:
    if core_of(loader).row_order.is_ordered:
        return loader
    ordered: Loader = loader.ordered()
    return ordered


def bucket_samples(job: EpochBatches) -> list[Any]:
    """Two batches that differ along every axis on which any two buckets do.

    TensorFlow fixes each size on which the first two batches that it sees agree.
    """
    row_order = job.span.row_order
    assert row_order.buckets is not None
    _, first_positions = np.unique(row_order.buckets.numbers, return_index=True)
    batches = [_batch_of(row, job) for row in take(row_order.members, first_positions).tolist()]
    leaves = zip(*map(keras.tree.flatten, batches), strict=True)
    smallest, largest = zip(*map(_extremes, leaves), strict=True)
    return [keras.tree.pack_sequence_as(batches[0], list(side)) for side in (smallest, largest)]


def _batch_of(row: int, job: EpochBatches) -> Any:
    """A batch that holds only this row, padded as its bucket is in the whole view."""
    row_order = job.span.row_order
    epoch = job.span.start.epoch
    chances = (member_rows(row_order.members, "bucket()") == row).astype(np.float64)
    only_this_row = row_order.replace(shards=(), steps=1).resampled(chances)
    span = Span(only_this_row, Position(epoch), length=1, per_epoch=1)
    batch, _, _ = EpochBatches(job.loader, span, is_for_keras=True)(0)
    return batch


def _extremes(arrays: tuple[Any, ...]) -> tuple[Any, Any]:
    """Arrays with the smallest and the largest length that any of these has along each axis."""
    if not isinstance(arrays[0], np.ndarray):
        return arrays[0], arrays[-1]
    shapes = np.array([array.shape for array in arrays])
    return np.resize(arrays[0], shapes.min(axis=0)), np.resize(arrays[0], shapes.max(axis=0))
