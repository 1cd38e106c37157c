"""The batches from which Keras learns the shapes of a bucketed loader."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from keras_h5seq.order.members import member_rows, take
from keras_h5seq.order.span import Position, Span
from keras_h5seq.sequence.core import view_of
from keras_h5seq.sequence.serving import Steps


def bucket_samples(steps: Steps) -> list[Any]:
    """Two batches that differ along every axis on which any two buckets do.

    TensorFlow fixes each size on which the first two batches that it sees agree.
    """
    row_order = steps.span.row_order
    assert row_order.buckets is not None
    _, first_positions = np.unique(row_order.buckets.numbers, return_index=True)
    batches = [_batch_of(row, steps) for row in take(row_order.members, first_positions).tolist()]
    leaves = zip(*map(keras.tree.flatten, batches), strict=True)
    smallest, largest = zip(*map(_extremes, leaves), strict=True)
    return [keras.tree.pack_sequence_as(batches[0], list(side)) for side in (smallest, largest)]


def _batch_of(row: int, steps: Steps) -> Any:
    """A batch that holds only this row, padded as its bucket is in the whole view."""
    row_order = steps.span.row_order
    epoch = steps.span.start.epoch
    chances = (member_rows(row_order.members, "bucket()") == row).astype(np.float64)
    only_this_row = row_order.replace(shards=(), steps=1).resampled(chances)
    span = Span(only_this_row, Position(epoch), length=1, per_epoch=1)
    return Steps(view_of(steps.loader, only_this_row, epoch), span, is_for_keras=True).batch(0)


def _extremes(arrays: tuple[Any, ...]) -> tuple[Any, Any]:
    """Arrays with the smallest and the largest length that any of these has along each axis."""
    if not isinstance(arrays[0], np.ndarray):
        return arrays[0], arrays[-1]
    shapes = np.array([array.shape for array in arrays])
    return np.resize(arrays[0], shapes.min(axis=0)), np.resize(arrays[0], shapes.max(axis=0))
