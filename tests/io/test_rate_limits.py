"""Servers that limit the rate of requests or redirect them, and the Hugging Face Hub, imitated."""

import email.utils
import hashlib
import json
import math
import shutil
import socket
import time
import warnings

import aiohttp
import numpy as np
import pytest
from helpers import assert_same, shuffled, write

from benchmarks.server import Server
from keras_h5seq import H5Array, H5Sequence

VALUES = np.random.default_rng(0).random((3000, 1024), "f4")
ROWS = shuffled(3000, 40)

pytestmark = pytest.mark.filterwarnings("ignore:.*not all kept on disk")


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    write(tmp_path / "served" / "a.h5", x=VALUES, y=np.arange(3000))
    with Server(tmp_path / "served") as running:
        yield running


@pytest.fixture
def storage(tmp_path):
    """A second server, to which the first redirects."""
    (tmp_path / "storage").mkdir()
    with Server(tmp_path / "storage") as running:
        yield running


@pytest.fixture(autouse=True)
def _forget_servers(monkeypatch):
    """A later test's server may get the same port."""
    monkeypatch.setattr("keras_h5seq.io.remote.rate_limits._limits", {})


class Limit:
    """Allows so many requests, and then refuses all for two seconds."""

    def __init__(self, allowed, headers_for):
        self.allowed = self.left = allowed
        self.headers_for = headers_for
        self.resume_at = None
        self.pauses = 0

    def __call__(self, path, headers):
        if self.resume_at and time.time() >= self.resume_at:
            self.resume_at = None
            self.left = self.allowed
        self.left -= 1
        if self.left >= 0:
            return None
        if self.resume_at is None:
            self.resume_at = int(time.time()) + 2
            self.pauses += 1
        return 429, self.headers_for(math.ceil(self.resume_at - time.time())), b""


def in_seconds(seconds):
    return {"Retry-After": str(seconds)}


def as_a_date(seconds):
    return {"Retry-After": email.utils.formatdate(time.time() + seconds, usegmt=True)}


def as_a_policy(seconds):
    return {"RateLimit": f'"api";r=7;t=999, "resolvers";r=0;t={seconds}'}


@pytest.mark.parametrize(
    ("headers_for", "cache"),
    [
        (in_seconds, "auto"),
        (in_seconds, False),
        (as_a_date, "auto"),
        (as_a_policy, "auto"),
        (lambda seconds: {}, "auto"),
    ],
)
def test_one_pause_and_one_warning_and_then_few_requests(server, monkeypatch, headers_for, cache):
    monkeypatch.setattr("keras_h5seq.io.faults.FIRST_PAUSE_SECONDS", 0.001)
    # With no limit, the file takes about twenty requests, or eight without a cache.
    server.intercept = limit = Limit(8 if cache else 5, headers_for)
    loader = H5Sequence(f"{server.url}/a.h5", "x", "y", batch_size=64, cache=cache)
    with loader, pytest.warns(UserWarning, match="a.h5 limits the rate of requests") as said:
        epochs = [list(batches) for batches in loader.epochs(2)]
    for x, y in epochs[0] + epochs[1]:
        assert_same(x, VALUES[y])
    assert len([warning for warning in said if "rate" in str(warning.message)]) == 1
    assert limit.pauses == 1
    assert len(server.requests) < 300


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="this system cannot change its time zone")
@pytest.mark.parametrize(
    "form", ["%a, %d %b %Y %H:%M:%S GMT", "%A, %d-%b-%y %H:%M:%S GMT", "%a %b %e %H:%M:%S %Y"]
)
def test_a_date_to_wait_for_is_in_gmt(server, form):
    in_two_hours = time.strftime(form, time.gmtime(time.time() + 7250))
    server.intercept = lambda *_: (429, {"Retry-After": in_two_hours}, b"")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EST5")
        time.tzset()
        with pytest.raises(OSError, match="limits the rate") as raised:
            H5Array(f"{server.url}/a.h5", "x")
    time.tzset()
    assert "wait of 7,2" in str(raised.value)


def refusing(count, intercept, is_meant):
    """Answers 429 to the first `count` requests that are meant, and leaves the rest as they are."""
    refusals = [(429, {}, b"")] * count

    def answer(path, headers):
        if refusals and is_meant(path):
            return refusals.pop()
        return intercept(path, headers)

    return answer


def test_a_limit_on_a_listing(server, monkeypatch):
    monkeypatch.setattr("keras_h5seq.io.faults.FIRST_PAUSE_SECONDS", 0.001)
    server.intercept = refusing(8, server.intercept, lambda path: path == "/")
    with pytest.warns(UserWarning, match="limits the rate"):
        assert len(H5Array(f"{server.url}/", "y")) == 3000


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
@pytest.mark.parametrize("marker", ["prefix=", "a.h5"])
def test_s3_asks_to_slow_down(server, s3, monkeypatch, marker):
    monkeypatch.setattr("keras_h5seq.io.remote.rate_limits._LONGEST_GUESSED_PAUSE_SECONDS", 0.01)
    s3.store.put(str(server.folder / "a.h5"), "bucket/d/a.h5")
    array = H5Array("s3://bucket/d/", "x", storage_options=s3.options, cache=False)
    s3.refuse(marker, 503, "SlowDown", times=8)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert_same(array[2000], VALUES[2000])
        assert len(H5Array("s3://bucket/d/", "y", storage_options=s3.options)) == 3000
    assert any("limits the rate" in str(warning.message) for warning in said)


def test_a_wait_past_the_limit_is_refused_at_once(server):
    server.intercept = lambda *_: (429, in_seconds(3600), b"")
    with pytest.raises(OSError, match="a.h5 could not be read.* 3,600 s .* at most 900 s"):
        H5Array(f"{server.url}/a.h5", "x")
    assert len(server.requests) == 1


@pytest.mark.filterwarnings("ignore:.*limits the rate")
def test_short_pauses_without_end_add_up_to_the_limit(server, monkeypatch):
    monkeypatch.setattr("keras_h5seq.io.remote.rate_limits.LONGEST_WAIT_SECONDS", 1.5)
    server.intercept = lambda *_: (503, in_seconds(1), b"")
    with pytest.raises(OSError, match="a.h5 could not be read.* limits the rate"):
        H5Array(f"{server.url}/a.h5", "x")
    assert len(server.requests) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("is_in_session", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"Authorization": "Bearer hush"}},
        {"headers": {"X-Api-Key": "hush", "User-Agent": "hush"}},
        {"cookies": {"session": "hush"}},
    ],
    ids=str,
)
def test_a_redirects_target_is_reused_while_it_holds_and_gets_no_headers_of_the_user(
    server, storage, options, is_in_session
):
    shutil.copy(server.folder / "a.h5", storage.folder / "blob")
    server.token = "hush"  # without it, the server refuses
    storage.token = "signature=first"
    seen = []
    storage.intercept = lambda _, headers: seen.append(str(headers))

    def redirect(path, headers):
        if "hush" in str(headers):
            return 302, {"Location": f"{storage.url}/blob?{storage.token}"}, b""

    server.intercept = redirect
    if is_in_session:
        options = {"client_kwargs": options}
    array = H5Array(f"{server.url}/a.h5", "x", cache=False, storage_options=options)
    assert_same(array[ROWS], VALUES[ROWS])
    asked_at_first = len(server.requests)
    storage.token = "signature=second"
    for row in range(1000, 2000, 100):
        assert_same(array[row], VALUES[row])
    assert seen
    assert "hush" not in "".join(seen)
    assert (asked_at_first, len(server.requests)) == (1, 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_password_of_a_session_and_the_headers_of_a_listing_stay_at_their_origin(
    server, storage
):
    shutil.copy(server.folder / "a.h5", storage.folder / "a.h5")
    seen = []
    storage.intercept = lambda _, headers: seen.extend(headers.keys())
    server.intercept = lambda path, _: (302, {"Location": storage.url + path}, b"")
    client = {"auth": aiohttp.BasicAuth("me", "hush")}
    options = {"headers": {"X-Api-Key": "hush"}, "client_kwargs": client}
    array = H5Array(f"{server.url}/", "x", storage_options=options)
    assert_same(array[ROWS], VALUES[ROWS])
    assert "/" in storage.requests
    assert not {"X-Api-Key", "Authorization"} & set(seen)


def test_a_redirect_within_one_origin_keeps_the_headers(server):
    server.token = "hush"
    moved = (302, {"Location": "/a.h5"}, b"")
    server.intercept = lambda path, _: moved if path == "/old.h5" else None
    options = {"headers": {"X-Api-Key": "hush"}}
    array = H5Array(f"{server.url}/old.h5", "x", storage_options=options)
    assert_same(array[ROWS], VALUES[ROWS])


@pytest.mark.parametrize("fault", ["reset", "short"])
def test_a_redirects_target_that_hangs_up_is_given_up(server, storage, monkeypatch, fault):
    monkeypatch.setattr("keras_h5seq.io.faults.FIRST_PAUSE_SECONDS", 0.001)
    shutil.copy2(server.folder / "a.h5", storage.folder / "a.h5")
    server.intercept = lambda path, _: (302, {"Location": storage.url + path}, b"")
    array = H5Array(f"{server.url}/a.h5", "x", cache=False)
    server.intercept = lambda *_: None
    storage.faults += [fault] * 999
    assert_same(array[ROWS], VALUES[ROWS])


class Hub:
    """The dataset repository `lab/data`, whose one file lies on the storage server."""

    def __init__(self, storage):
        self.storage = storage
        self.tokens = set()

    def commit(self, values):
        path = write(self.storage.folder / "upload", x=values)
        self.blob = hashlib.sha1(path.read_bytes()).hexdigest()
        self.size = path.rename(path.with_name(self.blob)).stat().st_size

    def __call__(self, path, headers):
        self.tokens.add(headers["Authorization"])
        path = path.partition("?")[0]
        listing = [{"type": "file", "path": "train.h5", "size": self.size, "oid": self.blob}]
        if path == "/datasets/lab/data/resolve/main/train.h5":
            return 302, {"Location": f"{self.storage.url}/{self.blob}"}, b""
        if path.startswith(("/api/datasets/lab/data/tree/", "/api/datasets/lab/data/paths-info/")):
            return 200, {}, json.dumps(listing).encode()
        if path.startswith("/api/datasets/lab/data"):
            return 200, {}, json.dumps({"id": "lab/data", "sha": self.blob}).encode()
        return 404, {}, b""


@pytest.fixture
def hub(server, storage, monkeypatch):
    pytest.importorskip("huggingface_hub")
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    server.intercept = hub = Hub(storage)
    hub.options = {"storage_options": {"endpoint": server.url, "token": "hf_dummy"}}
    hub.commit(VALUES)
    return hub


@pytest.mark.parametrize("name", ["train.h5", "*.h5"])
def test_the_hub_is_asked_only_for_the_ranges(hub, storage, name):
    array = H5Array(f"hf://datasets/lab/data/{name}", cache=False, **hub.options)
    assert_same(array[ROWS], VALUES[ROWS])
    assert storage.sent < 5 * VALUES[ROWS].nbytes
    assert hub.tokens == {"Bearer hf_dummy"}


@pytest.mark.parametrize("has_link_expired", [False, True])
def test_two_commits_of_one_size_never_mix(hub, storage, has_link_expired):
    loader = H5Sequence("hf://datasets/lab/data/train.h5", cache=False, **hub.options)
    if has_link_expired:
        (storage.folder / hub.blob).unlink()
    hub.commit(-VALUES)
    changed = pytest.raises(OSError, match="hf://datasets/lab/data/train.h5 has changed")
    if has_link_expired:
        with changed:
            loader[0]
        return
    assert_same(loader[0][0], VALUES[loader.rows(0)])
    time.sleep(0.01)
    with changed:
        next(loader.epochs(1))


def test_a_file_that_the_hub_lacks(hub):
    with pytest.raises(FileNotFoundError, match="hf://datasets/lab/data/test.h5 does not exist"):
        H5Array("hf://datasets/lab/data/test.h5", **hub.options)


@pytest.mark.parametrize("name", ["train.h5", "*.h5"])
def test_a_limit_on_the_hubs_api(hub, server, monkeypatch, name):
    monkeypatch.setattr("keras_h5seq.io.faults.FIRST_PAUSE_SECONDS", 0.001)
    server.intercept = refusing(8, hub, lambda path: path.startswith("/api/"))
    with pytest.warns(UserWarning, match="limits the rate"):
        assert len(H5Array(f"hf://datasets/lab/data/{name}", **hub.options)) == 3000


def test_the_hubs_token_beside_a_netrc_entry(hub, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password dummy")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    array = H5Array("hf://datasets/lab/data/train.h5", **hub.options)
    assert_same(array[ROWS], VALUES[ROWS])
    assert hub.tokens == {"Bearer hf_dummy"}
