"""An archive gives the shards that its unpacked folder would, or an error."""

import glob
import gzip
import io
import os
import tarfile
import zipfile

import fsspec
import h5py
import numpy as np
import pytest
from helpers import assert_same, numbered, write

from keras_h5seq import H5Array, system

MODES = {"tar": "w", "tar.gz": "w:gz"}


def shard(number):
    stream = io.BytesIO()
    write(stream, x=np.full(2, number))
    return stream.getvalue()


def tar_of(path, members, mode="w"):
    """`members` has a shard's number for a file, and a type and a target for a link."""
    with tarfile.open(path, mode) as archive:
        for name, member in members.items():
            info = tarfile.TarInfo(name)
            content = b""
            if isinstance(member, int):
                content = shard(member)
            else:
                info.type, info.linkname = member
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def shards_in(files, **options):
    with H5Array(files, "x", **options) as array:
        return array[::2].tolist()


def test_a_flipped_bit_in_a_compressed_tar_fails_its_checksum(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=50_000, dtype="u1")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(write(tmp_path / "a.h5", x=noise), "a.h5")
    sound = (tmp_path / "a.tar.gz").read_bytes()
    for position in range(2000, 50_000, 6000):
        damaged = bytearray(sound)
        damaged[position] ^= 4
        (path := tmp_path / f"{position}.tar.gz").write_bytes(damaged)
        with pytest.raises(OSError, match=f"{position}.tar.gz cannot be read as a tar"):
            H5Array(f"tar://a.h5::{path}")[:]


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("fault", ["flipped", "zeroed", "cut before", "cut inside"])
def test_a_damaged_header_hides_no_shard(tmp_path, fault, is_compressed):
    path = tar_of(tmp_path / "a.tar", {"0.h5": 0, "1.h5": 1, "2.h5": 2})
    with tarfile.open(path) as archive:
        start = archive.getmember("1.h5").offset
    sound = path.read_bytes()
    damaged = {
        "flipped": sound[:start] + b"9" + sound[start + 1 :],
        "zeroed": sound[:start] + bytes(512) + sound[start + 512 :],
        "cut before": sound[:start],
        "cut inside": sound[: start + 100],
    }[fault]
    path.write_bytes(gzip.compress(damaged) if is_compressed else damaged)
    with pytest.raises(OSError, match="a.tar cannot be read as a tar"):
        H5Array(f"tar://*.h5::{path}")


@pytest.mark.parametrize("kind", MODES)
def test_links_give_their_targets_under_their_own_names(tmp_path, kind):
    members = {
        "./all/0.h5": 0,
        "./all/1.h5": (tarfile.LNKTYPE, "./all/0.h5"),
        "./all/2.h5": (tarfile.SYMTYPE, "../more/7.h5"),
        "./all/3.h5": (tarfile.SYMTYPE, "2.h5"),
        "./all/4.h5": (tarfile.SYMTYPE, "../latest/7.h5"),
        "./more/7.h5": 7,
        "./more/round": (tarfile.SYMTYPE, "."),
        "./latest": (tarfile.SYMTYPE, "more"),
        "./README": (tarfile.SYMTYPE, "/nowhere"),
    }
    path = tar_of(tmp_path / f"a.{kind}", members, MODES[kind])
    assert shards_in(f"tar://all::{path}") == [0, 7, 7, 7]
    assert shards_in(f"tar://all/1.h5::{path}") == [0]
    assert shards_in(f"tar://latest/*.h5::{path}") == [7]
    names = H5Array(f"tar://all/*.h5::{path}").names(r"(\d)\.h5")
    assert names[::2].tolist() == list("0234")


def test_hard_links_in_a_compressed_tar_take_no_pass_each(tmp_path, monkeypatch):
    members = {f"{n}.blob": n for n in range(20)}
    members |= {f"{n}.h5": (tarfile.LNKTYPE, f"{n % 20}.blob") for n in range(40)}
    path = tar_of(tmp_path / "a.tar.gz", members, "w:gz")
    rewinds = []
    rewind = gzip._GzipReader._rewind
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda self: rewinds.append(rewind(self)))
    assert shards_in(f"tar://*.h5::{path}") == [*range(20), *range(20)]
    assert len(rewinds) < 5


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
@pytest.mark.parametrize("target", ["absolute", "../private.h5", "missing.h5", "1.h5"])
def test_no_link_leads_out_of_an_archive(tmp_path, kind, target):
    private = write(tmp_path / "private.h5", x=[9, 9])
    target = private.as_posix() if target == "absolute" else target
    (tmp_path / "inner").mkdir()
    path = tar_of(tmp_path / "inner" / "a.tar", {"0.h5": 0, "1.h5": (kind, target)})
    with pytest.raises(FileNotFoundError, match="'1.h5' in .*a.tar is a link to .* no file in"):
        H5Array(f"tar://*.h5::{path}")
    assert shards_in(f"tar://0.h5::{path}") == [0]


NAMES = [
    "all/0.h5",
    "all/.old.h5",
    "all/.ipynb_checkpoints/2.h5",
    "all/deep/3.h5",
    "all/deep/.hidden/.4.h5",
    ".top/5.h5",
]


@pytest.mark.parametrize(
    "pattern",
    ["all/**/*.h5", "**/*.h5", "**", "*/*.h5", "all/*/*.h5", "all/.*.h5", "**/.*/*.h5", "./all//*"],
)
def test_a_glob_finds_what_it_finds_in_the_unpacked_folder(tmp_path, pattern):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number, name in enumerate(NAMES):
            archive.writestr(name, shard(number))
        archive.extractall(tmp_path / "unpacked")
    paths = glob.glob(f"{tmp_path}/unpacked/{pattern}", recursive=True)
    expected = sorted(shards_in(path)[0] for path in paths if os.path.isfile(path))
    assert sorted(shards_in(f"zip://{pattern}::{tmp_path / 'a.zip'}")) == expected


def test_a_glob_on_a_store_leaves_out_hidden_names_too(request):
    store = fsspec.filesystem("memory")
    request.addfinalizer(lambda: store.rm("/hidden-names", recursive=True))
    for number, name in enumerate(NAMES):
        store.pipe(f"/hidden-names/{name}", shard(number))
    assert shards_in("memory://hidden-names/**/*.h5") == [0, 3]
    assert shards_in("memory://hidden-names/.top/*.h5") == [5]


def test_a_folder_with_brackets_in_its_name_is_taken_as_it_is(tmp_path):
    path = tar_of(tmp_path / "a.tar", {"data [v2]/0.h5": 0})
    assert shards_in(f"tar://data [v2]/*.h5::{path}") == [0]


@pytest.mark.parametrize("stored", ["a.h5", "./a.h5"])
@pytest.mark.parametrize("asked", ["a.h5", "./a.h5", "/a.h5", ".", "./"])
def test_a_members_name_may_start_with_a_dot_and_a_slash(tmp_path, stored, asked):
    path = tar_of(tmp_path / "a.tar", {stored: 4})
    assert shards_in(f"tar://{asked}::{path}") == [4]


@pytest.fixture
def compressed(tmp_path):
    (tmp_path / "a.h5.gz").write_bytes(gzip.compress(shard(4)))
    return tmp_path / "a.h5.gz"


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such owners")
def test_a_cache_on_a_mount_that_reports_another_owner(tmp_path, compressed, monkeypatch):
    another_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: another_user)
    copies = set()
    for _ in range(2):
        assert shards_in(compressed, cache=tmp_path / "kept") == [4]
        kept = [path.stat() for path in (tmp_path / "kept").iterdir() if not path.suffix]
        copies |= set(map(system.fingerprint_of, kept))
    assert len(copies) == 1


@pytest.mark.skipif(os.name == "nt" or os.geteuid() != 0, reason="only root can give a file away")
def test_a_copy_that_another_user_owns_is_made_again(tmp_path, compressed):
    shards_in(compressed, cache=tmp_path / "kept")
    (copy,) = (path for path in (tmp_path / "kept").iterdir() if not path.suffix)
    os.chown(copy, 1234, 1234)
    assert shards_in(compressed, cache=tmp_path / "kept") == [4]
    assert copy.stat().st_uid == 0


def test_a_cache_folder_that_keeps_no_times_is_named(tmp_path, compressed, monkeypatch):
    monkeypatch.setattr(os, "utime", lambda *arguments, **options: None)
    with pytest.raises(OSError, match="a.h5.gz cannot be unpacked: .*kept does not keep"):
        shards_in(compressed, cache=tmp_path / "kept")


@pytest.mark.parametrize("packing", ["gz", "zip"])
def test_a_virtual_dataset_over_its_own_file(tmp_path, packing):
    values = numbered(6, 2)
    write(tmp_path / "other.h5", a=values)
    with h5py.File(write(tmp_path / "a.h5", a=values, b=-values), "a") as file:
        file["linked"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "a")

        def add_virtual(key, places, sources):
            layout = h5py.VirtualLayout((12, 2), "f4")
            for place, (path, name) in zip(places, sources, strict=True):
                layout[place] = h5py.VirtualSource(path, name, (6, 2))
            file.create_virtual_dataset(key, layout)

        halves = np.s_[:6], np.s_[6:]
        add_virtual("joined", halves, [(".", "a"), (".", "b")])
        add_virtual("woven", [np.s_[::2], np.s_[1::2]], [(".", "a"), (".", "b")])
        add_virtual("outside", halves, [(".", "a"), (str(tmp_path / "other.h5"), "a")])
        add_virtual("through_link", halves, [(".", "a"), (".", "linked")])
        expected = {key: file[key][:] for key in ("joined", "woven")}
    content = (tmp_path / "a.h5").read_bytes()
    if packing == "gz":
        (files := tmp_path / "a.h5.gz").write_bytes(gzip.compress(content))
    else:
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.writestr("a.h5", content)
        files = f"zip://a.h5::{tmp_path / 'a.zip'}"
    for key, values in expected.items():
        assert_same(H5Array(files, key)[::-1], values[::-1])
    for key in ("outside", "through_link"):
        with pytest.raises(PermissionError, match="nor is one in an archive"):
            H5Array(files, key)
