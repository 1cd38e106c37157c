"""Files on web servers and in S3, all started here on loopback."""

import base64
import gzip
import multiprocessing
import os
import pickle
import sys
import threading
import traceback
import urllib.request
import zipfile

import h5py
import numpy as np
import pytest
from helpers import (
    METHODS,
    THROUGH_H5PY,
    assert_same,
    finish,
    numbered,
    shuffled,
    start_python,
    write,
)

from benchmarks.server import Server
from keras_h5seq import H5Array, H5Sequence, machine, write_h5
from keras_h5seq.cli.main import main
from keras_h5seq.io.remote import stores
from keras_h5seq.io.remote.urls import Url

VALUES = np.random.default_rng(0).random((600, 1024), "f4")
ROWS = shuffled(600, 40)
LAYOUTS = [
    {},
    {"chunks": (7, 1024)},
    {"chunks": (1, 1024), "compression": 1},
    {"chunks": (100, 64), "compression": 1},
    {"chunks": (50, 1024), **THROUGH_H5PY},
]
pytestmark = pytest.mark.filterwarnings("ignore:Each shuffled row")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_h5seq.io.faults.FIRST_PAUSE_SECONDS", 0.001)
    (tmp_path / "served").mkdir()
    write(tmp_path / "served" / "a.h5", x=VALUES, unused=-VALUES, y=np.arange(600))
    with Server(tmp_path / "served") as running:
        yield running


def run_epoch(loader):
    for batches in loader.epochs(1):
        for x, y in batches:
            assert_same(x, VALUES[y])


@pytest.mark.parametrize("cache", ["auto", False])
@pytest.mark.parametrize("options", LAYOUTS)
def test_every_reader(server, options, cache):
    write(server.folder / "b.h5", options, x=VALUES)
    with H5Array(f"{server.url}/b.h5", cache=cache) as array:
        assert_same(array[ROWS], VALUES[ROWS])
        assert_same(pickle.loads(pickle.dumps(array))[-9:], VALUES[-9:])
        assert_same(array.windows(3)[5], VALUES[5:8])
        assert_same(array.patches(512)[[3, 0]], VALUES.reshape(-1, 512)[[3, 0]])
    assert_same(H5Array(f"{server.url}/b.h5", axis=1, cache=cache)[9], VALUES[:, 9])


@pytest.mark.parametrize("cache", ["auto", False])
def test_globs_lists_labels_and_ragged_rows(server, cache):
    for k in (1, 2, 10):
        with h5py.File(write(server.folder / f"part{k}.h5", x=numbered(k)), "a") as file:
            file.attrs["k"] = k
    clips = H5Array(f"{server.url}/part*.h5", stack=True, ragged=True, cache=cache)
    assert clips.attr("k")[:].tolist() == clips.pad().mask()[:].sum(axis=1).tolist() == [1, 2, 10]
    mixed = H5Array([f"{server.url}/part2.h5", server.folder / "part10.h5"], cache=cache)
    assert mixed[::-1].tolist() == [*range(9, -1, -1), 1, 0]
    write_h5(server.folder / "vlen.h5", {"x": clips})
    assert_same(H5Array(f"{server.url}/vlen.h5", cache=cache)[2], numbered(10))


@pytest.mark.parametrize(
    "workers", [{}, {"workers": 2}, {"workers": 2, "use_multiprocessing": True}]
)
def test_each_byte_in_use_is_fetched_about_once(server, workers):
    server.latency = 0.002
    with H5Sequence(f"{server.url}/a.h5", "x", "y", **workers) as loader:
        for view in loader.split(0.25):
            run_epoch(view)
        assert VALUES.nbytes <= (sent := server.sent) < 1.15 * VALUES.nbytes
        run_epoch(loader)
        assert server.sent < sent + 100


def test_a_glance_fetches_little(server):
    assert_same(
        H5Sequence(f"{server.url}/a.h5", "x", batch_size=4, shuffle=False)[1][0], VALUES[4:8]
    )
    assert server.sent < VALUES.nbytes / 10


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("cache", ["auto", False])
def test_other_processes(server, method, cache):
    array = H5Array(f"{server.url}/a.h5", "x", cache=cache)
    array[0]
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert_same(pool.apply_async(array.__getitem__, (ROWS,)).get(120), VALUES[ROWS])


def test_without_a_cache_nothing_is_written(server, temp_folder):
    run_epoch(loader := H5Sequence(f"{server.url}/a.h5", "x", "y", cache=False))
    assert loader.epoch == 1
    assert not list(temp_folder.iterdir())


def shards(server, count, copies=1):
    """Files of 256-byte rows, with their values."""
    values = np.random.default_rng(1).random((count * copies * 2048, 64), "f4")
    for k, rows in enumerate(np.split(np.arange(len(values)), count)):
        write(server.folder / f"shard{k}.h5", x=values[rows])
    return f"{server.url}/shard*.h5", values


def fetched_in_an_epoch(loader, values, counts):
    counts()
    for batches in loader.epochs(1):
        for index, (x,) in enumerate(batches):
            assert_same(x, values[loader.rows(index)])
    return counts().bytes_fetched


def test_without_room_an_epoch_fetches_a_few_passes_and_says_so(server, monkeypatch, counts):
    url, values = shards(server, 2, copies=8)
    monkeypatch.setenv(machine.BUDGET_VARIABLE, str(values.nbytes // 3))
    warning = pytest.warns(UserWarning, match="8.4 MB of 'x' .* each epoch fetches about")
    with H5Sequence(url, batch_size=64, cache=False) as loader, warning as said:
        fetched = [fetched_in_an_epoch(loader, values, counts) for _ in range(2)]
    assert len(said) == 1
    assert max(fetched) < 6 * values.nbytes  # row by row it would be over 30 times


@pytest.mark.skipif(sys.platform == "win32", reason="Wine reports no holes in files")
@pytest.mark.filterwarnings("ignore:.*not all kept on disk")
def test_all_shards_share_one_allowance_and_keep_what_fits(
    server, temp_folder, monkeypatch, counts, limit
):
    url, values = shards(server, 16, copies=2)
    limit(disk=values.nbytes)  # of which caches may take half
    with H5Sequence(url, batch_size=64) as loader:
        fetched = [fetched_in_an_epoch(loader, values, counts)]
        kept = sum(each.stat().st_blocks * 512 for each in temp_folder.iterdir())
        assert 0.4 * values.nbytes < kept <= 0.52 * values.nbytes
        monkeypatch.setenv(machine.BUDGET_VARIABLE, "0")  # so that memory keeps no pages either
        fetched += [fetched_in_an_epoch(loader, values, counts) for _ in range(4)]
    assert sum(fetched[1:]) < 4 * 0.7 * values.nbytes


@pytest.mark.parametrize("fault", ["reset", "short", "silence", 408, 500, 503])
def test_passing_faults_are_retried_up_to_a_limit(server, monkeypatch, fault):
    array = H5Array(f"{server.url}/a.h5", "x", cache=False)
    monkeypatch.setattr(stores, "SILENCE_SECONDS", 0.3 if fault == "silence" else 20)
    server.faults += [fault] * 2
    assert_same(array[300], VALUES[300])
    server.faults += [fault] * 99
    with pytest.raises(OSError, match=f"{server.url}/a.h5 could not be read in 6 attempts"):
        array[400]
    server.faults.clear()
    assert_same(array[400], VALUES[400])


@pytest.mark.parametrize(("status", "error"), [(403, PermissionError), (404, FileNotFoundError)])
def test_lasting_faults_raise_at_once(server, status, error):
    server.faults += [status] * 9
    with pytest.raises(error, match=f"{server.url}/a.h5 .*status {status}"):
        H5Array(f"{server.url}/a.h5", "x")
    assert len(server.requests) == 1


@pytest.mark.parametrize("cache", ["auto", False])
@pytest.mark.parametrize("count", [600, 10])
def test_an_object_that_changes_raises(server, cache, count):
    array = H5Array(f"{server.url}/a.h5", "x", cache=cache)
    array[:5]
    write(server.folder / "a.h5", x=-VALUES[:count], unused=VALUES[:count], y=np.arange(600))
    with pytest.raises(OSError, match="a.h5 has changed"):
        array[[0, 500]]


def test_a_change_is_noticed_though_all_was_fetched(server):
    run_epoch(loader := H5Sequence(f"{server.url}/a.h5", "x", "y"))
    os.utime(server.folder / "a.h5")
    with pytest.raises(OSError, match="a.h5 has changed"):
        run_epoch(loader)


JOB = """
    import os, sys
    from keras_h5seq import H5Array
    if len(sys.argv) > 2:
        from keras_h5seq.io.block_store import BlockStore
        write, left = BlockStore.write, [3]
        def dying(self, pieces):
            left[0] -= 1
            count = write(self, pieces if left[0] else [(at, b"half") for at, _ in pieces])
            left[0] or os._exit(9)
            return count
        BlockStore.write = dying
    array = H5Array(sys.argv[1], "x", cache="kept")
    print(sum(float(array[at : at + 50].sum(dtype="f8")) for at in range(0, 600, 50)))
"""


@pytest.mark.slow
def test_a_kept_cache_bears_kills_crowds_and_changes(server, tmp_path):
    def totals(count):
        jobs = [start_python(tmp_path, JOB, f"{server.url}/a.h5") for _ in range(count)]
        return [float(finish(job)) for job in jobs]

    finish(start_python(tmp_path, JOB, f"{server.url}/a.h5", "die"), 9)
    assert totals(3) == pytest.approx([VALUES.sum(dtype="f8")] * 3)
    server.sent = 0
    assert totals(1) == pytest.approx([VALUES.sum(dtype="f8")])
    assert server.sent < 100
    write(server.folder / "a.h5", x=-VALUES, unused=VALUES, y=np.arange(600))
    assert totals(1) == pytest.approx([-VALUES.sum(dtype="f8")])


@pytest.mark.parametrize("cache", ["auto", False])
def test_a_server_that_ignores_ranges(server, cache):
    server.has_ranges = False
    with pytest.warns(UserWarning, match="a.h5 ignores Range requests"):
        array = H5Array(f"{server.url}/a.h5", "x", cache=cache)
    asked = len(server.requests)
    assert_same(array[ROWS], VALUES[ROWS])
    assert len(server.requests) == asked


def test_secrets_show_nowhere(server, tmp_path, capsys):
    server.token, kept = "hush1", tmp_path / "kept"
    url = f"{server.url.replace('//', '//me:hush2@')}/a.h5?X-Amz-Signature=hush1&a[]=*"
    options = {"cache": kept, "storage_options": {"headers": {"X-Key": "hush3"}}}
    array = H5Array(url, "x", **options)
    assert_same(array[ROWS], VALUES[ROWS])
    shown = [repr(array), repr(H5Sequence(url, "x", **options)), array.names()[0]]
    for key, faults in (("nothing", []), ("x", [403]), ("x", ["reset"] * 99)):
        server.faults[:] = faults
        with pytest.raises((OSError, KeyError)) as raised:
            H5Array(url, key, **options)
        shown += traceback.format_exception(raised.value, limit=0)
    server.faults.clear()
    assert [main(["inspect", url]), main(["inspect", "--json", url])] == [0, 0]
    assert "hush" not in "".join([*shown, *capsys.readouterr()])
    for each in kept.iterdir():
        assert b"hush" not in bytes(each) + each.read_bytes()
        assert each.stat().st_mode & 0o077 == 0 or sys.platform == "win32"


@pytest.mark.parametrize("key", ["link", "soft", "group/x", "virtual", "raw", "*"])
def test_a_remote_file_leads_to_no_local_one(server, tmp_path, key):
    private = write(tmp_path / "private.h5", x=numbered(4))
    with h5py.File(server.folder / "b.h5", "w") as file:
        file["link"], file["group"] = (h5py.ExternalLink(private, name) for name in ("x", "/"))
        file["soft"] = h5py.SoftLink("/group/x")
        layout = h5py.VirtualLayout((4,), "f4")
        layout[:] = h5py.VirtualSource(private, "x", (4,))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", (4,), "u1", external=[(str(private), 0, 4)])
    with pytest.raises(PermissionError, match="b.h5 .* a remote file is never followed"):
        H5Array(f"{server.url}/b.h5", key)


def test_the_commands(server, tmp_path, capsys):
    assert main(["check", f"{server.url}/a.h5", "-x", "x"]) == 0
    assert main(["repack", f"{server.url}/a.h5", "-o", str(tmp_path / "b.h5"), "--keys", "x"]) == 0
    assert_same(H5Array(tmp_path / "b.h5")[:], VALUES)


def test_without_the_extra_the_error_names_it(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    monkeypatch.setattr(stores, "_systems", {})
    with pytest.raises(ImportError, match=r"keras_h5seq\[remote\]"):
        H5Array(f"{server.url}/a.h5")


@pytest.mark.filterwarnings("ignore:.*not all kept on disk")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_s3(tmp_path, s3):
    for k, rows in zip((1, 2, 10), np.split(np.arange(600), 3), strict=True):
        s3.store.put(str(write(tmp_path / "a.h5", x=VALUES[rows], y=rows)), f"bucket/d/{k}.h5")
    for files, cache in (("s3://bucket/d/*.h5", "auto"), ("s3://bucket/d/", False)):
        settings = {"storage_options": s3.options, "cache": cache, "use_multiprocessing": True}
        with H5Sequence(files, "x", "y", workers=2, **settings) as loader:
            run_epoch(loader)
            assert loader.targets().tolist() == list(range(600))
    s3.store.copy("bucket/d/1.h5", "bucket/b.h5")
    array = H5Array("s3://bucket/b.h5", "x", storage_options=s3.options, cache=False)
    s3.store.put(str(tmp_path / "a.h5"), "bucket/b.h5")
    with pytest.raises(OSError, match="s3://bucket/b.h5 has changed"):
        array[100]
    with pytest.raises(FileNotFoundError, match="s3://bucket/d/3.h5 does not exist"):
        H5Array("s3://bucket/d/3.h5", storage_options=s3.options)


def test_a_server_that_sends_only_the_start_of_a_range(server):
    def shorten(path, headers):
        start, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
        headers.replace_header("Range", f"bytes={start}-{min(last, start + 49_999)}")

    server.intercept = shorten
    assert_same(H5Array(f"{server.url}/a.h5", "x")[:], VALUES)


def test_the_proxy_of_the_environment_is_used_unless_it_is_ruled_out(server, monkeypatch):
    passwords = set()

    def forward(address, headers):
        passwords.add(headers["Proxy-Authorization"])
        request = urllib.request.Request(address, headers={"Range": headers["Range"]})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            kept = {name: answer.headers[name] for name in ("Content-Range", "ETag")}
            return answer.status, kept, answer.read()

    with Server(server.folder) as proxy:
        proxy.intercept = forward
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:dummy@"))
        monkeypatch.setattr(stores, "_systems", {})
        assert H5Array(f"{server.url}/a.h5", "y")[:].tolist() == list(range(600))
        assert not proxy.requests  # since `no_proxy` names this host

        monkeypatch.delenv("NO_PROXY")
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.setattr(stores, "_systems", {})
        server.requests.clear()
        assert_same(H5Array(f"{server.url}/a.h5", "x")[ROWS], VALUES[ROWS])
        assert len(proxy.requests) == len(server.requests)
        assert passwords == {"Basic " + base64.b64encode(b"me:dummy").decode()}


@pytest.fixture
def ftp_url(server):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

    Handler.authorizer.add_anonymous(str(server.folder))
    ftp = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop())
    stop = threading.Event()

    def serve():
        while not stop.is_set():
            ftp.serve_forever(timeout=0.01, blocking=False, handle_exit=False)
        ftp.close_all()

    threading.Thread(target=serve, daemon=True).start()
    yield f"ftp://127.0.0.1:{ftp.address[1]}"
    stop.set()


def test_ftp(server, ftp_url):
    for k, rows in enumerate(np.split(np.arange(600), 3)):
        write(server.folder / f"part{k}.h5", x=VALUES[rows], y=rows)
    with H5Sequence(f"{ftp_url}/part*.h5", "x", "y", workers=2, batch_size=8) as loader:
        run_epoch(loader)
        assert loader.targets().tolist() == list(range(600))
    array = H5Array(f"{ftp_url}/a.h5", "x", cache=False)
    os.utime(server.folder / "a.h5", (0, 0))
    with pytest.raises(OSError, match="a.h5 has changed"):
        array[500]
    with pytest.raises(FileNotFoundError, match="b.h5 does not exist"):
        H5Array(f"{ftp_url}/b.h5")


def test_one_member_of_a_large_zip_takes_a_few_requests(server):
    with zipfile.ZipFile(server.folder / "all.zip", "w") as archive:
        member = write(server.folder / "member.h5", x=VALUES[:4])
        for number in range(500):
            archive.write(member, f"{number}.h5")
    assert_same(H5Array(f"zip://250.h5::{server.url}/all.zip")[:], VALUES[:4])
    assert len(server.requests) < 10


def test_only_a_signature_is_left_out_of_an_objects_key():
    def count(*urls):
        return len({Url.of(url, None).key for url in urls})

    assert count("http://h/f?policy=1", "http://h/f?policy=2", "http://h/f?st=1", "http://h/f") == 4
    assert count("abfs://train@a/f", "abfs://test@a/f") == 2
    assert count("http://h/f?Policy=1&Signature=a", "http://h/f?Policy=2&Signature=b") == 1


def test_a_name_that_exists_is_no_glob_and_a_signed_one_is_sent_as_given(server):
    write(server.folder / "run1.h5", x=[1]), write(server.folder / "run[1].h5", x=[2])
    assert H5Array(f"{server.url}/run[1].h5")[:].tolist() == [2]
    server.token = "?Credential=a%2Fb%3a~%7E&Signature=c%2B"
    assert_same(H5Array(f"{server.url}/a.h5{server.token}", "x")[ROWS], VALUES[ROWS])


def test_a_tag_that_is_sometimes_weak_is_no_change(server):
    server.headers = lambda number, own: {**own, "ETag": "W/" * (number % 2) + own["ETag"]}
    assert_same(H5Array(f"{server.url}/a.h5", "x")[ROWS], VALUES[ROWS])


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("name", ["b.h5", "b.h5.gz"])
def test_an_object_with_a_content_encoding(server, has_ranges, name):
    (server.folder / name).write_bytes(gzip.compress((server.folder / "a.h5").read_bytes(), 1))
    server.headers, server.has_ranges = (
        lambda _, own: {**own, "Content-Encoding": "gzip"},
        has_ranges,
    )
    assert_same(H5Array(f"{server.url}/{name}", "x")[ROWS], VALUES[ROWS])
