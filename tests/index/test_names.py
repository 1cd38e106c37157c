"""Paths and keys as people type them."""

import os
import unicodedata
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import write

from keras_h5seq import H5Array


def values(*arguments, **options):
    return H5Array(*arguments, **options)[:].tolist()


def test_folders_and_globs_sort_naturally_and_lists_keep_their_order(tmp_path):
    folder = tmp_path / "my data [v2] é"
    folder.mkdir()
    names = ["p1.h5", "p2.hdf5", "p3.hdf", "p10.H5", "p11.mat", "p20.nc"]
    paths = [write(folder / name, x=[number]) for number, name in enumerate(names)]
    (folder / "._p1.h5").write_bytes(b"\x00\x05\x16\x07")
    (folder / "notes.txt").write_text("")
    for files in (
        folder,
        str(folder) + "/",
        folder / "p*",
        folder.glob("*p*"),
        np.array(paths, str),
    ):
        assert values(files) == [0, 1, 2, 3, 4, 5]
    assert values(tmp_path / "**" / "p?.h*") == [0, 1, 2]
    assert values([paths[3], folder / "*.hdf*", paths[0]]) == [3, 1, 2, 0]


def test_a_name_that_exists_is_not_a_glob(tmp_path):
    write(tmp_path / "a1.h5", x=[1])
    path = write(tmp_path / "a[1].h5", **{"x[0]": [2], "x0": [3]})
    assert values(path, "x[0]") == [2]


@pytest.mark.skipif(os.name == "nt", reason="Windows resolves `..` before it follows links")
def test_dots_after_a_link_lead_where_the_system_says(tmp_path):
    for number, folder in enumerate(["data", "far/data"]):
        (tmp_path / folder).mkdir(parents=True)
        write(tmp_path / folder / "a.h5", x=[number])
    (tmp_path / "link").symlink_to(tmp_path / "far" / "data")
    for tail in ("data", "data/a.h5", "data/*.h5"):
        assert values(tmp_path / "link" / ".." / tail) == [1]


def test_home_slashes_and_accents(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    apart = unicodedata.normalize("NFD", "données")
    write(tmp_path / f"{apart}.h5", **{f"g/{apart}": [5]})
    for files in ("~/données.h5", Path("~/données.h5"), "~/donné*"):
        assert values(files, "/g/données") == [5]


def test_key_lists_and_globs(tmp_path):
    demos = {f"data/demo_{k}/{name}": [k] for k in (10, 2, 1) for name in ("actions", "obs")}
    path = write(tmp_path / "a.h5", **demos)
    assert values(path, "data/demo_*/actions") == [1, 2, 10]
    assert values(path, "**/obs") == [1, 2, 10]
    assert values(path, ["data/demo_10/obs", "data/demo_?/obs"]) == [10, 1, 2]


def test_links_are_followed(tmp_path):
    write(tmp_path / "real.h5", x=[0, 0], soft=[[0] * 64], **{"g/values": [1, 2]})
    with h5py.File(tmp_path / "real.h5", "a") as file:
        file.create_dataset("g/packed", data=[[3] * 64], compression="lzf")
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["x"] = h5py.ExternalLink("real.h5", "/g/values")
        file["group"] = h5py.ExternalLink("real.h5", "/g")
        file["soft"] = h5py.SoftLink("/group/packed")
        file["loop"] = h5py.SoftLink("/")
    array = H5Array(tmp_path / "links.h5", "x")
    assert array[:].tolist() == [1, 2]
    for key in ("soft", "group/packed", "loop/soft"):
        assert values(tmp_path / "links.h5", key, select=0) == [3]
    write(tmp_path / "real.h5", x=[9])
    with pytest.raises(OSError, match="real.h5 has changed"):
        array[0]


def test_a_missing_file_lists_those_present_and_the_nearest(tmp_path):
    write(tmp_path / "train.h5", x=[1])
    write(tmp_path / "val.h5", x=[1])
    with pytest.raises(FileNotFoundError, match="trian.h5.*mean 'train.h5'.*'train.h5', 'val.h5'"):
        H5Array(tmp_path / "trian.h5")
    (tmp_path / "empty").mkdir()
    for files, message in [
        (tmp_path / "*.hdf5", "No file matches"),
        (tmp_path / "empty", "holds no file ending in"),
        (tmp_path / "nowhere" / "a.h5", "nor does its folder"),
    ]:
        with pytest.raises(FileNotFoundError, match=message):
            H5Array(files)


@pytest.mark.parametrize("typed", ["train/IMAGES", "train/image", "images", "/Train/Images"])
def test_a_missing_dataset_lists_those_present_and_the_nearest(tmp_path, typed):
    path = write(tmp_path / "a.h5", **{"train/images": [1], "train/labels": [1]})
    message = "a.h5 has no dataset .*Did you mean 'train/images'.*'train/images', 'train/labels'"
    with pytest.raises(KeyError, match=message):
        H5Array(path, typed)


def test_the_key_is_needed_among_several(tmp_path):
    with pytest.raises(ValueError, match="a.h5 holds 'x', 'y'. Name the one"):
        H5Array(write(tmp_path / "a.h5", x=[1], y=[2]))
