import contextlib
import multiprocessing.util
import os
import tempfile
from pathlib import Path

import hypothesis
import pytest
from helpers import counting

from keras_h5seq import machine

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Tests talk only to servers that they start, with dummy keys and never through a proxy.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    HF_ENDPOINT="http://127.0.0.1:9",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_PROXY="127.0.0.1",
    no_proxy="127.0.0.1",
)

# Where workers come from a fork server, it imports Keras once for all of them.
if hasattr(os, "fork"):
    multiprocessing.set_forkserver_preload(["keras_h5seq.sequence.h5sequence"])
# The fork server's socket lies in this folder. Made later, it could lie in one that a test removes.
multiprocessing.util.get_temp_dir()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not any(map(item.get_closest_marker, ("keras", "once", "slow"))):
            item.add_marker(pytest.mark.quick)
    # Whole programs take longest. If one came last, the other test processes would wait for it.
    items.sort(key=lambda item: not item.get_closest_marker("once"))


@pytest.fixture
def temp_folder(monkeypatch):
    """An empty folder that serves as the system's temporary one, in child processes too."""
    with tempfile.TemporaryDirectory() as folder:  # `tmp_path` is too long for a socket's name
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


@pytest.fixture
def counts():
    """A function that gives the I/O counts, of forked workers too, since it was last called."""
    with counting() as since:
        yield since


@pytest.fixture
def s3():
    from s3 import S3

    with S3() as running:
        yield running


@pytest.fixture
def limit():
    """`limit(memory=...)` has the package assume such a machine until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda **assumed: stack.enter_context(machine.limits(**assumed))


@pytest.fixture(autouse=True)
def _start_method(request):
    """Tests marked `forks` have workers forked, which from Python 3.14 is not the default."""
    before = multiprocessing.get_start_method(allow_none=True)
    if request.node.get_closest_marker("forks"):
        if not hasattr(os, "fork"):
            pytest.skip("this system cannot fork")
        multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
