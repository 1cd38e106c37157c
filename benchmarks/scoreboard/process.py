"""A contender in a process of its own, so that no other's memory or threads can slow it down.

Importing Keras takes longer than most races. So each backend has a server that imports it once, and
forks a contender for each connection.
"""

import contextlib
import gc
import importlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile

import cloudpickle


@contextlib.contextmanager
def fork_server(backend):
    """Yields the address of a new server."""
    command = [sys.executable, "-m", __name__]
    environment = {**os.environ, "KERAS_BACKEND": backend, "PYTHONWARNINGS": "ignore"}
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            server = subprocess.Popen(command, env=environment, stdin=listener, stdout=sys.stderr)
        with server:
            try:
                yield address
            finally:
                server.terminate()


@contextlib.contextmanager
def started(contender, server_address, release=None):
    """Yields a function that has the contender take a turn, and returns the seconds of that turn.

    Args:
        contender: A function that returns an iterator, which takes a turn for each of its items.
        release: A folder with the version of the package to use. By default it is the present one.
    """
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rwb") as stream:
        connection.connect(server_address)
        _send(release, stream)
        _send(contender, stream)

        def take_turn():
            _send("go", stream)
            return pickle.load(stream)

        yield take_turn
        _send("stop", stream)
        stream.read()  # which returns once the process has ended


def _send(message, stream):
    cloudpickle.dump(message, stream)
    stream.flush()


def _fork_for_each_connection():
    """Returns in each fork, with the file descriptor of its connection."""
    listener = socket.socket(fileno=sys.stdin.fileno())
    while True:
        connection, _ = listener.accept()
        with connection:
            if os.fork() == 0:
                return connection.detach()


def _take_turns(descriptor):
    with open(descriptor, "rb", closefd=False) as requests:
        if release := pickle.load(requests):
            sys.path.insert(0, release)
        contender = pickle.load(requests)
        with contextlib.closing(contender()) as turns:
            while pickle.load(requests) == "go":
                os.write(descriptor, pickle.dumps(next(turns)))


if __name__ == "__main__":
    importlib.import_module("keras")
    _take_turns(_fork_for_each_connection())
    gc.freeze()  # or Python would spend seconds on Keras's objects before it exits
