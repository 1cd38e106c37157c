"""The pool on its own, without Keras."""

import contextlib
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from helpers import METHODS, needs_fork, run_python, start_python
from hypothesis import settings, stateful
from hypothesis import strategies as st

from keras_h5seq.workers import auto, serialization
from keras_h5seq.workers.ahead import ReadAhead
from keras_h5seq.workers.job import Workers
from keras_h5seq.workers.manager import WorkerManager

FORK_IF_POSSIBLE = "fork" if hasattr(os, "fork") else "spawn"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks in /proc")


cloudpickle.register_pickle_by_value(sys.modules[__name__])  # spawned workers cannot import it


class Job:
    def __init__(self, make, count=40, method=FORK_IF_POSSIBLE):
        self.make, self.count, self.method = make, count, method

    def __len__(self):
        return self.count

    def __call__(self, number):
        return self.make(number)

    def describe(self, number):
        return f"batch {number}"

    def bytes_in(self, batch):
        return 0

    def start_method(self):
        return self.method

    def runs_user_code(self):
        return True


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
    passes = [ReadAhead(manager, Job(filled), Workers(2, is_processes, 4), None) for _ in range(2)]
    numbers = [*range(40), *np.random.default_rng(0).integers(40, size=200).tolist()]
    with ThreadPoolExecutor(3) as pool:
        batches = list(pool.map(lambda number: passes[number % 2].take(number), numbers))
    for number, batch in zip(numbers, batches, strict=True):
        np.testing.assert_array_equal(batch["x"], filled(number)["x"])
    assert len({batch["pid"] for batch in batches}) == 1 + is_processes


@on_linux
def test_shared_memory_is_bounded_and_nothing_outlives_close(manager):
    before, children = slots(), multiprocessing.active_children()
    ahead = ReadAhead(manager, Job(filled, 200), Workers(2, True, 3), None)
    kept = [ahead.take(number) for number in range(200)]
    assert 3 <= len(slots().keys() - before) <= 2 * (3 + 1)
    assert [batch["x"][-1] for batch in kept] == list(range(200))
    ahead.close()
    manager.close()
    assert set(multiprocessing.active_children()) <= set(children)
    assert kept[0]["x"][-1] == 0
    del kept
    assert not slots().keys() - before


@needs_fork
def test_a_job_that_cannot_be_pickled_is_forked_anew_or_refused(manager):
    lock, state = threading.Lock(), [0]
    for state[0] in (1, 2):
        job = Job(lambda _: lock and state[0])
        assert ReadAhead(manager, job, Workers(2, True, 3), None).take(0) == state[0]
    with pytest.raises(RuntimeError, match="'spawn' need to pickle the loader.*lock"):
        ReadAhead(manager, Job(job.make, method="spawn"), Workers(2, True, 3), None)


def test_a_large_array_is_sent_again_only_when_it_changes(manager):
    table = np.zeros(2**18)
    job = Job(lambda _: (table[-1], id(table)))
    assert len(serialization.pack(job).body) < 10_000
    seen = []
    for table[-1] in (1, 1, 2):
        seen.append(ReadAhead(manager, job, Workers(1, True, 1), None).take(0))
    assert seen[0] == seen[1]
    assert [value for value, _ in seen] == [1, 1, 2]


@pytest.mark.parametrize(
    ("times", "count", "is_processes"),
    [
        (auto.TrialTimes(1e-4, 1e-4, 999, 2, "fork"), 1, False),
        (auto.TrialTimes(0.02, 0.001, 999, 1, "fork"), 4, False),
        (auto.TrialTimes(0.01, 0.01, 999, 3, "fork"), 3, True),
        (auto.TrialTimes(0.01, 0.01, 999, 1, "fork"), 1, False),
        (auto.TrialTimes(0.01, 0.01, 999, 2, "spawn", 1.8), 2, False),
        (auto.TrialTimes(0.01, 0.01, 999, 2, "spawn", 1.1), 2, True),
        (auto.TrialTimes(0.01, 0.01, 20, 2, "spawn", 1.1), 2, False),
        (auto.TrialTimes(0.01, 0.01, 999, 2, None, 0.6), 1, False),
        (auto.TrialTimes(0.001, 0.001, 999, 2, "fork", 0.6), 1, False),
        (auto.TrialTimes(0.01, 0.01, 999, 2, "spawn", 1.8, batch_bytes=10**8), 2, False),
    ],
)
def test_auto_chooses_by_time_and_cores(times, count, is_processes):
    assert auto.decide(times, 10)[0] == Workers(count, is_processes, 10)


def test_auto_times_threads_only_if_it_must_and_loses_no_batch(manager, caplog):
    assert auto.decide(auto.TrialTimes(0.01, 0.01, 999, 2, None), 10) is None
    with caplog.at_level(logging.INFO, "keras_h5seq"):
        job = Job(lambda number: sum(range(40_000)) and number, 20)
        ahead = ReadAhead(manager, job, Workers("auto", False, 10), None)
    assert [ahead.take(number) for number in range(20)] == list(range(20))
    assert "workers='auto' chose" in caplog.text


@needs_fork
def test_descriptors_pass_where_cpython_would_wait_for_an_acknowledgement(manager, monkeypatch):
    monkeypatch.setattr("multiprocessing.reduction.ACKNOWLEDGE", True, raising=False)
    ahead = ReadAhead(manager, Job(filled), Workers(2, True, 4), None)
    assert [ahead.take(number)["x"][-1] for number in range(40)] == list(range(40))


@needs_fork
def test_slots_without_memfd_as_on_macos(manager, monkeypatch):
    monkeypatch.setattr("keras_h5seq.system._memfd_create", None)
    batch = ReadAhead(manager, Job(filled), Workers(2, True, 4), None).take(7)
    assert (batch["x"][-1], batch["x"].flags.owndata) == (7, False)


def slow(number):
    time.sleep(0.003)
    return number, os.getpid()


@needs_fork
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A worker process died")
def test_any_sequence_of_takes_closes_and_deaths():
    class Machine(stateful.RuleBasedStateMachine):
        @stateful.initialize(is_processes=st.booleans())
        def start(self, is_processes):
            self.manager, self.threads = WorkerManager(), ThreadPoolExecutor(3)
            self.setting, self.waiting, self.pids = Workers(2, is_processes, 3), [], set()
            self.kills = 0
            self.new_loop()

        @stateful.rule()
        def new_loop(self):
            self.ahead, self.next = ReadAhead(self.manager, Job(slow, 999), self.setting, None), 0

        @stateful.rule(skipped=st.sampled_from([0, 0, 2, 30]), is_awaited=st.booleans())
        def take(self, skipped, is_awaited):
            number, self.next = self.next + skipped, self.next + skipped + 1
            self.waiting.append((number, self.threads.submit(self.ahead.take, number)))
            time.sleep(0.001)
            if is_awaited:
                self.collect()

        @stateful.rule(is_loop=st.booleans())
        def close(self, is_loop):
            (self.ahead if is_loop else self.manager).close()

        @stateful.precondition(lambda self: not self.kills)  # a second death may rightly raise
        @stateful.rule()
        def kill(self):
            for process in multiprocessing.active_children():
                if process.pid in self.pids and not self.kills:
                    self.kills += 1
                    process.kill()

        def collect(self):
            while self.waiting:
                number, future = self.waiting.pop()
                made, pid = future.result(timeout=30)
                assert made == number
                self.pids.add(pid)

        def teardown(self):
            if hasattr(self, "manager"):
                self.collect()
                self.manager.close()
                self.threads.shutdown()

    stateful.run_state_machine_as_test(
        Machine, settings=settings(max_examples=40, stateful_step_count=14)
    )


def test_a_thread_that_waits_is_served_though_another_closes_the_loop(manager):
    job = Job(lambda number: time.sleep(0.3) or number)
    ahead = ReadAhead(manager, job, Workers(1, True, 3), None)
    ahead.take(0)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ahead.take, 3)
        time.sleep(0.1)
        ahead.close()
        assert waiting.result(timeout=30) == 3


@on_linux
@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_fork_can_write_to_a_locked_log(manager, tmp_path, mode):
    import fcntl

    with open(tmp_path / "log", mode) as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        descriptor = log.fileno()
        job = Job(lambda number: os.write(descriptor, b"%d\n" % number), 12)
        ahead = ReadAhead(manager, job, Workers(2, True, 3), None)
        assert all(ahead.take(number) for number in range(12))
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(12))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "kept", [None, np.random.default_rng, np.random.RandomState, random.Random]
)
def test_no_draw_is_repeated(manager, method, kept):
    np.random.seed(0), random.seed(0)
    generator = kept and kept(0)

    def draws(_):
        return [generator.random()] if kept else [np.random.random(), random.random()]

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        drawn = []
        for _ in range(3):
            ahead = ReadAhead(manager, Job(draws, 6, method), Workers(2, True, 3), None)
            drawn += [ahead.take(number) for number in range(6)]
    assert all(len(set(column)) == 18 for column in zip(*drawn, strict=True))
    assert sum("would repeat the same draws" in str(each.message) for each in said) == bool(kept)


PROGRAM = """
    import os, resource, signal, sys, time
    import numpy as np
    from keras_h5seq.workers.ahead import ReadAhead
    from keras_h5seq.workers.manager import WorkerManager
    from keras_h5seq.workers.job import Workers

    class Job:
        def __len__(self): return 50
        def start_method(self): return sys.argv[1]
        def runs_user_code(self): return False
        def describe(self, number): return f"batch {number}"
        def __call__(self, number):
            time.sleep(100 * (number == 9 and sys.argv[2] != "cramped"))
            return os.getpid(), np.full(10**6, number)

    def main():
        if sys.argv[2] == "cramped":
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        ahead = ReadAhead(WorkerManager(), Job(), Workers(2, True, 4), None)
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


@on_linux
def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    code = f"""{PROGRAM}
    try:
        main()
    except RuntimeError as error:
        print(error) if __name__ == "__main__" else sys.exit(1)
    """
    assert 'under `if __name__ == "__main__":`' in run_python(tmp_path, code, "spawn", "exit")
