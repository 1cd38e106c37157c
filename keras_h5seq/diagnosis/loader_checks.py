"""What can be wrong with how a loader makes its rows. Each check yields a message a problem."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from keras_h5seq.array.views.windows import Windows
from keras_h5seq.diagnosis import data_checks
from keras_h5seq.diagnosis.sample import Sample, numeric_arrays
from keras_h5seq.names import counted
from keras_h5seq.readers.source import descendants
from keras_h5seq.rows import Array
from keras_h5seq.sequence.core import Loader, core_of, has_hooks, view_of

_ROWS_COMPARED = 256
# Noise, crops and changes of brightness stay within these: a factor of the deviation, and a shift
# of the mean in deviations.
_LARGEST_FACTOR = 3
_LARGEST_SHIFT = 1.5


def jumps_in_time(loader: Loader) -> Iterator[str]:
    sources = core_of(loader).sources
    views = descendants(sources.lazies, sources.stored)
    for windows in (view for view in views if isinstance(view, Windows)):
        jumps = windows.crossed_jumps()
        if len(jumps):
            yield (
                f"Windows run across {counted(len(jumps), 'jump')} in the time coordinate, first "
                f"at {windows.base.locate(int(jumps[0]))}, so their steps do not follow on. Pass "
                "windows() `groups` that change at each jump."
            )
            return


def scaling_only_in_training(loader: Loader, sample: Sample) -> Iterator[str]:
    """Compare the same rows as `fit` gets them, and as `evaluate` and `predict` do."""
    if not has_hooks(loader):
        return
    rows = sample.rows[:: 1 + len(sample.rows) // _ROWS_COMPARED]
    row_order = core_of(loader).row_order.ordered().replace(members=rows, shards=())
    moments = []
    for is_training in (True, False):
        view = view_of(loader, row_order, is_training=is_training)
        moments.append(
            _moments_of([numeric_arrays(view[index]) for index in range(len(row_order))])
        )
    in_training, in_scoring = moments
    for name in sorted(in_training.keys() & in_scoring.keys()):
        mean, deviation = in_training[name]
        other_mean, other_deviation = in_scoring[name]
        smaller, larger = sorted([deviation, other_deviation])
        is_shifted = abs(mean - other_mean) > _LARGEST_SHIFT * larger
        if smaller > 0 and (larger > _LARGEST_FACTOR * smaller or is_shifted):
            yield (
                f"`{name}` has the mean {mean:.4g} and the deviation {deviation:.4g} in training, "
                f"but {other_mean:.4g} and {other_deviation:.4g} under evaluate() and predict(). "
                "In `preprocess`, move the scaling out of `if training`."
            )


def _moments_of(batches: list[dict[str, Array]]) -> dict[str, tuple[float, float]]:
    """The mean and the deviation of each input and target."""
    moments = {}
    for name in batches[0]:
        if not name.startswith("sample_weight"):
            values = np.concatenate([data_checks.finite(batch[name]).ravel() for batch in batches])
            moments[name] = (values.mean(dtype=float), values.std(dtype=float))
    return moments
