"""Compressed files, and members of zip and tar archives, read as they were downloaded."""

import bz2
import gc
import gzip
import lzma
import multiprocessing
import os
import tarfile
import zipfile

import h5py
import numpy as np
import pytest
from helpers import THROUGH_H5PY, assert_same, numbered, shuffled, write

from benchmarks.server import Server
from keras_h5seq import H5Array, H5Sequence
from keras_h5seq.cli.main import main

X, ROWS = numbered(30, 64), shuffled(30)
NAMES = ["d/1.h5", "d/2.h5", "d/10.h5"]
KINDS = {
    "zip": zipfile.ZIP_STORED,
    "deflated.zip": zipfile.ZIP_DEFLATED,
    "tar": "w",
    "tar.gz": "w:gz",
}


def packed(folder, kind, values=X, options=None, name="a", names=NAMES):
    """An archive of three shards, and how a URL for it starts."""
    path, is_zip = folder / f"{name}.{kind}", kind.endswith("zip")
    with (
        zipfile.ZipFile(path, "w", KINDS[kind])
        if is_zip
        else tarfile.open(path, KINDS[kind]) as archive
    ):
        for member, rows in zip(names, np.split(np.arange(30), len(names)), strict=True):
            shard = write(folder / "shard", options, x=values[rows])
            with h5py.File(shard, "a") as file:
                file["y"], file["text"] = rows, [f"row {row}" for row in rows]
            (archive.write if is_zip else archive.add)(shard, member)
    shard.unlink()
    return path, "zip" if is_zip else "tar"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [None, {"chunks": (1, 64), "compression": 1}, THROUGH_H5PY])
def test_members_give_their_files_values(tmp_path, temp_folder, kind, options):
    path, scheme = packed(tmp_path, kind, options=options and {"chunks": (1, 64), **options})
    with H5Array(f"{scheme}://d/*.h5::{path}", "x", cache=False) as array:
        assert_same(array[ROWS], X[ROWS])
        assert len(list(temp_folder.iterdir())) == 3 * (kind not in ("zip", "tar"))
        assert array.names(r"(\d+)\.h5")[::10].tolist() == ["1", "2", "10"]
    assert not list(temp_folder.iterdir())
    assert_same(array[ROWS], X[ROWS])
    assert H5Array(f"{scheme}://**/10.h5::{path}", "text")[0] == b"row 20"
    assert H5Array(f"{scheme}://d::{path}", "y", stack=True).shape == (3, 10)


@pytest.mark.parametrize("kind", ["tar", "deflated.zip"])
def test_a_spawned_worker_reads_members(tmp_path, kind):
    path, scheme = packed(tmp_path, kind)
    array = H5Array(f"{scheme}://d/*.h5::{path}", "x")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same(pool.apply(array.__getitem__, (ROWS,)), X[ROWS])


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_is_unpacked_once(tmp_path, suffix, codec):
    plain, path = write(tmp_path / "plain", x=X, y=np.arange(30)), tmp_path / f"a.h5.{suffix}"
    path.write_bytes(codec.compress(plain.read_bytes()))
    inodes = set()
    for files in (path, tmp_path):
        with H5Sequence(files, "x", "y", cache=tmp_path / "kept") as loader:
            assert_same(loader[0][0], X[loader[0][1]])
        inodes |= {e.stat().st_ino for e in (tmp_path / "kept").iterdir() if not e.suffix}
    assert len(inodes) == 1
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(OSError, match=f"a.h5.{suffix} cannot be read as a {suffix} archive"):
        H5Array(path, "x")
    assert_same(H5Array(plain.replace(path), "x")[:], X)  # as a browser may leave it


@pytest.mark.parametrize("kind", KINDS)
def test_archives_with_the_same_names_share_nothing(tmp_path, kind):
    paths = [packed(tmp_path, kind, sign * X, name=name) for sign, name in ((1, "a"), (-1, "b"))]
    for _ in range(2):
        a, b = (H5Array(f"{s}://d/1.h5::{p}", "x", cache=tmp_path / "kept") for p, s in paths)
        assert_same(np.stack([a[:], b[:]]), np.stack([X[:10], -X[:10]]))
    os.utime(paths[0][0], (0, 0))
    with pytest.raises(OSError, match=f"a.{kind} has changed"):
        a[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_remote_archive(tmp_path, kind, capsys):
    path, scheme = packed(tmp_path, kind)
    with Server(tmp_path) as server:
        url = f"{scheme}://d/*.h5::{server.url}/{path.name}?Signature=hush"
        assert_same((array := H5Array(url, "x"))[ROWS], X[ROWS])
        assert main(["inspect", url]) == 0
    assert "hush" not in repr(array) + capsys.readouterr().out


def test_what_does_not_fit_is_refused_and_leaves_nothing(tmp_path, temp_folder, limit):
    large = write(tmp_path / "large.h5", x=np.zeros(2**21))
    (tmp_path / "a.h5.gz").write_bytes(gzip.compress(large.read_bytes(), 1))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(large, "a.h5")
    limit(disk=10**7)
    for files in (tmp_path / "a.h5.gz", f"zip://a.h5::{tmp_path / 'a.zip'}"):
        with pytest.raises(
            OSError, match="cannot be unpacked: it needs 16.8 MB more.* 10.0 MB free"
        ):
            H5Array(files)
        assert not list(temp_folder.iterdir())


def test_a_members_name_is_no_path_and_its_links_lead_nowhere(tmp_path, temp_folder):
    path, _ = packed(tmp_path, "tar.gz", names=["../../out.h5"])
    assert len(H5Array(f"tar://**/*.h5::{path}", "x")) == 30
    gc.collect()
    assert not (temp_folder / "../../out.h5").exists()
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["x"] = h5py.ExternalLink(str(write(tmp_path / "private.h5", x=X)), "x")
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.write(tmp_path / "b.h5", "b.h5")
    with pytest.raises(PermissionError, match="nor is one in an archive"):
        H5Array(f"zip://b.h5::{tmp_path / 'b.zip'}", "x")
    with pytest.raises(
        FileNotFoundError, match="No member of .*b.zip matches 'c.h5'. It holds 'b.h5'"
    ):
        H5Array(f"zip://c.h5::{tmp_path / 'b.zip'}")


def test_inspect_suggests_a_glob_over_the_members(tmp_path, capsys, monkeypatch):
    packed(tmp_path, "deflated.zip")
    monkeypatch.chdir(tmp_path)
    assert main(["inspect", "zip://**/*.h5::a.deflated.zip"]) == 0
    assert "'zip://d/*.h5::" in capsys.readouterr().out
