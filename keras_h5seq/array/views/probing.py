"""Finding out whether a function of whole samples leaves values where they are."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from keras_h5seq.rows import Array

# The slab that is changed is at most so thick, so that a shift by about half of that shows.
_THICKEST_SLAB = 32
# A function keeps places if this share of the change stays in the slab. A blur spreads the rest.
_SHARE_IN_PLACE = 0.7


def keeps_places(function: Callable[[Array], Array], batch: Array, axis: int) -> bool:
    """Whether changing a slab of `batch` along `axis` changes that part of the result.

    That is so for scaling, smoothing and resizing, and not for flipping, rolling or transposing.
    """
    if batch.dtype.kind not in "biufc":
        return False
    length = batch.shape[axis]
    start = length // 5
    stop = start + min(max(1, length // 5), _THICKEST_SLAB)
    slab = (slice(None),) * axis + (slice(start, stop),)
    changed = batch.copy()
    # The same values in another order leave a sample's mean and range as they are.
    shuffled = np.random.default_rng(0).permutation(batch[slab].ravel())
    changed[slab] = shuffled.reshape(batch[slab].shape)
    with np.errstate(all="ignore"):
        before = function(batch.copy())
        after = function(changed)
        if before.shape != after.shape or before.dtype.kind not in "biufc":
            return False
        change = np.abs(np.subtract(after, before, dtype=np.result_type(before, np.float32)))
    other_axes = tuple(other for other in range(change.ndim) if other != axis)
    profile = np.asarray(np.nansum(change, other_axes, np.float64))
    scale = len(profile) / length
    in_slab = profile[int(start * scale) : int(np.ceil(stop * scale))]
    return bool(in_slab.sum() >= _SHARE_IN_PLACE * profile.sum())
