"""When a copy is worth making, and how large it may be."""

from __future__ import annotations

from keras_h5seq import machine
from keras_h5seq.readers.source import Source

# A layout is costly if a shuffled row takes this many times its size to decode.
COSTLY = 4
# A shuffled loop is likely to go on, so it gets its copy once it has wasted this part of the size.
_FAIR_PART = 1 / 8


def is_costly(source: Source) -> bool:
    return source.waste >= COSTLY and not source.dtype.hasobject


def has_earned_copy(nbytes: int, wasted: float) -> bool:
    """Whether reads that decode `wasted` bytes take as long as a decoded copy of `nbytes` would."""
    return wasted >= nbytes


def batches_to_earn_copy(source: Source, batch_size: int) -> int:
    """How many shuffled batches decode a fair part of what a copy of `source` would take."""
    return int(_FAIR_PART * source.shape[0] / (source.waste * batch_size))


def most_cached_bytes() -> int:
    """Rows that are cheap to decode are kept only as far as the page cache could hold them."""
    return int(machine.memory_limit() / 2)
