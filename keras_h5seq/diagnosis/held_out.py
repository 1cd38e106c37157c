"""Whether a split by position has left whole classes out of training."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from keras_h5seq.diagnosis import data_checks
from keras_h5seq.diagnosis.damage import Damage
from keras_h5seq.diagnosis.sample import take_sample
from keras_h5seq.names import listing
from keras_h5seq.rows import Array
from keras_h5seq.sequence.core import Loader, core_of, view_of


def classes_left_out(loader: Loader, name: str, classes: Array) -> Iterator[str]:
    """Compare the `classes` of a training view's target `name` with those of its validation."""
    core = core_of(loader)
    is_sorted = data_checks.is_sorted(classes) or np.ptp(classes) == 0
    if core.held_out is None or not is_sorted:
        return
    row_order = core.row_order.ordered().replace(members=core.held_out, shards=())
    validation = view_of(loader, row_order, is_training=False)
    held_out = take_sample(validation, Damage(core.sources, core.held_out)).arrays[name]
    if held_out.ndim == 2 and held_out.shape[1] > 1:  # one-hot
        held_out = held_out.argmax(axis=1)
    missing = np.setdiff1d(held_out[np.isfinite(held_out)].astype(np.int64), classes).tolist()
    if missing:
        yield (
            f"The labels in `{name}` are sorted, and the split held out neighbouring rows. So the "
            f"classes {listing(missing)} are in validation, but in none of the "
            f"{len(classes):,} training rows sampled. Split with stratify=True."
        )
