"""A whole pass over a view, in longer batches than its own where they give the same rows."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from keras_h5seq.sequence import loops, nests
from keras_h5seq.sequence.batches import Batch
from keras_h5seq.sequence.core import Loader, core_of, has_hooks, view_of, workers_of

# The user's code may need many times a batch's memory, or even its square.
_MOST_ROWS = 2**13
_MOST_BYTES = 2**20
# A long batch is checked against a short one, which must cost little beside it.
_LEAST_BATCHES_JOINED = 8
# The rows of the first long batch are made twice, and those of the last in short batches.
_LEAST_LONG_BATCHES = 16


def inputs_of(view: Loader) -> Iterator[Any]:
    """`x` of an ordered view, as the model gets it, a piece at a time."""
    if has_hooks(view) and workers_of(view).is_alone:
        return pieces_of(view, _inputs_in)
    if not has_hooks(view):
        view = _joined(view, _batches_in_a_long_one(view, view[0]))
    return map(_inputs_in, loops.one_pass(view))


def pieces_of(view: Loader, part_of: Callable[[Batch], Any]) -> Iterator[Any]:
    """One part of each batch of an ordered view. A piece may hold the rows of many batches.

    The user's code may depend on the size of a batch, on its index or on `rng`. So each long batch
    must end in the rows of the view's own batch there. From the first that does not, or that
    raises, the pass goes on in the view's own batches.
    """
    first = view[0]
    count = min(_batches_in_a_long_one(view, first), len(view) // _LEAST_LONG_BATCHES)
    yield part_of(first)
    done = 1
    if count >= _LEAST_BATCHES_JOINED:
        done = yield from _pieces_while_alike(view, count, part_of)
    for index in range(done, len(view)):
        yield part_of(view[index])


def _pieces_while_alike(
    view: Loader, count: int, part_of: Callable[[Batch], Any]
) -> Generator[Any, None, int]:
    """The pieces from batch 1 on, `count` batches to a long one. Returns the next batch's index."""
    # The first long batch is only checked, against short ones that are made before it.
    opening = []
    for index in range(1, count):
        part = part_of(view[index])
        opening.append(nests.mapped(np.array, part))
        yield part
    long_view = _joined(view, count)
    if _long_part(long_view, 0, part_of, opening) is None:
        return count

    done = count
    while done + count < len(view):
        ending = nests.mapped(np.array, part_of(view[done + count - 1]))
        part = _long_part(long_view, done // count, part_of, [ending])
        if part is None:
            break
        yield part
        done += count
    return done


def _inputs_in(batch: Any) -> Any:
    """A subclass's `__getitem__` may return the inputs alone, as Keras allows."""
    return batch[0] if isinstance(batch, tuple | list) else batch


def _joined(view: Loader, count: int) -> Loader:
    """The view whose batches are each so many of this one's."""
    row_order = core_of(view).row_order
    return view_of(view, row_order.replace(batch_size=count * row_order.batch_size))


def _batches_in_a_long_one(view: Loader, batch: Batch) -> int:
    core = core_of(view)
    row_order = core.row_order
    if core.sources.has_ragged or row_order.drop_remainder or len(view) != row_order.num_batches:
        return 1
    made_bytes = sum(np.asarray(leaf).nbytes for leaf in _arrays_in(batch))
    batch_bytes = max(1, made_bytes, row_order.batch_size * core.sources.row_bytes)
    return max(1, min(_MOST_ROWS // row_order.batch_size, _MOST_BYTES // batch_bytes))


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
