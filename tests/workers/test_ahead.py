"""The pool on its own, without Keras."""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python, start_python

from keras_h5seq import machine
from keras_h5seq.workers import serialization
from keras_h5seq.workers.ahead import ReadAhead
from keras_h5seq.workers.job import Setting
from keras_h5seq.workers.manager import WorkerManager

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks in /proc")


class Job:
    def __init__(self, make, count=40, method="fork"):
        self.make, self.count, self.method = make, count, method

    def __len__(self):
        return self.count

    def __call__(self, number):
        return self.make(number)

    def describe(self, number):
        return f"batch {number}"

    def start_method(self):
        return self.method


def filled(number):
    return {"x": np.full(5000 + 999 * (number % 7), number), "pid": os.getpid()}


@pytest.fixture
def manager():
    with contextlib.closing(WorkerManager()) as manager:
        yield manager


def slots():
    """The size of each slot that this process holds."""
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:keras_h5seq" in os.readlink(link):
                found[link.stat().st_ino] = link.stat().st_size
    return found


@pytest.mark.parametrize("is_processes", [False, True])
def test_any_batch_at_any_time_from_any_thread(manager, is_processes):
    passes = [ReadAhead(manager, Job(filled), Setting(2, is_processes, 4), None) for _ in range(2)]
    numbers = [*range(40), *np.random.default_rng(0).integers(40, size=200).tolist()]
    with ThreadPoolExecutor(3) as pool:
        batches = list(pool.map(lambda number: passes[number % 2].take(number), numbers))
    for number, batch in zip(numbers, batches, strict=True):
        np.testing.assert_array_equal(batch["x"], filled(number)["x"])
    assert len({batch["pid"] for batch in batches}) == 1 + is_processes


@on_linux
def test_shared_memory_is_bounded_and_nothing_outlives_close(manager):
    before, children = slots(), multiprocessing.active_children()
    ahead = ReadAhead(manager, Job(filled, 200), Setting(2, True, 3), None)
    kept = [ahead.take(number) for number in range(200)]
    assert 3 <= len(slots().keys() - before) <= 2 * (3 + 1)
    assert [batch["x"][-1] for batch in kept] == list(range(200))
    ahead.close()
    manager.close()
    assert set(multiprocessing.active_children()) <= set(children)
    assert kept[0]["x"][-1] == 0
    del kept
    assert not slots().keys() - before


def test_a_job_that_cannot_be_pickled_is_forked_anew_or_refused(manager):
    lock, state = threading.Lock(), [0]
    for state[0] in (1, 2):
        job = Job(lambda _: lock and state[0])
        assert ReadAhead(manager, job, Setting(2, True, 3), None).take(0) == state[0]
    with pytest.raises(RuntimeError, match="'spawn' need to pickle the loader.*lock"):
        ReadAhead(manager, Job(job.make, method="spawn"), Setting(2, True, 3), None)


def test_a_large_array_is_sent_again_only_when_it_changes(manager):
    table = np.zeros(2**18)
    job = Job(lambda _: (table[-1], id(table)))
    assert len(serialization.pack(job).body) < 10_000
    seen = []
    for table[-1] in (1, 1, 2):
        seen.append(ReadAhead(manager, job, Setting(1, True, 1), None).take(0))
    assert seen[0] == seen[1]
    assert [value for value, _ in seen] == [1, 1, 2]


def busy(number):
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        sum(range(1000))
    return number


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("make", "cores", "choice"),
    [
        (abs, 2, "no workers"),
        (lambda number: time.sleep(0.02) or number, 1, "4 threads"),
        (busy, 3, "3 processes"),
        (busy, 1, "no workers"),
        (lambda number, lock=LOCK: busy(number), 2, "2 threads"),
    ],
)
def test_auto_chooses_by_time_and_cores(manager, caplog, monkeypatch, make, cores, choice):
    # A clock that other programs cannot disturb: it runs while this one computes or sleeps.
    slept, sleep = [0.0], time.sleep
    monkeypatch.setattr(time, "sleep", lambda s: slept.append(s) or sleep(s))
    monkeypatch.setattr(time, "perf_counter", lambda: time.process_time() + sum(slept))
    monkeypatch.setattr(machine, "usable_cores", lambda: cores)
    with caplog.at_level(logging.INFO, "keras_h5seq"):
        ahead = ReadAhead(manager, Job(make, 20), Setting("auto", False, 10), None)
    assert [ahead.take(number) for number in range(20)] == list(range(20))
    assert f"chose {choice}" in caplog.text


PROGRAM = """
    import os, resource, sys, time
    import numpy as np
    from keras_h5seq.workers.ahead import ReadAhead
    from keras_h5seq.workers.manager import Crew
    from keras_h5seq.workers.job import Setting

    class Job:
        def __len__(self): return 50
        def start_method(self): return sys.argv[1]
        def __call__(self, number):
            time.sleep(100 * (number == 9 and sys.argv[2] != "cramped"))
            return os.getpid(), np.full(10**6, number)

    def main():
        if sys.argv[2] == "cramped":
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        os.setpgid(0, 0)
        ahead = ReadAhead(Crew(), Job(), Setting(2, True, 4), None)
        batches = [ahead.take(number) for number in range(9)]
        assert [batch[-1] for _, batch in batches] == list(range(9))
        print(*{pid for pid, _ in batches}, flush=True)
        if sys.argv[2].startswith("SIG"):
            ahead.take(9)
"""
GUARD = '    if __name__ == "__main__":\n        main()\n'


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@on_linux
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("ending", ["exit", "cramped", "SIGINT", "SIGKILL"])
def test_no_worker_outlives_its_program(tmp_path, method, ending):
    with start_python(tmp_path, PROGRAM + GUARD, method, ending) as program:
        pids = program.stdout.readline().split()
        if ending == "SIGINT":
            os.killpg(program.pid, signal.SIGINT)  # its own group, as a terminal would
        elif ending == "SIGKILL":
            program.kill()
        errors = program.communicate(timeout=60)[1]  # which waits for the workers' pipes too
    assert len(pids) == 2, errors
    assert errors.count("Traceback") == (ending == "SIGINT")
    for _ in range(100):
        time.sleep(0.05 * any(map(is_running, pids)))
    assert not any(map(is_running, pids))


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    code = f"""{PROGRAM}
    try:
        main()
    except RuntimeError as error:
        print(error) if __name__ == "__main__" else sys.exit(1)
    """
    assert 'under `if __name__ == "__main__":`' in run_python(tmp_path, code, "spawn", "exit")
