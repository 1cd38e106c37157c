"""The batches from which Keras learns the shapes of a bucketed loader."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from keras_h5seq.order.members import listed, take
from keras_h5seq.order.span import Position, Span
from keras_h5seq.sequence.core import view_of
from keras_h5seq.sequence.serving import Steps


def bucket_samples(steps: Steps) -> list[Any]:
    """Two batches that differ along every axis on which any two buckets do.

    TensorFlow fixes each size on which the first two batches that it sees agree.
    """
    plan, epoch = steps.span.plan, steps.span.start.epoch
    assert plan.buckets is not None
    firsts = take(plan.members, np.unique(plan.buckets.numbers, return_index=True)[1])
    samples = []
    for row in firsts.tolist():
        # Always this row, but padded as its bucket is in the whole view.
        chances = (listed(plan.members, "bucket()") == row).astype(np.float64)
        only = plan.but(shards=(), steps=1).resampled(chances)
        samples.append(
            Steps(view_of(steps.loader, only, epoch), Span(only, Position(epoch), 1, 1), True)(0)
        )
    leaves = zip(*map(keras.tree.flatten, samples), strict=True)
    chosen = list(map(_extremes, leaves))
    return [
        keras.tree.pack_sequence_as(samples[0], list(side)) for side in zip(*chosen, strict=True)
    ]


def _extremes(arrays: tuple[Any, ...]) -> tuple[Any, Any]:
    if not isinstance(arrays[0], np.ndarray):
        return arrays[0], arrays[-1]
    shapes = np.array([each.shape for each in arrays])
    return np.resize(arrays[0], shapes.min(axis=0)), np.resize(arrays[0], shapes.max(axis=0))
