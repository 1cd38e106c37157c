"""Globs and folders give all their files or an error, on a disk and on a server."""

import errno
import glob
import gzip
import lzma
import os
import tarfile

import h5py
import pytest
from helpers import write
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.server import Server
from keras_h5seq import H5Array
from keras_h5seq.cli.main import main

FOLDERS = ["a", "b", "c"]


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("keras_h5seq.io.faults.FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def tree(tmp_path):
    """The folders a, b and c, each with one file that holds the folder's number."""
    for number, name in enumerate(FOLDERS):
        (tmp_path / "tree" / name).mkdir(parents=True)
        write(tmp_path / "tree" / name / "part.h5", x=[number])
    return tmp_path / "tree"


def values(files, **options):
    return H5Array(files, "x", **options)[:].tolist()


def fail_to_list(server, name, faults):
    """Have the next requests for the listing of one folder meet these faults."""

    def intercept(path, headers):
        if faults and path == f"/{name}/":
            return faults.pop(0), {}, b""

    server.intercept = intercept


@settings(max_examples=150)
@given(
    paths=st.lists(
        st.lists(st.sampled_from(["a", "b1", ".c"]), max_size=3), min_size=1, max_size=8
    ),
    parts=st.lists(st.sampled_from(["a", ".c", "*", "**", "b?", "[ab]*", ".*"]), max_size=3),
    last=st.sampled_from(["*.h5", "**", "[x].h5"]),
)
def test_a_glob_finds_what_python_does(tmp_path_factory, paths, parts, last):
    root = tmp_path_factory.mktemp("glob")
    for folders in paths:
        root.joinpath(*folders).mkdir(parents=True, exist_ok=True)
        write(root.joinpath(*folders, "x.h5"), x=[1])
    pattern = os.path.join(root, *parts, last)
    expected = set(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    try:
        found = H5Array(pattern).names("(.*):/x")[:].tolist()
    except FileNotFoundError:
        found = []
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("pattern", ["*/*.h5", "**/*.h5"])
def test_a_folder_on_a_disk_that_cannot_be_listed(tree, monkeypatch, pattern):
    scandir = os.scandir

    def failing(path):
        if os.path.basename(os.path.normpath(path)) in ("b", "lost+found"):
            raise OSError(errno.EIO, "Input/output error")
        return scandir(path)

    (tree / "lost+found").mkdir()
    monkeypatch.setattr(os, "scandir", failing)
    with pytest.raises(OSError, match=r"b. cannot be listed \(Input/output error\)"):
        H5Array(tree / pattern)
    assert values(tree / "[ac]" / "*.h5") == [0, 2]
    (tree / "b").rename(tree / "b2")
    assert values(tree / pattern) == [0, 1, 2]


@pytest.mark.parametrize("pattern", ["*/*.h5", "**/*.h5"])
def test_a_listing_on_the_web_is_asked_again_or_raises(tree, pattern):
    with Server(tree) as server:
        fail_to_list(server, "b", [503, 500])
        assert values(f"{server.url}/{pattern}") == [0, 1, 2]
        for status in (403, 404, 500):
            fail_to_list(server, "b", [status] * 99)
            with pytest.raises(OSError, match=f"{server.url}/b/ "):
                H5Array(f"{server.url}/{pattern}")
        assert values(f"{server.url}/[ac]/*.h5") == [0, 2]


def test_a_listing_that_is_reset_twice(tree):
    def reset_after_the_top_folder(path, headers):
        if path == "/" and server.requests.count("/") == 1:
            server.faults += ["reset"] * 6

    with Server(tree, latency=0.01) as server:
        server.intercept = reset_after_the_top_folder
        assert values(f"{server.url}/*/*.h5") == [0, 1, 2]


def test_a_name_that_cannot_be_asked_for_is_not_taken_for_a_glob(tmp_path):
    write(tmp_path / "run1.h5", x=[1])
    write(tmp_path / "run[1].h5", x=[2])
    with Server(tmp_path) as server:
        server.intercept = lambda path, _: (500, {}, b"") if "[" in path else None
        with pytest.raises(OSError, match="could not be read in 6 attempts"):
            H5Array(f"{server.url}/run[1].h5")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_a_listing_in_s3_is_asked_again_or_raises(tree, s3):
    for name in FOLDERS:
        s3.store.put(str(tree / name / "part.h5"), f"bucket/{name}/part.h5")
    options = {"storage_options": s3.options}
    s3.refuse("prefix=b/", 503, "ServiceUnavailable", times=1)
    assert values("s3://bucket/*/*.h5", **options) == [0, 1, 2]
    s3.refuse("prefix=b/", 403, "AccessDenied", times=99)
    with pytest.raises(PermissionError, match="s3://bucket/b/ may not be read"):
        H5Array("s3://bucket/*/*.h5", **options)
    assert values("s3://bucket/[ac]/*.h5", **options) == [0, 2]
    assert values("s3://bucket/**/*.h5", **options) == [0, 1, 2]


@pytest.mark.parametrize("pattern", ["", "*.*"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_plain_and_compressed_files_side_by_side(tmp_path, pattern, is_remote):
    plain = write(tmp_path / "a.h5", x=[0])
    (tmp_path / "a.h5.gz").write_bytes(gzip.compress(plain.read_bytes()))
    unpacked = write(tmp_path / "b.h5", x=[1])
    (tmp_path / "b.h5.gz").write_bytes(gzip.compress(unpacked.read_bytes()))
    (tmp_path / "b.h5.xz").write_bytes(lzma.compress(unpacked.read_bytes()))
    unpacked.unlink()
    write(tmp_path / "c.nwb", x=[2])
    with Server(tmp_path) as server:
        folder = server.url if is_remote else tmp_path
        assert values(f"{folder}/{pattern}") == [0, 1, 2]


def test_globs_that_overlap_give_each_file_once(tree):
    assert values([tree / "[ab]" / "*.h5", tree / "[bc]" / "*.h5"]) == [0, 1, 2]
    assert values([tree / "*" / "*.h5", tree / "a" / "part.h5"]) == [1, 2, 0]
    with Server(tree) as server:
        assert values([f"{server.url}/a/", f"{server.url}/*/*.h5"]) == [0, 1, 2]
    assert values([tree / "a" / "part.h5"] * 2) == [0, 0]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_to_a_shard_is_no_second_shard(tree, link):
    link(tree / "b" / "part.h5", tree / "b" / "latest.h5")
    (tree / "a_link").symlink_to(tree / "c")
    (tree / "c" / "up").symlink_to(tree)
    assert values(tree / "b") == values((tree / "b").glob("*.h5")) == [1]
    assert values(tree / "*" / "*.h5") == values(tree / "**" / "*.h5") == [0, 1, 2]


def test_a_link_to_a_shard_in_a_tar(tree):
    (tree / "b" / "latest.h5").symlink_to("part.h5")
    with tarfile.open(tree / "b.tar", "w") as archive:
        archive.add(tree / "b", "b")
    assert values(f"tar://b/*.h5::{tree / 'b.tar'}") == [1]


def test_links_into_a_cache_all_count(tree, tmp_path):
    for name in ("first.h5", "second.h5"):
        (tmp_path / name).symlink_to(tree / "b" / "part.h5")
    assert values(tmp_path) == [1, 1]


@pytest.mark.parametrize("kind", ["virtual", "link"])
@pytest.mark.parametrize("options", [{}, {"chunks": (1,)}])
def test_an_index_beside_its_sources_is_refused(tmp_path, kind, options):
    shards = [write(tmp_path / f"part{number}.h5", options, x=[number]) for number in range(3)]
    with h5py.File(tmp_path / "all.h5", "w") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink("part0.h5", "x")
        else:
            layout = h5py.VirtualLayout((1,), int)
            layout[:] = h5py.VirtualSource("part0.h5", "x", (1,))
            file.create_virtual_dataset("x", layout)
    with pytest.raises(ValueError, match="all.h5 is only an index.*part0.h5 is one of those"):
        H5Array(tmp_path, "x")
    assert main(["repack", str(tmp_path), "-o", str(tmp_path / "out" / "a.h5")]) == 2
    assert values([tmp_path / "all.h5", *shards[1:]]) == [0, 1, 2]
