"""Making the `Prefetch` for a loop, from what the policy decides."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import logging
import weakref
from collections.abc import Callable

from keras_h5seq import machine, notify, system
from keras_h5seq.io import pages
from keras_h5seq.io.file import File
from keras_h5seq.io.mirrored import room_for_mirrors
from keras_h5seq.io.range_reader import FileRanges
from keras_h5seq.prefetch import budget, policy
from keras_h5seq.prefetch.arrays import LoaderArrays
from keras_h5seq.prefetch.groups import BatchGroups, can_read_early, group_size
from keras_h5seq.prefetch.order import Grouping, ReadOrder
from keras_h5seq.prefetch.policy import ArrayChoice, Decision, Way, workload_of
from keras_h5seq.prefetch.prefetch import Announcer, Prefetch, RowPrefetch
from keras_h5seq.prefetch.preload import Preload, was_just_loaded
from keras_h5seq.prefetch.slots import HeldArray, WindowMemory
from keras_h5seq.prefetch.window import Reloader, Schedule, ShuffleWindow
from keras_h5seq.readers.source import Source

_open_prefetches: weakref.WeakKeyDictionary[Prefetch, LoaderArrays] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class ArraySurvey:
    """Where each stored array lies, and how the policy would have a loop read it."""

    schedule: Schedule
    ranges: dict[Source, list[FileRanges]]
    decision: Decision
    total_budget: int

    @property
    def choices(self) -> dict[Source, ArrayChoice]:
        return dict(zip(self.ranges, self.decision.choices, strict=True))


def prefetch_for(
    arrays: LoaderArrays,
    schedule: Schedule,
    floatx: str | None,
    *,
    may_group: bool,
    may_fork: bool = False,
) -> Prefetch:
    """A prefetch that has not been started yet.

    Args:
        floatx: The type in which the floats of such batches as it reads may come, if any.
        may_group: Whether batches may be read several at a time, or ahead of the loop.
        may_fork: Whether worker processes may turn out to make the batches. They can be served
            from a window of single batches, but not from one of groups.
    """
    prefetch: Prefetch = RowPrefetch(schedule.order)
    if arrays.labels and not system.is_worker():
        may_group = may_group and schedule.order.is_predictable
        with contextlib.suppress(OSError):  # the batch that needs the data at fault reports it
            prefetch = _build_prefetch(arrays, schedule, floatx, may_group, may_fork)
    _open_prefetches[prefetch] = arrays
    return prefetch


@atexit.register  # Python closes an unfinished loop only after it has cleared the names needed
def close_prefetches(arrays: LoaderArrays | None = None) -> None:
    """End the reading ahead of these arrays, or of all. A loop that goes on begins anew."""
    for reference in _open_prefetches.keyrefs():
        prefetch = reference()
        if prefetch and (arrays is None or _open_prefetches[prefetch] is arrays):
            prefetch.close()


def _build_prefetch(
    arrays: LoaderArrays, schedule: Schedule, floatx: str | None, may_group: bool, may_fork: bool
) -> Prefetch:
    order = schedule.order
    has_workers = schedule.depth > 0
    may_group = may_group and can_read_early(arrays)
    size = 1
    if may_group:
        size = group_size(arrays, order, schedule.batches.start, has_workers=has_workers)
    grouping = Grouping(order, size)
    if size > 1:
        survey = _survey(arrays, _schedule_of_groups(schedule, grouping))
        if not (may_fork and survey.decision.capacity):
            rows = _build_row_prefetch(arrays, survey, is_grouped=True)
            return BatchGroups(grouping, arrays, rows, schedule.batches.stop, floatx)
    rows = _build_row_prefetch(arrays, _survey(arrays, schedule), is_grouped=False)
    if may_group and not has_workers and not rows.window:  # a thread may read single batches ahead
        return BatchGroups(grouping, arrays, rows, schedule.batches.stop, floatx)
    return rows


def _is_on_a_server(stored: Source) -> bool:
    """Whether any of the array's files, or an archive that holds one, has a URL."""
    locations = (file.location() for file in stored.files)
    return any(outer_file.url for outer_file, _ in locations)


def _schedule_of_groups(schedule: Schedule, grouping: Grouping) -> Schedule:
    first = grouping.group_of(schedule.batches[0])
    last = grouping.group_of(schedule.batches[-1])
    return Schedule(grouping.as_order(), range(first, last + 1), 0, schedule.is_abandoned)


def _survey(arrays: LoaderArrays, schedule: Schedule) -> ArraySurvey:
    ranges = {}
    workloads = []
    for stored, samples in arrays.sample_requests(schedule.order, schedule.batches.start).items():
        ranges[stored] = [
            (file, offsets, sizes) for file, offsets, sizes in stored.ranges() if len(offsets)
        ]
        workloads.append(workload_of(stored, schedule.order, samples, ranges[stored]))
    remote_bytes = sum(workload.touched_bytes for workload in workloads if workload.is_remote)
    in_memory = [copy for copy in arrays.decoded_copies if copy.refusal and not copy.cost]
    free_memory = machine.free_memory()
    total_budget = budget.total_bytes(schedule.order.processes, free_memory)
    total_budget = max(0, total_budget - sum(copy.nbytes for copy in in_memory))
    room = policy.Room(
        free_memory=free_memory,
        disk=room_for_mirrors([file for stored in ranges for file in stored.files], remote_bytes),
        window=budget.bytes_for_new_window(total_budget, is_in_order=False),
        ordered_window=budget.bytes_for_new_window(total_budget, is_in_order=True),
    )
    decision = policy.decide(workloads, room, len(schedule.batches))
    return ArraySurvey(schedule, ranges, decision, total_budget)


def _build_row_prefetch(
    arrays: LoaderArrays, survey: ArraySurvey, *, is_grouped: bool
) -> RowPrefetch:
    schedule = survey.schedule
    choices = survey.choices
    prefetch = RowPrefetch(schedule.order)
    _warn_of_refetching(arrays, schedule.order, choices, survey.decision.refetched_bytes)
    for stored, choice in choices.items():
        level = logging.DEBUG if choice.way is Way.IN_PLACE else logging.INFO
        label = arrays.labels[stored]
        notify.log.log(level, "Reading %s %s: %s", label, choice.way.value, choice.reason)

    def read_by(way: Way) -> list[Source]:
        return [stored for stored, choice in choices.items() if choice.way is way]

    unloaded = [stored for stored in read_by(Way.PRELOADED) if not was_just_loaded(stored)]
    if unloaded:
        prefetch.preload = Preload({stored: survey.ranges[stored] for stored in unloaded})
    if schedule.order.is_predictable:
        prefetch.announcer = Announcer(schedule.order, arrays.sources, schedule.batches.stop)
        prefetch.announced = read_by(Way.ANNOUNCED)
        remote = [stored for stored in unloaded if choices[stored].workload.is_remote]
        if is_grouped:
            # A group asks a server for many rows at once. Requests for the coming groups as well
            # would crowd out the preload, which brings the same rows far more cheaply. A mount's
            # requests cost Python less, and shorten its first epoch.
            remote = [stored for stored in remote if not _is_on_a_server(stored)]
        prefetch.announced_while_loading = remote
    for stored, choice in choices.items():
        if choice.unkept:
            prefetch.is_stale = _watch_for_rate_limit(stored.files[-1])
    if held := read_by(Way.WINDOW):
        preloaded_ranges = []
        for stored in read_by(Way.PRELOADED):
            preloaded_ranges += survey.ranges[stored]
        prefetch.window = _window_over(held, arrays, survey, Reloader(preloaded_ranges))
        prefetch.window_memory = prefetch.window.memory
    return prefetch


def _watch_for_rate_limit(file: File) -> Callable[[], bool]:
    """A rate limit makes requests dearer, which matters where rows are fetched again and again."""
    request_bytes = file.request_bytes
    return lambda: file.request_bytes != request_bytes


def _window_over(
    held: list[Source], arrays: LoaderArrays, survey: ArraySurvey, reloader: Reloader
) -> ShuffleWindow:
    decision = survey.decision
    schedule = survey.schedule
    choices = survey.choices
    parts = [
        HeldArray(stored, stored.inputs[0], choices[stored].workload.batch_rows) for stored in held
    ]
    memory = WindowMemory(parts, decision.capacity, schedule.batches.start + decision.lead)
    window = ShuffleWindow(
        memory, arrays.sources, schedule, reloader, is_in_order=decision.is_in_order
    )
    budget.admit(window, survey.total_budget)
    return window


def _warn_of_refetching(
    arrays: LoaderArrays,
    order: ReadOrder,
    choices: dict[Source, ArrayChoice],
    refetched_bytes: float,
) -> None:
    sizes = {
        stored: choice.workload.touched_bytes
        for stored, choice in choices.items()
        if choice.workload.is_remote
    }
    size = sum(sizes.values())
    if not refetched_bytes or size <= pages.capacity():
        return
    largest = max(sizes, key=sizes.__getitem__)
    epoch_bytes = refetched_bytes * order.per_epoch / order.per_pass
    arrays.warn_of_refetching(
        f"The {machine.format_size(size)} of {arrays.labels[largest]} are not all kept on disk, "
        f"so each epoch fetches about {machine.format_size(epoch_bytes)} again, "
        f"{epoch_bytes / size:,.1f} times their size. Pass cache=<a folder with room>, or fetch "
        f"less by raising {machine.BUDGET_VARIABLE}."
    )
