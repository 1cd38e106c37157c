"""Choosing how a loop reads each stored array. It is arithmetic, with no I/O.

Costs are in bytes: those streamed or decoded, and for each request, those that could have been
streamed in its time.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence

from keras_h5seq import machine
from keras_h5seq.prefetch.workload import Workload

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
