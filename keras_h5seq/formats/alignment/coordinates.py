"""Putting the positions along each axis in the order of the first variable's coordinates."""

from __future__ import annotations

import numpy as np

from keras_h5seq.formats.alignment.axes import Alignment, AxisLabels, order_like, reordered
from keras_h5seq.formats.alignment.dimensions import coordinates, dimensions_of
from keras_h5seq.index.dataset import Dataset
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Rows

# Coordinates are the same if they differ by less than this part of the way to their neighbours.
_TOLERANCE = 0.05


def aligned(
    source: Source, dataset: Dataset, file: ScannedFile, alignment: Alignment, axes: list[int]
) -> Source:
    """`source`, with the coordinates along each axis in the order that the first variable has.

    `axes` holds the stored axis behind each axis of a sample of `source`. Other coordinates than
    the first variable's, as in tiles of another region, are joined as they are.
    """
    for axis, (name, digests, bounds) in enumerate(dimensions_of(dataset, file, alignment)):
        if digests is None:
            continue
        query = MetadataQuery.of(coordinates, dataset.key, axis)
        own = AxisLabels(digests, dataset.label, file, query, bounds)
        first_of_name = alignment.first_labels(name, own)
        if axis not in axes:
            continue
        position = axes.index(axis)
        # The first variable may have another name for this axis, such as "lat" for "latitude".
        first_at_position = alignment.first_labels(position, own)
        if first_at_position.digests == own.digests:
            continue
        order = _order_like(first_at_position, own)
        if order is None and first_of_name is own:
            alignment.require_unswapped(name, position, own)
        elif order is None and first_of_name.digests != own.digests:
            order = _order_like(first_of_name, own)
        if order is not None:
            source = reordered(source, 1 + position, order)
    return source


def _order_like(first: AxisLabels, own: AxisLabels) -> Rows | None:
    """Where each of the first's coordinates is among `own`; None if they are not the same set."""
    if first.digests.as_set == own.digests.as_set:
        return order_like(first, own)
    if first.bounds is None or own.bounds is None:
        return None
    lowest, highest = first.bounds
    if not np.allclose(own.bounds, first.bounds, rtol=0, atol=_TOLERANCE * (highest - lowest)):
        return None  # which spares reading the coordinates of most tiles
    theirs = np.array(first.values())
    ours = np.array(own.values())
    if len(theirs) != len(ours):
        return None
    their_order = theirs.argsort()
    our_order = ours.argsort()
    smallest_step = np.diff(theirs[their_order]).min(initial=np.inf)
    if np.abs(theirs[their_order] - ours[our_order]).max() >= _TOLERANCE * smallest_step:
        return None
    order: Rows = our_order[their_order.argsort()]
    return order
