"""Choosing how a loop reads each stored array, from what a few batches ask of it. It has no I/O.

Costs are in bytes: those streamed or decoded, and for each request, those that could have been
streamed in its time.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
import mmap
from collections.abc import Sequence

import numpy as np

from keras_h5seq import machine
from keras_h5seq.cache.policy import is_costly
from keras_h5seq.io.range_reader import FileRanges
from keras_h5seq.prefetch.arrays import Selections
from keras_h5seq.prefetch.order import ReadOrder
from keras_h5seq.readers.source import Source

# What the window needs for each row beside its values: two table entries, and a key to sort by.
INDEX_BYTES = 24
# Data fits in memory if it leaves a tenth of what is free to the rest of the program.
_USABLE_MEMORY = 0.9
# A loop over a smaller share of an array's rows does not load the whole array.
_LEAST_SHARE = 1 / 4
# The window must be this many times cheaper, to pay for its memory and for sorting.
_LEAST_GAIN = 1.5
# The batches that are read in place during the window's first pass may cost this part of a pass.
# They share the disk with it: at a half, the first pass over 30 GB took about 10 s longer.
_LEAD_SHARE = 1 / 8


@dataclasses.dataclass(frozen=True)
class Workload:
    """The figures from which the policy chooses.

    Attributes:
        stored_bytes: The size of the array in its files, or in its copy.
        request_bytes: What the array's disk or server streams in the time of one more request.
        batch_rows: The array's rows in a batch.
        batch_requests: The places that a batch reads, neighbours counted as one.
        batches: How many batches it takes to go through the loader's rows once.
        batch_decoding: The bytes that a batch decodes, if chunks hold many rows.
        spread: The fraction of the array between the first and the last row in use.
        is_in_order: Whether each batch lies further on in the array than the one before.
        can_hold: Whether the array's rows are dense and read whole, as the window needs them.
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
    can_hold: bool = True

    @property
    def share(self) -> float:
        """The fraction of the array's rows that a pass of the loader reads."""
        return min(1, self.batch_rows * self.batches / self.num_rows)

    @property
    def batch_bytes(self) -> float:
        """The stored bytes under one batch, in whole pages."""
        stored_row_bytes = self.stored_bytes / self.num_rows
        return self.batch_rows * stored_row_bytes + self.batch_requests * mmap.PAGESIZE

    @property
    def touched_bytes(self) -> float:
        """The stored bytes under all batches."""
        return min(self.spread * self.stored_bytes, self.batch_bytes * self.batches)

    def pass_cost(self, batches: int) -> float:
        """The bytes that are streamed or decoded to read so many batches in file order."""
        whole = self.stored_bytes
        if self.batch_decoding:
            whole = self.num_rows * self.row_bytes
        cost = whole * self.spread
        if self.is_in_order:
            cost *= min(1, batches / self.batches)
        return cost


def workload_of(
    stored: Source, order: ReadOrder, samples: list[Selections], ranges: list[FileRanges]
) -> Workload:
    """The workload of `stored`, from the requests of a few batches and all of its byte ranges."""
    reader = stored.inputs[0]
    whole_rows = [[asked for asked in requests if not asked.size] for requests in samples]
    is_read_whole = any(whole_rows)
    if is_read_whole:  # any boxes beside the whole rows are read in place, whatever is chosen
        samples = [requests for requests in whole_rows if requests]
    batches = [np.sort(np.concatenate([asked.rows for asked in requests])) for requests in samples]
    band_steps = np.diff(batches[0] // reader.band)
    band_count = 1 + np.count_nonzero(band_steps)
    lowest = min(rows[0] for rows in batches)
    highest = max(rows[-1] for rows in batches)
    is_ascending = all(rows[-1] <= later[0] for rows, later in itertools.pairwise(batches))
    is_dense = reader.row_bytes > 0 and not reader.dtype.hasobject
    batch_decoding = 0.0
    if is_costly(reader):
        batch_decoding = int(band_count) * reader.cost
    stored_bytes = sum(sizes.sum().item() for _, _, sizes in ranges)
    return Workload(
        num_rows=stored.shape[0],
        row_bytes=reader.row_bytes,
        stored_bytes=stored_bytes,
        request_bytes=max(file.request_bytes for file in stored.files),
        batch_rows=_width([len(rows) for rows in batches]),
        batch_requests=1 + int(np.count_nonzero(band_steps > 1)),
        batches=order.per_pass,
        batch_decoding=batch_decoding,
        spread=(highest - lowest + 1) / stored.shape[0],
        is_remote=any(file.is_remote for file, _, _ in ranges),
        is_in_order=is_ascending and not order.is_random,
        can_hold=is_dense and is_read_whole and order.is_predictable,
    )


def _width(counts: list[int]) -> int:
    """The most rows that a batch is likely to have, from those of a few batches."""
    # The last batch may be short. If the others differ too, leave room for still wider ones.
    others = counts[:-1] or counts
    return max(counts) + 2 * (max(others) - min(others))


class Way(enum.Enum):
    IN_PLACE = "in place"
    PRELOADED = "in place, while all of it is loaded in file order"
    ANNOUNCED = "in place, asking for each batch's rows a little ahead"
    WINDOW = "through the shuffle window"


@dataclasses.dataclass(frozen=True)
class Room:
    """What the machine has, in bytes.

    Attributes:
        disk: For mirrors of remote files, their present size included.
        window: For a window over rows in any order.
        ordered_window: For a window over rows in stored order, which gains little from size.
    """

    free_memory: float
    disk: float
    window: int
    ordered_window: int


@dataclasses.dataclass
class ArrayChoice:
    """The way to read one array.

    Attributes:
        fits: Whether the part in use can stay in the page cache.
        unkept: The fraction of a remote array for which the disk has no room.
    """

    workload: Workload
    way: Way
    reason: str
    fits: bool
    unkept: float

    @property
    def cost_in_place(self) -> float:
        """The cost of reading one batch without the window."""
        workload = self.workload
        cost = max(workload.batch_decoding, workload.batch_bytes)
        if not self.fits:
            cost += workload.batch_requests * workload.request_bytes
        return cost


@dataclasses.dataclass(frozen=True)
class Decision:
    """A choice for each workload, in their order.

    Attributes:
        capacity: The batches that the window holds; 0 if there is none.
    """

    choices: list[ArrayChoice]
    capacity: int

    @property
    def held(self) -> list[ArrayChoice]:
        return [choice for choice in self.choices if choice.way is Way.WINDOW]

    @property
    def is_in_order(self) -> bool:
        return _are_in_order(self.held)

    @property
    def lead(self) -> int:
        """How many batches are read in place while the window is first filled."""
        pass_cost = sum(choice.workload.pass_cost(self.capacity) for choice in self.held)
        batch_cost = sum(choice.cost_in_place for choice in self.held)
        lead = int(_LEAD_SHARE * pass_cost / batch_cost)
        # A batch that would decode or fetch most of the data may as well wait for the pass.
        workloads = [choice.workload for choice in self.held]
        may_wait = any(workload.batch_decoding or workload.is_remote for workload in workloads)
        if may_wait:
            return lead
        return max(1, lead)

    @property
    def refetched_bytes(self) -> float:
        """What each later pass over the rows fetches again, having no room for it on disk."""
        total = 0.0
        for choice in self.choices:
            workload = choice.workload
            if choice.way is Way.WINDOW:
                batch_bytes = workload.pass_cost(self.capacity) / self.capacity
            else:
                batch_bytes = workload.batch_bytes
            total += choice.unkept * workload.batches * batch_bytes
        return total


def decide(workloads: Sequence[Workload], room: Room, batches_left: float = math.inf) -> Decision:
    """The smallest arrays get the page cache and the disk first. The window serves the rest."""
    choices = _share_out(workloads, room)
    candidates = [choice for choice in choices if _may_gain_from_window(choice)]
    candidates.sort(key=lambda choice: choice.workload.row_bytes)
    # Each array that gains nothing from the window leaves more of its memory to the others.
    while candidates:
        capacity = _capacity(candidates, room, batches_left)
        losers = [choice for choice in candidates if not _gains(choice, capacity)]
        if not losers:
            for choice in candidates:
                _move_to_window(choice, capacity)
            return Decision(choices, capacity)
        losers[-1].reason += ", but its rows lie too far apart for one pass to be quicker"
        candidates = [choice for choice in candidates if choice is not losers[-1]]
    return Decision(choices, 0)


def _share_out(workloads: Sequence[Workload], room: Room) -> list[ArrayChoice]:
    """The way for each array if there were no window."""
    memory_left = room.free_memory * _USABLE_MEMORY
    disk_left = room.disk
    choices: dict[int, ArrayChoice] = {}
    for number, workload in sorted(enumerate(workloads), key=lambda pair: pair[1].touched_bytes):
        choice = _choice_without_window(workload, memory_left, disk_left)
        choices[number] = choice
        if choice.fits:
            memory_left -= workload.touched_bytes
        if workload.is_remote:
            disk_left = max(0, disk_left - workload.touched_bytes)
    return [choices[number] for number in range(len(workloads))]


def _choice_without_window(workload: Workload, memory: float, disk: float) -> ArrayChoice:
    size = workload.touched_bytes
    in_use = f"the {machine.format_size(size)} in use"
    if workload.is_remote and size > disk:
        reason = f"{in_use} do not fit on disk"
        return ArrayChoice(workload, Way.ANNOUNCED, reason, fits=False, unkept=1 - disk / size)
    fits = size <= memory
    has_room_for_all = workload.is_remote or workload.stored_bytes <= memory
    if workload.share >= _LEAST_SHARE and has_room_for_all:
        way = Way.PRELOADED
    elif workload.is_remote or not fits:
        way = Way.ANNOUNCED
    else:
        way = Way.IN_PLACE
    if fits:
        reason = f"{in_use} fit in memory"
    else:
        reason = f"{in_use} do not fit in memory"
    return ArrayChoice(workload, way, reason, fits, unkept=0)


def _may_gain_from_window(choice: ArrayChoice) -> bool:
    return choice.workload.can_hold and (choice.workload.batch_decoding > 0 or not choice.fits)


def _are_in_order(choices: list[ArrayChoice]) -> bool:
    return all(choice.workload.is_in_order for choice in choices)


def _capacity(choices: list[ArrayChoice], room: Room, batches_left: float) -> int:
    """How many batches a window over these arrays holds. More than one pass saves nothing."""
    workloads = [choice.workload for choice in choices]
    budget = room.window
    if _are_in_order(choices):
        budget = room.ordered_window
    batch_bytes = sum(load.batch_rows * (load.row_bytes + INDEX_BYTES) for load in workloads)
    # One 64-bit integer holds both a row's number and its position in the window.
    most_positions = min(2**61 // load.num_rows // load.batch_rows for load in workloads)
    most_useful = max(2, workloads[0].batches)
    return int(min(budget // batch_bytes, most_positions, most_useful, batches_left))


def _gains(choice: ArrayChoice, capacity: int) -> bool:
    pass_cost = choice.workload.pass_cost(capacity)
    return capacity >= 2 and _LEAST_GAIN * pass_cost <= choice.cost_in_place * capacity


def _move_to_window(choice: ArrayChoice, capacity: int) -> None:
    cost_in_batches = choice.workload.pass_cost(capacity) / choice.cost_in_place
    choice.way = Way.WINDOW
    choice.reason += (
        f", and one pass serves {capacity * choice.workload.batch_rows:,} rows at the cost of "
        f"{cost_in_batches * choice.workload.batch_rows:,.0f} that are read in place"
    )
