"""How often each row is drawn: the arguments of `resample` and `mix`, and class weights."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.views.within import files_called
from keras_h5seq.names import as_text, listing
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.order.members import member_rows
from keras_h5seq.order.mixing import Mix
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.rows import Array, Rows, with_trailing_axes
from keras_h5seq.sequence.core import Loader, core_of, has_hooks, unsharded
from keras_h5seq.sequence.splits.labels import (
    are_masks,
    are_one_hot_masks,
    classes_of,
    classes_of_pixels,
)
from keras_h5seq.sequence.statistics import target_pieces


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
    distinct, totals = _class_totals(unsharded(loader), chances)
    is_drawn = totals > 0
    totals = totals[is_drawn]
    weights = totals.sum() / (len(totals) * totals)
    return dict(zip(distinct[is_drawn].tolist(), weights.tolist(), strict=True))


def _class_totals(loader: Loader, chances: Array | None) -> tuple[Array, Array]:
    """The classes, and how many rows or pixels each has, counted with their rows' chances."""
    pieces = target_pieces(loader)
    first = next(pieces)
    if not are_masks(first):
        classes = classes_of(loader.targets(), "class_weight()")
        if classes.dtype.kind not in "iu":
            raise TypeError(
                "class_weight() needs numbered classes, but `y` holds "
                f"{np.unique(classes)[:3].tolist()}. Number them with encode(), or in `preprocess`."
            )
        distinct, codes = np.unique(classes, return_inverse=True)
        return distinct, np.bincount(codes, chances)

    totals: collections.Counter[int] = collections.Counter()
    is_one_hot = are_one_hot_masks(first)
    real_shapes = _real_shapes_of_targets(loader)
    start = 0
    for masks in itertools.chain([first], pieces):
        classes = classes_of_pixels(masks, is_one_hot)
        rows = slice(start, start + len(classes))
        weights = np.ones(len(classes)) if chances is None else chances[rows]
        weights = np.broadcast_to(with_trailing_axes(weights, classes.ndim), classes.shape)
        if real_shapes is not None:
            weights = weights * _are_real(classes.shape, real_shapes[rows])
        distinct, codes = np.unique(classes, return_inverse=True)
        counts = np.bincount(codes.ravel(), weights.ravel())
        totals.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
        start = rows.stop
    labels = sorted(totals)
    return np.array(labels), np.array([totals[label] for label in labels])


def _real_shapes_of_targets(loader: Loader) -> Rows | None:
    """If `y` is padded and reaches the model as it is, the shape of each of the view's masks."""
    parts = core_of(loader).sources.parts
    if has_hooks(loader) or not isinstance(parts[1], Lazy) or not (unpadded := parts[1].unpadded()):
        return None
    shapes: Rows = unpadded.shapes()[loader.rows()]
    return shapes


def _are_real(shape: tuple[int, ...], real_shapes: Rows) -> Array:
    are_real = np.ones(shape, bool)
    for axis, positions in enumerate(np.indices(shape[1:], sparse=True)):
        are_real &= positions < with_trailing_axes(real_shapes[:, axis], len(shape))
    return are_real


def _as_chances(name: str, values: Array) -> Array:
    chances = values.astype(np.float64)
    if not (np.isfinite(chances).all() and chances.min() >= 0 and chances.max() > 0):
        raise ValueError(
            f"`{name}` must be finite, not negative and not all zero, but they range from "
            f"{chances.min()} to {chances.max()}."
        )
    return chances
