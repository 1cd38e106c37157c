"""A contender in a process of its own, so that no other's memory or threads can slow it down."""

import contextlib
import os
import pickle
import subprocess
import sys

import cloudpickle


@contextlib.contextmanager
def started(contender, backend, release=None):
    """Yields a function that has the contender take a turn, and returns the seconds of that turn.

    Args:
        contender: A function that returns an iterator, which takes a turn for each of its items.
        release: A folder with the version of the package to use. By default it is the present one.
    """
    command = [sys.executable, "-m", __name__, *filter(None, [release])]
    environment = {**os.environ, "KERAS_BACKEND": backend, "PYTHONWARNINGS": "ignore"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        _send(contender, process.stdin)

        def take_turn():
            _send("go", process.stdin)
            return pickle.load(process.stdout)

        yield take_turn
        _send("stop", process.stdin)


def _send(message, stream):
    cloudpickle.dump(message, stream)
    stream.flush()


def _serve():
    sys.path[:0] = sys.argv[1:]
    answers = sys.stdout.buffer
    sys.stdout = sys.stderr
    contender = pickle.load(sys.stdin.buffer)
    turns = contender()
    while pickle.load(sys.stdin.buffer) == "go":
        _send(next(turns), answers)
    turns.close()


if __name__ == "__main__":
    _serve()
