"""`workers="auto"`: choosing by how long the first batches take, alone and on two threads."""

from __future__ import annotations

import statistics
import time
from typing import Any

from keras_h5seq import machine, notify
from keras_h5seq.workers import serialization
from keras_h5seq.workers.job import Job, Setting
from keras_h5seq.workers.manager import WorkerManager, start_method

# Below these times for a batch, handing it over costs as much as making it.
_LEAST_FOR_THREADS = 0.0005
_LEAST_FOR_PROCESSES = 0.002
# A worker that must import Keras takes seconds to start.
_LEAST_EPOCH_FOR_SPAWNING = 1.0
_GOOD_SPEED_UP = 1.4
_MOST_BATCHES_TIMED, _MOST_SECONDS_TIMED = 6, 0.25
_MOST_WORKERS = 16
# The first pass may be filling a cache that the later ones read.
_PASSES_TIMED = 2


def choose(
    manager: WorkerManager, job: Job, kind: object, depth: int
) -> tuple[Setting, dict[int, Any]]:
    """The setting for this kind of job, and the batches that were made in timing it."""
    choices, made = manager.choices.setdefault(kind, []), dict[int, Any]()
    if len(choices) < _PASSES_TIMED:
        setting, reason = _timed(manager, job, depth, made)
        if setting not in choices:
            workers = f"{setting.count} {'processes' if setting.is_processes else 'threads'}"
            notify.log.info(
                "workers='auto' chose %s: %s", "no workers" if setting.is_alone else workers, reason
            )
        choices.append(setting)
    return choices[-1], made


def _timed(
    manager: WorkerManager, job: Job, depth: int, made: dict[int, Any]
) -> tuple[Setting, str]:
    alone, times, busy = Setting(1, False, depth), list[float](), list[float]()
    most = min(_MOST_BATCHES_TIMED, len(job) // 2)
    while len(times) < most and (len(times) < 2 or sum(times[1:]) < _MOST_SECONDS_TIMED):
        began, used = time.perf_counter(), time.process_time()
        made[len(made)] = job(len(made))
        times.append(time.perf_counter() - began)
        busy.append(time.process_time() - used)
    if len(times) < 2:
        return alone, "there are too few batches to share out"
    # The first batch opens the files.
    each, cores = statistics.median_low(times[1:]), machine.usable_cores()
    reason = f"a batch takes {each * 1000:.2f} ms, with {cores} core{'s' * (cores > 1)}"
    is_waiting = statistics.median_low(busy[1:]) < each / 2
    if each < _LEAST_FOR_THREADS or (cores == 1 and not is_waiting):
        return alone, reason
    count = max(2, min(4 * cores if is_waiting else cores, depth, _MOST_WORKERS))
    if is_waiting:
        return Setting(count, False, depth), f"{reason}, mostly waiting"

    if (
        _suits_processes(manager, job, each) and start_method(job) == "fork"
    ):  # they cost next to nothing
        return Setting(count, True, depth), reason
    numbers, began = range(len(times), len(times) + len(times) // 2 * 2), time.perf_counter()
    made.update(zip(numbers, manager.executor(2).map(job, numbers), strict=True))
    speed_up = each * len(numbers) / (time.perf_counter() - began)
    reason += f", and two threads are {speed_up:.1f} times as fast as one"
    is_processes = speed_up < _GOOD_SPEED_UP and _suits_processes(manager, job, each)
    return Setting(count, is_processes, depth), reason


def _suits_processes(manager: WorkerManager, job: Job, seconds: float) -> bool:
    is_long = start_method(job) == "fork" or seconds * len(job) >= _LEAST_EPOCH_FOR_SPAWNING
    if not (manager.can_use_processes and seconds >= _LEAST_FOR_PROCESSES and is_long):
        return False
    try:
        serialization.pack(job)
    except Exception:
        return False
    return True
