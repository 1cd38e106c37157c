"""`workers="auto"`: choosing by how long the first batches take, alone and on two threads."""

from __future__ import annotations

import dataclasses
import statistics
import time
from typing import Any

from keras_h5seq import machine, notify
from keras_h5seq.names import counted
from keras_h5seq.workers import serialization
from keras_h5seq.workers.draws import CallTrace
from keras_h5seq.workers.job import Job, Workers
from keras_h5seq.workers.manager import WorkerManager, start_method

# Below these times for a batch, handing it over costs as much as making it.
_LEAST_FOR_THREADS = 0.0005
_LEAST_FOR_PROCESSES = 0.002
# From this size on, a batch costs about as much to hand over from a thread as from a process.
_LARGE_BATCH_BYTES = 2**22
# A worker that must import Keras takes seconds to start.
_LEAST_EPOCH_FOR_SPAWNING = 1.0
# Two threads must be this many times as fast as one to be used at all, and to beat processes.
_LEAST_SPEED_UP = 1
_GOOD_SPEED_UP = 1.4
_MOST_BATCHES_TIMED = 6
_MOST_SECONDS_TIMED = 0.25
_WAITING_THREADS_A_CORE = 4
_MOST_WORKERS = 16
# The first pass may be filling a cache that the later ones read.
_PASSES_TIMED = 2


@dataclasses.dataclass(frozen=True)
class TrialTimes:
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
    batch_bytes: int = 0


def decide(times: TrialTimes, depth: int) -> tuple[Workers, str] | None:
    """The workers to use, and why; None if that depends on a `speed_up` that is yet to be timed."""
    cores = times.cores
    is_waiting = times.busy_seconds < times.seconds / 2
    alone = Workers(1, is_processes=False, depth=depth)
    reason = f"a batch takes {times.seconds * 1000:.2f} ms, with {counted(cores, 'core')}"
    is_large = times.batch_bytes >= _LARGE_BATCH_BYTES
    least_seconds = _LEAST_FOR_PROCESSES if is_large else _LEAST_FOR_THREADS
    if times.seconds < least_seconds or (cores == 1 and not is_waiting):
        return alone, reason
    wanted = _WAITING_THREADS_A_CORE * cores if is_waiting else cores
    count = max(2, min(wanted, depth, _MOST_WORKERS))
    threads = Workers(count, is_processes=False, depth=depth)
    processes = Workers(count, is_processes=True, depth=depth)
    if is_waiting:
        return threads, f"{reason}, mostly waiting"

    is_worth_sending = times.start_method is not None and times.seconds >= _LEAST_FOR_PROCESSES
    if is_worth_sending and times.start_method == "fork":  # forks cost next to nothing to start
        return processes, reason
    if times.speed_up is None:
        return None
    reason += f", and two threads are {times.speed_up:.1f} times as fast as one"
    is_worth_spawning = times.seconds * times.batches >= _LEAST_EPOCH_FOR_SPAWNING
    if is_worth_sending and is_worth_spawning and times.speed_up < _GOOD_SPEED_UP:
        return processes, reason
    if times.speed_up >= _LEAST_SPEED_UP:
        return threads, reason
    return alone, reason


def choose(
    manager: WorkerManager, job: Job, kind: object, depth: int
) -> tuple[Workers, dict[int, Any]]:
    """The workers for this kind of job, and the batches that were made in timing it."""
    choices = manager.choices.setdefault(kind, [])
    trial = _Trial(manager, job, kind)
    if len(choices) < _PASSES_TIMED:
        workers, reason = trial.run(depth)
        if workers not in choices:
            notify.log.info("workers='auto' chose %s: %s", workers, reason)
        choices.append(workers)
    return choices[-1], trial.made


class _Trial:
    """Times the first batches of a job. They are kept in `made`, so that no work is lost."""

    def __init__(self, manager: WorkerManager, job: Job, kind: object) -> None:
        self.made: dict[int, Any] = {}
        self._manager = manager
        self._job = job
        self._kind = kind

    def run(self, depth: int) -> tuple[Workers, str]:
        """The workers to use, and why."""
        times = self._time_alone()
        if times is None:
            alone = Workers(1, is_processes=False, depth=depth)
            return alone, "there are too few batches to share out"
        decision = decide(times, depth)
        if decision is None:
            speed_up = times.seconds / self._time_on_two_threads(depth)
            decision = decide(dataclasses.replace(times, speed_up=speed_up), depth)
        assert decision is not None
        return decision

    def _time_alone(self) -> TrialTimes | None:
        """Time a few batches on this thread. None if the job is too short for that."""
        count = min(_MOST_BATCHES_TIMED, len(self._job) // 2)
        if count:
            self._make_first()  # which opens the files, and so is not timed
        seconds: list[float] = []
        busy_seconds = []
        for number in range(1, count):
            began = time.perf_counter()
            used = time.process_time()
            self.made[number] = self._job(number)
            seconds.append(time.perf_counter() - began)
            busy_seconds.append(time.process_time() - used)
            if sum(seconds) >= _MOST_SECONDS_TIMED:
                break
        if not seconds:
            return None
        usual_seconds = statistics.median_low(seconds)
        return TrialTimes(
            seconds=usual_seconds,
            busy_seconds=statistics.median_low(busy_seconds),
            batches=len(self._job),
            cores=machine.usable_cores(),
            start_method=self._start_method(usual_seconds),
            batch_bytes=self._job.bytes_in(self.made[0]),
        )

    def _make_first(self) -> None:
        if not self._job.runs_user_code():
            self.made[0] = self._job(0)
            return
        # Threads would trace their first batch, which would spoil their timing.
        trace = CallTrace(lambda: self._job(0))
        self.made[0] = trace.batch
        self._manager.has_keras_draws[self._kind] = trace.has_keras_draw

    def _time_on_two_threads(self, depth: int) -> float:
        """The seconds from one batch to the next, with two threads at work."""
        first = len(self.made)
        numbers = range(first, first + first // 2 * 2)
        began = time.perf_counter()
        workers = Workers(2, is_processes=False, depth=depth)
        runner = self._manager.runner(self._job, workers, self._kind)
        futures = {number: runner.submit(number) for number in numbers}
        for number, future in futures.items():
            self.made[number] = future.result()
        return (time.perf_counter() - began) / len(numbers)

    def _start_method(self, seconds: float) -> str | None:
        """How processes would be started; None if they cannot do the job, or would gain nothing."""
        if seconds < _LEAST_FOR_PROCESSES or self._manager.has_keras_draws.get(self._kind):
            return None
        if not self._manager.can_use_processes or not _can_pickle(self._job):
            return None
        return start_method(self._job)


def _can_pickle(job: Job) -> bool:
    try:
        serialization.pack(job)
    except Exception:
        return False
    return True
