"""`workers="auto"`: choosing by how long the first batches take, alone and on two threads."""

from __future__ import annotations

import dataclasses
import statistics
import time
from typing import Any

from keras_h5seq import machine, notify
from keras_h5seq.workers import serialization
from keras_h5seq.workers.draws import CallTrace
from keras_h5seq.workers.job import Job, Setting
from keras_h5seq.workers.manager import WorkerManager, start_method

# Below these times for a batch, handing it over costs as much as making it.
_LEAST_FOR_THREADS = 0.0005
_LEAST_FOR_PROCESSES = 0.002
# A worker that must import Keras takes seconds to start.
_LEAST_EPOCH_FOR_SPAWNING = 1.0
_LEAST_SPEED_UP, _GOOD_SPEED_UP = 1, 1.4
_MOST_BATCHES_TIMED, _MOST_SECONDS_TIMED = 6, 0.25
_MOST_WORKERS = 16
# The first pass may be filling a cache that the later ones read.
_PASSES_TIMED = 2


@dataclasses.dataclass(frozen=True)
class Timings:
    """What the first batches of a job took.

    Attributes:
        seconds: The time of one batch, made alone.
        busy_seconds: The processor time in that.
        start_method: How processes would be started; None if the job cannot use any.
        speed_up: How many times as fast two threads were as one; None if that was not timed.
    """

    seconds: float
    busy_seconds: float
    batches: int
    cores: int
    start_method: str | None
    speed_up: float | None = None


def decide(timings: Timings, depth: int) -> tuple[Setting, str] | None:
    """The workers to use, and why; None if that depends on a `speed_up` that is yet to be timed."""
    each, cores, speed_up = timings.seconds, timings.cores, timings.speed_up
    alone, is_waiting = Setting(1, False, depth), timings.busy_seconds < each / 2
    reason = f"a batch takes {each * 1000:.2f} ms, with {cores} core{'s' * (cores > 1)}"
    if each < _LEAST_FOR_THREADS or (cores == 1 and not is_waiting):
        return alone, reason
    count = max(2, min(4 * cores if is_waiting else cores, depth, _MOST_WORKERS))
    threads, processes = Setting(count, False, depth), Setting(count, True, depth)
    if is_waiting:
        return threads, f"{reason}, mostly waiting"
    is_forked = timings.start_method == "fork"
    is_long = is_forked or each * timings.batches >= _LEAST_EPOCH_FOR_SPAWNING
    suits_processes = timings.start_method and each >= _LEAST_FOR_PROCESSES and is_long
    if suits_processes and is_forked:  # they cost next to nothing
        return processes, reason
    if speed_up is None:
        return None
    reason += f", and two threads are {speed_up:.1f} times as fast as one"
    if suits_processes and speed_up < _GOOD_SPEED_UP:
        return processes, reason
    return threads if speed_up >= _LEAST_SPEED_UP else alone, reason


def choose(
    manager: WorkerManager, job: Job, kind: object, depth: int
) -> tuple[Setting, dict[int, Any]]:
    """The setting for this kind of job, and the batches that were made in timing it."""
    choices, made = manager.choices.setdefault(kind, []), dict[int, Any]()
    if len(choices) < _PASSES_TIMED:
        setting, reason = _timed(manager, job, kind, depth, made)
        if setting not in choices:
            workers = f"{setting.count} {'processes' if setting.is_processes else 'threads'}"
            notify.log.info(
                "workers='auto' chose %s: %s", "no workers" if setting.is_alone else workers, reason
            )
        choices.append(setting)
    return choices[-1], made


def _timed(
    manager: WorkerManager, job: Job, kind: object, depth: int, made: dict[int, Any]
) -> tuple[Setting, str]:
    times, busy, most = list[float](), list[float](), min(_MOST_BATCHES_TIMED, len(job) // 2)
    while len(times) < most and (len(times) < 2 or sum(times[1:]) < _MOST_SECONDS_TIMED):
        began, used = time.perf_counter(), time.process_time()
        if made or not job.runs_user_code():
            made[len(made)] = job(len(made))
        else:  # so that tracing does not spoil the timing of threads
            trace = CallTrace(lambda: job(0))
            made[0], manager.has_keras_draws[kind] = trace.batch, trace.has_keras_draw
        times.append(time.perf_counter() - began)
        busy.append(time.process_time() - used)
    if len(times) < 2:
        return Setting(1, False, depth), "there are too few batches to share out"
    # The first batch opens the files.
    each, cores = statistics.median_low(times[1:]), machine.usable_cores()
    can_send = each >= _LEAST_FOR_PROCESSES and not manager.has_keras_draws.get(kind)
    method = (
        start_method(job) if can_send and manager.can_use_processes and _can_pickle(job) else None
    )
    timings = Timings(each, statistics.median_low(busy[1:]), len(job), cores, method)
    if decision := decide(timings, depth):
        return decision
    numbers, began = range(len(times), len(times) + len(times) // 2 * 2), time.perf_counter()
    futures = list(map(manager.runner(job, Setting(2, False, depth), kind).submit, numbers))
    made.update(zip(numbers, [future.result() for future in futures], strict=True))
    speed_up = each * len(numbers) / (time.perf_counter() - began)
    decision = decide(dataclasses.replace(timings, speed_up=speed_up), depth)
    assert decision is not None
    return decision


def _can_pickle(job: Job) -> bool:
    try:
        serialization.pack(job)
    except Exception:
        return False
    return True
