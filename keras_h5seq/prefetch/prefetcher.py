"""Having a loader's rows ready before they are asked for. Only speed depends on it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from keras_h5seq import machine, notify, system
from keras_h5seq.cache import policy
from keras_h5seq.cache.copies import Copy
from keras_h5seq.cache.decoded_copy import DecodedCopy
from keras_h5seq.cache.policy import Way, Workload
from keras_h5seq.io import page_cache, pages
from keras_h5seq.io.remote import file as remote
from keras_h5seq.prefetch import loading
from keras_h5seq.prefetch.order import Order, requests_to
from keras_h5seq.prefetch.window import Buffer, HeldRows, ShuffleWindow
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, descendants

_BATCHES_AHEAD = 2
_BATCHES_SAMPLED = 8
_BATCHES_IN_TURN = 3
_RECENT_ORDERS = 4


@dataclasses.dataclass
class Cursor:
    """Where the consumer of one order is.

    Attributes:
        is_idle: Whether all is in memory, so that the prefetcher need not hear of each batch.
        loops: The loops that report their own progress. With none, indexing the loader does.
        depth: How far ahead of the consumer workers ask; 0 without workers.
        hinted: The stored arrays whose coming rows are announced, up to batch `hinted_to`.
        is_predictable: Whether the batches come in the order of their numbers.
    """

    order: Order
    is_idle: bool = False
    is_decided: bool = False
    is_predictable: bool = True
    needs_window: bool = False
    loops: int = 0
    depth: int = 0
    latest: int = -2
    seen: int = 0
    in_turn: int = 0
    hinted: list[Source] = dataclasses.field(default_factory=list)
    hinted_to: int = 0


class Prefetcher:
    """Acts for a loader and all its views, in the process that consumes their batches.

    Args:
        sources: The loader's lazy sources, in the order in which a batch reads them.
        stored: The arrays beneath them that are read from files, with their labels. Each has one
            input, which reads it without a look at the window.
    """

    cursors: dict[Hashable, Cursor]

    def __init__(self, sources: Sequence[Source], stored: dict[Source, str]) -> None:
        self._sources, self._stored = sources, stored
        # One window for a shuffled order and one for a fixed one, as validation has.
        self.windows: dict[bool, ShuffleWindow] = {}
        self._has_warned = False
        self._start_afresh()
        costly = [each for each in descendants(stored) if isinstance(each, DecodedCopy)]
        warned = [True] * any(each.warned for each in costly)
        for each in costly:
            each.warned = warned

    def __getstate__(self) -> dict[str, Any]:
        return {k: vars(self)[k] for k in ("_sources", "_stored", "windows", "_has_warned")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def cursor(self, order: Order) -> Cursor:
        cursor = self.cursors.get(order.name)
        if (
            cursor is None
            or cursor.order.share != order.share
            or cursor.order.per_epoch != order.per_epoch
        ):
            cursor = Cursor(order, is_idle=system.is_worker() or not self._stored)
            cursor.hinted = [each for each in self._stored if _remote_files([each])]
            recent = [pair for pair in self.cursors.items() if pair[0] != order.name]
            self.cursors = dict([*recent[1 - _RECENT_ORDERS :], (order.name, cursor)])
        return cursor

    def advance(self, cursor: Cursor, number: int) -> None:
        """Note that the consumer now takes this batch."""
        is_next, is_again = number == cursor.latest + 1, number == cursor.latest
        cursor.in_turn = cursor.in_turn + 1 if is_next else cursor.in_turn * is_again
        cursor.latest, cursor.seen, order = number, cursor.seen + 1, cursor.order
        window = self.windows.get(order.is_random)
        window = window if window and window.order.name == order.name else None
        if not cursor.is_decided:
            costly = [each for each in self._decoded_copies() if each.cost and order.is_random]
            if cursor.seen > policy.batches_before_prefetching(
                costly, len(order.rows_of(number)) if costly else 1
            ):
                if order.is_random:
                    self.prepare_copies(order)
                self.start(cursor, number)
        elif window and window.leads_to(number):
            if is_next or cursor.loops:
                window.advance(number)
        elif cursor.needs_window and cursor.in_turn == _BATCHES_IN_TURN:
            self.start(cursor, number)
        if cursor.hinted and not cursor.depth:  # workers keep the disk busy between them
            self._announce(cursor, number, is_next)
        if cursor.is_decided and not cursor.needs_window:
            cursor.hinted = [
                e for e in cursor.hinted if e not in self._loads or self._loads[e].is_alive()
            ]
            cursor.is_idle = not cursor.hinted

    def held(self, name: Hashable, epoch: int, index: int) -> dict[Source, HeldRows] | None:
        """What a window holds for a batch of the order with that name."""
        for window in list(self.windows.values()):
            number = window.order.number_of(epoch, index) if window.order.name == name else None
            if number is not None:
                return window.take(number)
        return None

    def prepare_copies(self, order: Order) -> None:
        """Make the copies that a pass needs here, once, and not in each worker."""
        budget, samples = machine.memory_budget(), self._samples(order, 0)
        for source, batches in samples.items():
            share = min(1, sum(map(len, batches[0])) * order.per_pass / source.shape[0])
            for copy in (each for each in descendants([source]) if isinstance(each, Copy)):
                if isinstance(copy, DecodedCopy) or not batches[0][0].size:
                    copy.prepare(share)
                if isinstance(copy, DecodedCopy) and copy.refusal and copy.nbytes <= budget:
                    budget -= copy.nbytes
                    if copy.cost:
                        copy.hold_in_memory()
        for view in descendants(self._sources, self._stored):
            if isinstance(view, Copy):
                view.prepare(1)

    def start(self, cursor: Cursor, number: int) -> None:
        """Choose how to read each array, and start reading ahead of a loop from this batch."""
        order, window = cursor.order, self.windows.get(cursor.order.is_random)
        cursor.is_decided = True
        if system.is_worker() or not self._stored:
            return
        if window and window.order == order and window.leads_to(number):
            cursor.needs_window, window.depth = True, cursor.depth
            window.advance(number)
            return
        with contextlib.suppress(OSError):  # the next read reports it
            self._decide(cursor, number)

    def close(self) -> None:
        self._finalizer()
        self.windows = {}
        for cursor in self.cursors.values():
            cursor.is_idle = True
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.cursors = {}
        self._detector, self._stop = page_cache.ColdReadDetector(), threading.Event()
        self._loads: dict[Source, threading.Thread] = {}
        self._finalizer = weakref.finalize(self, _stop_threads, self._stop, self.windows)

    def _decoded_copies(self) -> list[DecodedCopy]:
        return [each.inputs[0] for each in self._stored if isinstance(each.inputs[0], DecodedCopy)]

    def _samples(self, order: Order, number: int) -> dict[Source, list[list[Selection]]]:
        """What a few batches, spread over this epoch, each ask of each stored array."""
        steps = np.linspace(0, order.per_epoch - 1, min(_BATCHES_SAMPLED, order.per_epoch))
        samples: dict[Source, list[list[Selection]]] = {}
        for step in steps.astype(int).tolist():
            rows = order.rows_of(number - number % order.per_epoch + step)
            asked = dict[Source, Any]()
            for source, selection in requests_to(self._stored, self._sources, Selection(rows)):
                asked.setdefault(source, []).append(selection)
            for source, selections in asked.items():
                samples.setdefault(source, []).append(selections)
        return samples

    def _decide(self, cursor: Cursor, number: int) -> None:
        order, samples = cursor.order, self._samples(cursor.order, number)
        sources = list(samples)
        ranges = [[each for each in source.ranges() if len(each[1])] for source in sources]
        workloads = [
            _workload(cursor, *each) for each in zip(sources, samples.values(), ranges, strict=True)
        ]
        in_memory = sum(
            each.nbytes for each in self._decoded_copies() if each.refusal and not each.cost
        )
        disk = _room_for_mirrors(sources, sum(w.touched_bytes for w in workloads if w.is_remote))
        room = policy.Room(machine.free_memory(), disk, machine.memory_budget() - in_memory)
        decision, buffers = policy.decide(workloads, room), []
        cursor.hinted = []
        for n, (source, way) in enumerate(zip(sources, decision.ways, strict=True)):
            level = logging.DEBUG if way is Way.IN_PLACE else logging.INFO
            notify.log.log(
                level, "Reading %s %s: %s", self._stored[source], way.value, decision.reasons[n]
            )
            if way is Way.WINDOW:
                buffers.append(Buffer(source, source.inputs[0], workloads[n].batch_rows))
            elif not workloads[n].is_cached:
                cursor.hinted.append(source)
            if way is Way.PRELOADED and source not in self._loads:
                self._loads[source] = loading.start_loading(ranges[n], self._stop)
        cursor.needs_window = bool(buffers)
        cursor.is_idle = not (buffers or cursor.hinted)
        if buffers and (cursor.loops or cursor.in_turn):
            self._open_window(cursor, buffers, decision, number)
        self._warn_of_refetching(order, sources, workloads, decision.refetched_bytes)

    def _open_window(
        self, cursor: Cursor, buffers: list[Buffer], decision: policy.Decision, number: int
    ) -> None:
        if old := self.windows.pop(cursor.order.is_random, None):
            old.stop()
        first = number + decision.lead
        window = ShuffleWindow(
            cursor.order, self._sources, buffers, decision.capacity, first, cursor.depth
        )
        self.windows[cursor.order.is_random] = window
        window.start(number)

    def _announce(self, cursor: Cursor, number: int, is_next: bool) -> None:
        """Keep the disk or the server busy with the coming batches, while reads still reach it."""
        self._detector.update()
        stop = number + 1 + _BATCHES_AHEAD * is_next
        batches = range(max(number, cursor.hinted_to) if is_next else number, stop)
        cursor.hinted_to = stop
        if batches and self._detector.cold:
            rows = np.concatenate([cursor.order.rows_of(each) for each in batches])
            with contextlib.suppress(OSError, ValueError):  # the read itself reports it
                for source, asked in requests_to(cursor.hinted, self._sources, Selection(rows)):
                    for file, offsets, sizes in source.ranges(asked):
                        file.expect(offsets, sizes)

    def _warn_of_refetching(
        self, order: Order, sources: list[Source], workloads: list[Workload], nbytes: float
    ) -> None:
        size = sum(load.touched_bytes for load in workloads if load.is_remote)
        if nbytes and size > pages.capacity() and not self._has_warned:
            self._has_warned = True
            _, label = max(
                (w.touched_bytes * w.is_remote, self._stored[s])
                for s, w in zip(sources, workloads, strict=True)
            )
            nbytes *= order.per_epoch / order.per_pass
            notify.warn(
                f"The {machine.format_size(size)} of {label} are not all kept on disk, so each "
                f"epoch fetches about {machine.format_size(nbytes)} again, {nbytes / size:,.1f} "
                "times their size. Pass cache=<a folder with room>, or fetch less by raising "
                f"{machine.BUDGET_VARIABLE}."
            )


def _workload(
    cursor: Cursor, source: Source, batches: list[list[Selection]], ranges: list[loading.FileRanges]
) -> Workload:
    reader, is_remote = source.inputs[0], any(file.is_remote for file, _, _ in ranges)
    rows = [np.sort(np.concatenate([each.rows for each in batch])) for batch in batches]
    counts, lows = [len(each) for each in rows], [each[0] for each in rows]
    bands = np.unique(rows[0] // reader.band)
    # The last batch may be short. If the others differ too, leave room for still wider ones.
    width = max(counts) if len(set(counts[:-1])) < 2 else max(counts) + 2 * int(np.ptp(counts[:-1]))
    is_dense = bool(reader.row_bytes) and not reader.dtype.hasobject and not batches[0][0].size
    stored_bytes = sum(int(sizes.sum()) for _, _, sizes in ranges)
    return Workload(
        num_rows=source.shape[0],
        row_bytes=reader.row_bytes,
        stored_bytes=stored_bytes,
        request_bytes=remote.REQUEST_BYTES if is_remote else page_cache.REQUEST_BYTES,
        batch_rows=width,
        batch_requests=1 + int(np.count_nonzero(np.diff(bands) > 1)),
        batches=cursor.order.per_pass,
        batch_decoding=len(bands) * reader.cost if policy.is_costly(reader) else 0,
        spread=(max(each[-1] for each in rows) - min(lows) + 1) / source.shape[0],
        is_remote=is_remote,
        is_in_order=not cursor.order.is_random
        and all(a[-1] <= b for a, b in zip(rows, lows[1:], strict=False)),
        is_cached=loading.is_in_page_cache(ranges),
        can_hold=is_dense and cursor.is_predictable,
    )


def _remote_files(sources: Sequence[Source]) -> list[remote.RemoteFile]:
    files = dict.fromkeys(file for source in sources for file in source.files)
    return [file for file in files if isinstance(file, remote.RemoteFile)]


def _room_for_mirrors(sources: Sequence[Source], wanted: float) -> float:
    files = [file for file in _remote_files(sources) if file.cache_path]
    room = max(0, files[0].cache_path.room()) if files and files[0].cache_path else 0
    if room >= wanted:
        return room
    return room + pages.PAGE * sum(mirror.filled() for file in files if (mirror := file.mirror()))


def _stop_threads(stop: threading.Event, windows: dict[bool, ShuffleWindow]) -> None:
    stop.set()
    for window in list(windows.values()):
        window.stop()
