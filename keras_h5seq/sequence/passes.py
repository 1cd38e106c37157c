"""A whole pass through a subclass's own code, in longer batches where they give the same rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_h5seq.sequence import nests
from keras_h5seq.sequence.batches import Batch
from keras_h5seq.sequence.core import Loader, core_of, view_of

# The user's code may need many times a batch's memory, or even its square.
_MOST_ROWS = 2**13
_MOST_BYTES = 2**20
# A long batch is checked against a short one, which must cost little beside it.
_LEAST_BATCHES_JOINED = 8
# The rows of the first long batch are made twice, and those of the last in short batches.
_LEAST_LONG_BATCHES = 16


def pieces_of(view: Loader, part_of: Callable[[Batch], Any]) -> Iterator[Any]:
    """One part of each batch of an ordered view. A piece may hold the rows of many batches.

    The user's code may depend on the size of a batch, on its index or on `rng`. So each long batch
    must end in the rows of the view's own batch there. From the first that does not, or that
    raises, the pass goes on in the view's own batches.
    """
    first = view[0]
    joined = _batches_to_join(view, first)
    yield part_of(first)
    # The first long batch is checked in full, and only after the short ones have been made.
    opening = []
    for index in range(1, joined):
        part = part_of(view[index])
        opening.append(nests.mapped(np.array, part))
        yield part
    done = joined
    if joined > 1:
        row_order = core_of(view).row_order
        long_view = view_of(view, row_order.replace(batch_size=joined * row_order.batch_size))
        is_sound = _long_part(long_view, 0, part_of, opening) is not None
        while is_sound and done + joined < len(view):
            ending = nests.mapped(np.array, part_of(view[done + joined - 1]))
            part = _long_part(long_view, done // joined, part_of, [ending])
            if is_sound := part is not None:
                done += joined
                yield part
    for index in range(done, len(view)):
        yield part_of(view[index])


def _batches_to_join(view: Loader, batch: Batch) -> int:
    core = core_of(view)
    row_order = core.row_order
    if core.sources.has_ragged or len(view) != row_order.num_batches:
        return 1
    made_bytes = sum(np.asarray(leaf).nbytes for _, leaf in nests.batch_leaves(batch))
    batch_bytes = max(1, made_bytes, row_order.batch_size * core.sources.row_bytes)
    count = min(_MOST_ROWS // row_order.batch_size, _MOST_BYTES // batch_bytes)
    count = min(count, len(view) // _LEAST_LONG_BATCHES)
    return count if count >= _LEAST_BATCHES_JOINED else 1


def _long_part(
    long_view: Loader, index: int, part_of: Callable[[Batch], Any], endings: list[Any]
) -> Any:
    """The part of a long batch, if its last rows are those of `endings`; otherwise None."""
    size = core_of(long_view).row_order.batch_size
    try:
        part = part_of(long_view[index])
        for whole, *ends in zip(*map(_arrays_in, [part, *endings]), strict=True):
            expected = np.concatenate(ends)
            actual = whole[size - len(expected) :]
            has_same_form = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if not has_same_form or actual.tobytes() != expected.tobytes():
                return None
    except Exception:  # a fault in the data comes again with the short batch that holds it
        return None
    return part


def _arrays_in(part: Any) -> list[Any]:
    return [leaf for _, leaf in nests.leaves(part, "")]
