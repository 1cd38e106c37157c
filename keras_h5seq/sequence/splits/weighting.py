"""How often each row is drawn: the arguments of `resample` and `mix`, and class weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.views.within import files_called
from keras_h5seq.names import as_text, listing
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.order.members import member_rows
from keras_h5seq.order.mixing import Mix
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.rows import Array, Rows
from keras_h5seq.sequence.core import Loader, core_of, unsharded
from keras_h5seq.sequence.splits.labels import classes_of


def resampled(loader: Loader, weights: Any) -> RowOrder:
    """The row order of `loader.resample(weights)`."""
    row_order = core_of(loader).row_order
    if isinstance(weights, str):
        if weights != "balanced":
            raise ValueError(f"`weights` must be 'balanced' or one per row, but got {weights!r}.")
        # A shard's own part of the rows may lack classes, so every shard draws from all.
        classes = classes_of(unsharded(loader).targets(), "resample('balanced')")
        _, codes, counts = np.unique(classes, return_inverse=True, return_counts=True)
        weights = (len(classes) / (len(counts) * counts))[codes]
    count = len(row_order.members)
    if np.shape(weights)[:1] != (count,):  # then they are for a shard's own rows
        count = len(row_order.partition)
    return row_order.resampled(
        _as_chances("weights", arguments.one_per_row("weights", weights, count))
    )


def mixed(loader: Loader, by: Any, shares: Any, together: int) -> RowOrder:
    """The row order of `loader.mix(by, shares, together=together)`."""
    row_order = core_of(loader).row_order
    if row_order.bucketing:
        raise ValueError("mix() and bucket() each decide what a batch holds. Use one of the two.")
    if isinstance(shares, Mapping):
        share_of = {as_text(label): share for label, share in shares.items()}
    elif isinstance(shares, str) and shares == "balanced":
        share_of = None
    else:
        raise ValueError(
            f"`shares` must be 'balanced' or a dict from label to share, but got {shares!r:.80}."
        )
    if isinstance(by, str):
        catalog, labels = core_of(loader).sources.origins(
            member_rows(row_order.members, "mix()"), "by", by
        )
        if share_of:
            labels, share_of = _by_full_names(by, catalog, labels, share_of)
    else:
        labels = np.asarray(by)
        if labels.ndim > 1 and labels.size > len(labels):  # one-hot
            labels = classes_of(labels, "`by`")
    codes = arguments.codes_of("by", labels, len(row_order.members))
    _, first_rows = np.unique(codes, return_index=True)
    distinct = list(map(as_text, labels.ravel()[first_rows]))
    mix = Mix(codes, _shares_in_order(distinct, share_of), together)
    return row_order.replace(mix=mix, draw=None, is_ordered=False)


def _by_full_names(
    kind: str, catalog: Catalog, numbers: Rows, share_of: dict[Any, Any]
) -> tuple[Array, dict[Any, Any]]:
    """The name of each row's file or dataset, and the shares by those same names."""
    if kind == "file":
        names = [file.path for file in catalog.files]
        given_names = [names[number] for number in files_called(list(share_of), catalog)]
    else:
        names = catalog.keys
        given_names = [str(key).strip("/") for key in share_of]
    return np.array(names, object)[numbers], dict(zip(given_names, share_of.values(), strict=True))


def _shares_in_order(labels: list[Any], share_of: dict[Any, Any] | None) -> Array:
    if share_of is None:
        return np.ones(len(labels))
    lacking = [label for label in labels if label not in share_of]
    unknown = list(set(share_of) - set(labels))
    if lacking or unknown:
        raise ValueError(
            f"`shares` must give each label of this view its share, which may be 0. It lacks "
            f"{listing(lacking) or 'none'}, and no row has {listing(unknown) or 'any other'}."
        )
    return _as_chances("shares", np.array([share_of[label] for label in labels]))


def class_weight(loader: Loader) -> dict[int, float]:
    """The weights that even out the classes; under `resample` and `mix`, as they are drawn."""
    chances = core_of(loader).row_order.chances()
    classes = classes_of(unsharded(loader).targets(), "class_weight()")
    if classes.dtype.kind not in "iu":
        raise TypeError(
            "class_weight() needs numbered classes, but `y` holds "
            f"{np.unique(classes)[:3].tolist()}. Number them with encode(), or in `preprocess`."
        )
    distinct, codes = np.unique(classes, return_inverse=True)
    totals = np.bincount(codes, chances)
    is_drawn = totals > 0
    totals = totals[is_drawn]
    weights = totals.sum() / (len(totals) * totals)
    return dict(zip(distinct[is_drawn].tolist(), weights.tolist(), strict=True))


def _as_chances(name: str, values: Array) -> Array:
    chances = values.astype(np.float64)
    if not (np.isfinite(chances).all() and chances.min() >= 0 and chances.max() > 0):
        raise ValueError(
            f"`{name}` must be finite, not negative and not all zero, but they range from "
            f"{chances.min()} to {chances.max()}."
        )
    return chances
