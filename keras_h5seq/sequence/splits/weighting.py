"""How often each row is drawn: the arguments of `resample` and `mix`, and class weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.views.within import files_called
from keras_h5seq.names import as_text, listing
from keras_h5seq.order.members import listed
from keras_h5seq.order.mixing import Mix
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.rows import Array
from keras_h5seq.sequence.core import core_of, view_of
from keras_h5seq.sequence.splits.labels import classes_of

if TYPE_CHECKING:
    from keras_h5seq.sequence.h5sequence import H5Sequence


def resampled(loader: H5Sequence, weights: Any) -> RowOrder:
    plan = core_of(loader).plan
    if isinstance(weights, str):
        if weights != "balanced":
            raise ValueError(f"`weights` must be 'balanced' or one per row, but got {weights!r}.")
        # A shard's own part of the rows may lack classes, so every shard draws from all.
        classes = classes_of(_unsharded(loader).targets(), "resample('balanced')")
        _, codes, counts = np.unique(classes, return_inverse=True, return_counts=True)
        weights = (len(classes) / (len(counts) * counts))[codes]
    is_for_all = np.shape(weights)[:1] == (len(plan.members),)
    count = len(plan.members if is_for_all else plan.partition)
    return plan.resampled(_checked("weights", arguments.one_per_row("weights", weights, count)))


def mixed(loader: H5Sequence, by: Any, shares: Any, together: int) -> RowOrder:
    plan, sources = core_of(loader).plan, core_of(loader).sources
    if plan.bucketing:
        raise ValueError("mix() and bucket() each decide what a batch holds. Use one of the two.")
    if not isinstance(shares, Mapping) and not (isinstance(shares, str) and shares == "balanced"):
        raise ValueError(
            f"`shares` must be 'balanced' or a dict from label to share, but got {shares!r:.80}."
        )
    given = {as_text(k): v for k, v in shares.items()} if isinstance(shares, Mapping) else None
    if isinstance(by, str):
        catalog, numbers = sources.origins(listed(plan.members, "mix()"), "by", by)
        names = [file.path for file in catalog.files] if by == "file" else catalog.keys
        if given and by == "file":
            given = dict(
                zip(
                    (names[n] for n in files_called(list(given), catalog)),
                    given.values(),
                    strict=True,
                )
            )
        elif given:
            given = {str(key).strip("/"): share for key, share in given.items()}
        values = np.array(names, object)[numbers] if given else numbers
    else:
        values = np.asarray(by)
        values = (
            classes_of(values, "`by`") if values.ndim > 1 and values.size > len(values) else values
        )
    codes = arguments.codes_of("by", values, len(plan.members))
    labels = list(map(as_text, values.ravel()[np.unique(codes, return_index=True)[1]]))
    if given is not None and set(given) != set(labels):
        raise ValueError(
            f"`shares` must give each label of this view its share, which may be 0. It lacks "
            f"{listing([e for e in labels if e not in given]) or 'none'}, and no row has "
            f"{listing(list(set(given) - set(labels))) or 'any other'}."
        )
    weights = (
        np.ones(len(labels))
        if given is None
        else _checked("shares", np.array([given[e] for e in labels]))
    )
    return plan.but(mix=Mix(codes, weights, together), draw=None, is_ordered=False)


def class_weight(loader: H5Sequence) -> dict[int, float]:
    """Under `resample` and `mix`, for the classes as they are drawn."""
    chances = core_of(loader).plan.chances()
    classes = classes_of(
        (loader if chances is None else _unsharded(loader)).targets(), "class_weight()"
    )
    if classes.dtype.kind not in "iu":
        raise TypeError(
            "class_weight() needs numbered classes, but `y` holds "
            f"{np.unique(classes)[:3].tolist()}. Number them with encode(), or in `preprocess`."
        )
    distinct, codes = np.unique(classes, return_inverse=True)
    totals = np.bincount(codes, chances)
    distinct, totals = distinct[totals > 0], totals[totals > 0]
    return dict(
        zip(distinct.tolist(), (totals.sum() / (len(totals) * totals)).tolist(), strict=True)
    )


def _unsharded(loader: H5Sequence) -> H5Sequence:
    return view_of(loader, core_of(loader).plan.but(shards=()))


def _checked(name: str, values: Array) -> Array:
    chances = values.astype(np.float64)
    if not (np.isfinite(chances).all() and chances.min() >= 0 and chances.max() > 0):
        raise ValueError(
            f"`{name}` must be finite, not negative and not all zero, but they range from "
            f"{chances.min()} to {chances.max()}."
        )
    return chances
