"""Ctrl-C, `close()` and exiting end every wait for a server or a mount.

The waits here would last for minutes, so the time limits only tell a cancelled wait from a hang.
"""

import signal
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, run_python, start_python, write

from benchmarks.server import Server
from keras_h5seq import H5Array, H5Sequence

VALUES = np.random.default_rng(0).random((3000, 1024), "f4")
HANG_SECONDS = 15
PAUSE = (429, {"Retry-After": "600"}, b"")

pytestmark = pytest.mark.filterwarnings("ignore:.*limits the rate")
sends_signals = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGINT to send")


class StallingServer(Server):
    def stall(self, how):
        """Have all later requests meet a long pause, or silence."""
        self.asked_before = len(self.requests)
        if how == "pause":
            self.intercept = lambda *_: PAUSE
        else:
            self.faults += ["silence"] * 9999

    def wait_for_a_stalled_request(self):
        deadline = time.monotonic() + 200
        while len(self.requests) == self.asked_before:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        time.sleep(0.5)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_h5seq.io.remote.rate_limits._limits", {})
    write(tmp_path / "a.h5", x=VALUES, y=np.arange(3000) % 2)
    with StallingServer(tmp_path) as running:
        yield running


def errors_at_end(process):
    try:
        _, errors = process.communicate(timeout=HANG_SECONDS)
    finally:
        process.kill()
    return errors


OPENING = """
    import signal, sys
    from keras_h5seq import H5Array
    signal.signal(signal.SIGINT, signal.default_int_handler)
    H5Array([sys.argv[1]] * 3, "x")
"""


@sends_signals
@pytest.mark.slow
@pytest.mark.parametrize("how", ["pause", "silence"])
def test_ctrl_c_while_files_are_opened(server, tmp_path, how):
    server.stall(how)
    process = start_python(tmp_path, OPENING, f"{server.url}/a.h5")
    server.wait_for_a_stalled_request()
    process.send_signal(signal.SIGINT)
    assert errors_at_end(process).endswith("KeyboardInterrupt\n")


TRAINING = """
    import signal, sys
    import keras
    from keras_h5seq import H5Sequence
    from models import WORKERS, classifier

    def let_the_server_stall(step, logs):
        if step == 0:
            print("training", flush=True)
            sys.stdin.readline()

    if __name__ == "__main__":
        signal.signal(signal.SIGINT, signal.default_int_handler)
        workers = WORKERS[sys.argv[2]]
        loader = H5Sequence(sys.argv[1], "x", "y", batch_size=8, cache=False, **workers)
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=let_the_server_stall)
        classifier(1024).fit(loader, epochs=99, callbacks=[callback], verbose=0)
"""


@sends_signals
@pytest.mark.once
@pytest.mark.parametrize("workers", ["alone", "threads", "processes"])
def test_ctrl_c_while_fit_waits_for_a_batch(server, tmp_path, workers):
    no_memory = {"KERAS_H5SEQ_LOOKAHEAD_BYTES": "0"}  # so that each epoch needs the server
    process = start_python(tmp_path, TRAINING, f"{server.url}/a.h5", workers, env=no_memory)
    assert process.stdout.readline() == "training\n"
    server.stall("pause")
    print(file=process.stdin, flush=True)
    time.sleep(2)
    process.send_signal(signal.SIGINT)
    assert errors_at_end(process).endswith("KeyboardInterrupt\n")


EXITING = """
    import sys, threading
    from keras_h5seq import H5Array
    array = H5Array([sys.argv[1], sys.argv[1] + "?copy=1"], "x")
    print("open", flush=True)
    sys.stdin.readline()
    threading.Thread(target=array.__getitem__, args=(slice(None, None, 50),), daemon=True).start()
    sys.stdin.readline()
"""


@pytest.mark.slow
def test_a_program_does_not_outlive_its_end_for_a_silent_server(server, tmp_path):
    process = start_python(tmp_path, EXITING, f"{server.url}/a.h5")
    assert process.stdout.readline() == "open\n"
    server.stall("silence")
    print(file=process.stdin, flush=True)
    server.wait_for_a_stalled_request()
    errors_at_end(process)
    assert process.returncode == 0


@pytest.mark.parametrize("how", ["pause", "silence"])
def test_closing_an_array_ends_the_wait_of_its_reader(server, how):
    array = H5Array(f"{server.url}/a.h5", "x")
    server.stall(how)
    reader = ThreadPoolExecutor(1)
    rows = reader.submit(array.__getitem__, 2000)
    server.wait_for_a_stalled_request()
    array.close()
    assert isinstance(rows.exception(HANG_SECONDS), CancelledError)
    if how == "silence":
        server.faults.clear()
        assert_same(array[2000], VALUES[2000])


@pytest.mark.parametrize("how", ["pause", "silence"])
def test_closing_a_loader_ends_the_waits_of_its_threads(server, how):
    loader = H5Sequence(f"{server.url}/a.h5", "x", workers=2, batch_size=4)
    before = set(threading.enumerate())
    server.bytes_a_second = 2e6
    epochs = loader.epochs(1)
    batches = next(epochs)
    next(batches)
    server.stall(how)
    server.wait_for_a_stalled_request()
    closer = threading.Thread(target=loader.close, daemon=True)
    closer.start()
    closer.join(HANG_SECONDS)
    names = [thread.name for thread in set(threading.enumerate()) - before]
    assert not closer.is_alive()
    assert not [name for name in names if name.startswith(("keras_h5seq_", "keras_h5seq preload"))]
    epochs.close()


IN_A_THREAD = """
    import threading
    import numpy as np
    from keras_h5seq import H5Sequence

    def count_rows(batches):
        threading.main_thread().join()
        print(sum(len(x) for (x,) in batches))

    if __name__ == "__main__":
        loader = H5Sequence(x=np.arange(999), workers=2, use_multiprocessing=True)
        batches = iter(loader)
        next(batches)
        threading.Thread(target=count_rows, args=(batches,)).start()
"""


@pytest.mark.once
def test_a_thread_of_the_users_may_go_on_after_the_main_one(tmp_path):
    assert run_python(tmp_path, IN_A_THREAD) == f"{999 - 32}\n"
