"""Choosing among reading in place, a copy and the shuffle window. It is arithmetic, with no I/O.

Costs are in bytes: those streamed or decoded, and for each request, those that could have been
streamed in its time.
"""

from __future__ import annotations

import dataclasses
import enum
import mmap
from collections.abc import Sequence

from keras_h5seq import machine
from keras_h5seq.readers.source import Source

# A layout is costly if a shuffled row takes this many times its size to decode.
COSTLY = 4
# A larger copy waits until reads have wasted a fair part of what making it would take.
_SMALL_COPY, _FAIR_PART = 64 * 2**20, 1 / 8
# A loop of so few batches, or over a smaller share of an array's rows, is read row by row.
_FEW_BATCHES, _LEAST_SHARE = 3, 1 / 4
# The window must be this many times cheaper, to pay for its memory and for sorting.
_LEAST_GAIN = 1.5
# What the window needs for each row beside its values: two table entries, and a key to sort by.
INDEX_BYTES = 24


class Way(enum.Enum):
    IN_PLACE = "in place"
    PRELOADED = "in place, while all of it is loaded in file order"
    WINDOW = "through the shuffle window"


@dataclasses.dataclass(frozen=True)
class Workload:
    """What a loop asks of one stored array.

    Attributes:
        stored_bytes: The size of the array in its files, or in its copy.
        request_bytes: The cost of one more request to its disk or server.
        batch_rows: The array's rows in a batch.
        batch_requests: The places that a batch reads, neighbours counted as one.
        batch_decoding: The bytes that a batch decodes, if chunks hold many rows.
        spread: The fraction of the array between the first and the last row in use.
        batches: How many batches it takes to go through the loader's rows once.
        is_in_order: Whether each batch lies further on in the array than the one before.
        is_cached: Whether a few probes found the array in the page cache.
        can_hold: Whether its rows are dense and read whole, as the window needs them.
    """

    num_rows: int
    row_bytes: int
    stored_bytes: int
    request_bytes: int
    batch_rows: int
    batch_requests: int
    batches: int
    batch_decoding: float = 0
    spread: float = 1
    is_remote: bool = False
    is_in_order: bool = False
    is_cached: bool = False
    can_hold: bool = True

    @property
    def share(self) -> float:
        return min(1, self.batch_rows * self.batches / self.num_rows)

    @property
    def batch_bytes(self) -> float:
        """The stored bytes under one batch, in whole pages."""
        return (
            self.batch_rows * self.stored_bytes / self.num_rows
            + self.batch_requests * mmap.PAGESIZE
        )

    @property
    def touched_bytes(self) -> float:
        """The stored bytes under all batches."""
        return min(self.spread * self.stored_bytes, self.batch_bytes * self.batches)


@dataclasses.dataclass(frozen=True)
class Room:
    """What the machine has. `disk` is for mirrors of remote files, their present size included."""

    free_memory: float
    disk: float
    budget: int


@dataclasses.dataclass(frozen=True)
class Decision:
    """A way and a reason for each workload.

    Attributes:
        capacity: The batches that the window holds.
        lead: The first batches, which are read in place while the window is first filled.
        refetched_bytes: What each later epoch fetches again, having no room for it on disk.
    """

    ways: list[Way]
    reasons: list[str]
    capacity: int
    lead: int
    refetched_bytes: float


def is_costly(source: Source) -> bool:
    return source.waste >= COSTLY and not source.dtype.hasobject


def has_earned_copy(nbytes: int, wasted: float) -> bool:
    """Whether reads that decode `wasted` bytes justify a decoded copy of `nbytes`."""
    return wasted >= (nbytes - _SMALL_COPY) * _FAIR_PART


def most_cached_bytes() -> int:
    """Rows that are cheap to decode are kept only as far as the page cache could hold them."""
    return int(machine.memory_limit() / 2)


def batches_before_prefetching(costly: Sequence[Source], batch_size: int) -> int:
    """How many batches are read before anything is prepared for the rest."""
    counts = (_FAIR_PART * each.shape[0] / (each.waste * batch_size) for each in costly)
    return int(min(counts, default=_FEW_BATCHES))


def decide(workloads: Sequence[Workload], room: Room) -> Decision:
    """The smallest arrays get the page cache and the disk first. The window serves the rest."""
    ways, reasons = [Way.IN_PLACE] * len(workloads), [""] * len(workloads)
    memory, disk = room.free_memory, room.disk
    # For the arrays that do not fit: the cost of a batch read in place, and the part not on disk.
    costs, unkept = dict[int, float](), [0.0] * len(workloads)
    for n, load in sorted(enumerate(workloads), key=lambda pair: pair[1].touched_bytes):
        size = load.touched_bytes
        if load.is_remote:
            unkept[n], disk = max(0, 1 - disk / max(1, size)), max(0, disk - size)
        fits = not unkept[n] and size <= memory / (1 if load.is_cached else 2)
        memory -= size * fits
        text = f"the {machine.format_size(size)} in use {'fit' if fits else 'do not fit'}"
        reasons[n] = f"{text} {'on disk' if unkept[n] else 'in memory'}"
        is_worth_loading = load.share >= _LEAST_SHARE and not (load.is_cached or unkept[n])
        if is_worth_loading and (
            load.is_remote or (fits and load.stored_bytes <= memory / 2 + size)
        ):
            ways[n] = Way.PRELOADED
        if load.can_hold and (load.batch_decoding or not fits):
            requests = 0 if fits else load.batch_requests * load.request_bytes
            costs[n] = requests + max(load.batch_decoding, load.batch_bytes)

    # Each array that gains nothing from the window leaves more of the budget to the others.
    capacity = 0
    passes = dict[int, float]()
    held = sorted(costs, key=lambda n: workloads[n].row_bytes)
    while held:
        capacity = _capacity([workloads[n] for n in held], room.budget)
        passes = {n: _pass_cost(workloads[n], capacity) for n in held}
        losers = [n for n in held if capacity < 2 or _LEAST_GAIN * passes[n] > costs[n] * capacity]
        if not losers:
            break
        held.remove(losers[-1])
        reasons[losers[-1]] += ", but its rows lie too far apart for one pass to be quicker"
    for n in held:
        ways[n] = Way.WINDOW
        reasons[n] += f", and one pass serves {capacity:,} batches at a cost of "
        reasons[n] += f"{passes[n] / costs[n]:,.0f}"
    lead = sum(passes[n] for n in held) / sum(costs[n] for n in held) / 2 if held else 0
    # Only where one batch decodes nearly every chunk anyway does the first wait for a pass.
    lead = max(lead, not any(workloads[n].batch_decoding for n in held))
    refetched = sum(
        part * load.batches * (passes[n] / capacity if n in held else load.batch_bytes)
        for n, (load, part) in enumerate(zip(workloads, unkept, strict=True))
    )
    return Decision(ways, reasons, capacity if held else 0, int(lead), refetched)


def _capacity(workloads: Sequence[Workload], budget: int) -> int:
    """A loop in stored order gains nothing from a large window, and may run beside training."""
    budget //= 8 if all(load.is_in_order for load in workloads) else 1
    count = budget // sum(load.batch_rows * (load.row_bytes + INDEX_BYTES) for load in workloads)
    # A slot's number takes 31 bits, and a sort key has both a row's number and its position.
    limits = (min(2**31, 2**61 // load.num_rows) // load.batch_rows for load in workloads)
    return min(count, *limits, max(2, workloads[0].batches))


def _pass_cost(load: Workload, batches: int) -> float:
    """The cost of reading the rows of so many batches in file order."""
    whole = load.num_rows * load.row_bytes if load.batch_decoding else load.stored_bytes
    return whole * load.spread * (min(1, batches / load.batches) if load.is_in_order else 1)
