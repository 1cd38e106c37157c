"""Files and programs for tests. Nothing here imports Keras."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest

from keras_h5seq import counters

ROOT = Path(__file__).parent.parent
# A filter that has no direct reader.
THROUGH_H5PY = dict(hdf5plugin.BZip2())
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

needs_ulimit = pytest.mark.skipif(os.name == "nt", reason="Windows has no resource limits")
changes_open_files = pytest.mark.skipif(
    os.name == "nt", reason="Windows lets no one cut, replace or remove a file that is in use"
)
# The exit status after `os.kill(pid, 9)`, which ends a program with no clean-up on every system.
KILLED_STATUS = 9 if os.name == "nt" else -9
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
# For tests whose workers must be forks, to be counted or to inherit a patch.
forks = [needs_fork, pytest.mark.forks]
METHODS = [pytest.param("fork", marks=needs_fork), "spawn"]


def write(path, options=None, **datasets):
    """A file written by plain h5py; `options` go to every `create_dataset`."""
    with h5py.File(path, "w") as file:
        for key, values in datasets.items():
            file.create_dataset(key, data=values, **(options or {}))
    return path


def numbered(*shape, dtype="f4", start=0):
    """An array in which every value is different."""
    return np.arange(start, start + np.prod(shape)).reshape(shape).astype(dtype)


def shuffled(count, size=None):
    return np.random.default_rng(0).integers(count, size=size or 2 * count)


@contextlib.contextmanager
def counting():
    """Yields a function that gives the I/O counts since it was last called."""
    latest = [counters.totals()]

    def counts():
        before, latest[0] = latest[0], counters.totals()
        return counters.Counts(*np.subtract(latest[0], before).tolist())

    yield counts


def is_read_directly(array):
    """Whether the array's bytes are read by this package, and not through h5py."""
    with counting() as counts:
        array[:]
        return counts().bytes_read > 0


def assert_same(actual, expected):
    """Equal values, shape and dtype, byte order aside."""
    assert actual.dtype == expected.dtype.newbyteorder("=")
    assert actual.shape == expected.shape
    if expected.dtype.names:
        for name in expected.dtype.names:
            assert_same(actual[name], expected[name])
    elif expected.dtype == object:
        for one, other in zip(actual.ravel(), expected.ravel(), strict=True):
            np.testing.assert_array_equal(one, other)
    else:
        np.testing.assert_array_equal(actual, expected)


def start_python(folder, code, *arguments, env=None):
    script = Path(folder) / f"program_{abs(hash(code))}.py"
    if not script.exists():
        script.write_text(textwrap.dedent(code))
    return subprocess.Popen(
        [sys.executable, str(script), *map(str, arguments)],
        cwd=folder,
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
            **(env or {}),
        },
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, output + errors
    return output


def run_python(folder, code, *arguments, env=None, status=0):
    return finish(start_python(folder, code, *arguments, env=env), status)
