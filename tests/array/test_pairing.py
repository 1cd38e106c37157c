"""Inputs and labels line up, or the loader says why it cannot tell."""

import contextlib
import io
import os
import sys

import h5py
import numpy as np
import pytest
from helpers import assert_same, numbered, write

from keras_h5seq import H5Array, H5Sequence, concatenate


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for k in (1, 2, 3):
        write(f"img_{k}.h5", x=[k])
        write(f"lab_{k}.h5", y=[k])


def pairs(x, y):
    return np.transpose(H5Sequence(x=H5Array(x), y=H5Array(y), shuffle=False)[0]).tolist()


def test_an_iterator_keeps_its_order():
    x, y = (f"img_{k}.h5" for k in (3, 1, 2)), [f"lab_{k}.h5" for k in (3, 1, 2)]
    assert pairs(x, y) == [[3, 3], [1, 1], [2, 2]]


def test_a_list_is_checked_against_a_glob_and_two_lists_state_a_pairing():
    x = ["img_3.h5", "img_1.h5", "img_2.h5"]
    with pytest.raises(ValueError, match="img_3.h5 .* would be paired with .*lab_1.h5"):
        pairs(x, "lab_*")
    assert pairs(sorted(x), "lab_*") == [[1, 1], [2, 2], [3, 3]]
    assert pairs(x[:2], ["lab_1.h5", "lab_2.h5"]) == [[3, 1], [1, 2]]


def test_the_same_numbers_under_other_words():
    for site, day in np.ndindex(2, 2):
        write(f"in_site{site + 1}_day{day + 1}.h5", x=[10 * site + day])
        write(f"out_day{day + 1}_site{site + 1}.h5", y=[10 * site + day])
    with pytest.raises(ValueError, match="in_site1_day2.h5 .* paired with .*out_day1_site2.h5"):
        pairs("in_*", "out_*")


def test_an_empty_file_cannot_be_a_stacked_sample():
    write("img_2.h5")
    with pytest.raises(KeyError, match="img_2.h5 has no dataset 'x'"):
        H5Array(["img_1.h5", "img_2.h5", "img_3.h5"], "x", stack=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only /proc tells where an open file is")
def test_an_open_dataset_is_read_from_its_own_file():
    os.mkdir("other")
    write("other/img_1.h5", x=[-1])
    with h5py.File("img_1.h5") as file:
        os.chdir("other")
        assert H5Sequence(x=file["x"])[0][0].tolist() == [1]
        os.replace("img_1.h5", "../img_1.h5")
        with pytest.raises(FileNotFoundError, match="no longer at that path"):
            H5Sequence(x=file["x"])


@pytest.mark.parametrize("driver", [None, "stdio"])
def test_an_open_dataset_is_never_read_from_another_file_of_its_name(driver):
    os.mkdir("other")
    write("other/img_1.h5", x=[-1])
    with h5py.File("img_1.h5", driver=driver) as file:
        assert H5Sequence(x=file["x"])[0][0].tolist() == [1]
        os.chdir("other")
        with contextlib.suppress(FileNotFoundError):
            assert H5Sequence(x=file["x"])[0][0].tolist() == [1]


@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.skipif(os.name == "nt", reason="Windows has no change time")
def test_a_rewrite_that_keeps_size_and_time_is_noticed(count):
    paths = [write(f"{k}.h5", a=numbered(50), b=-numbered(50)) for k in range(count)]
    array, before = H5Array(paths, "a"), os.stat("0.h5")
    array[:]
    while os.stat("0.h5").st_ctime_ns == before.st_ctime_ns:
        write("0.h5", b=-numbered(50), a=numbered(50))
        os.utime("0.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.path.getsize("0.h5") == before.st_size
    with pytest.raises(OSError, match="0.h5 has changed"):
        array[3]


def test_new_rights_are_no_change():
    array = H5Array("img_*")
    os.chmod("img_2.h5", 0o400)
    assert array[:].tolist() == [1, 2, 3]


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("fields", [None, "kind", ["kind"]])
def test_enums_with_other_tables_are_not_joined(stack, fields):
    for name, table in (("a", "cat dog"), ("b", "dog cat"), ("c", "cat dog")):
        dtype = h5py.enum_dtype({word: n for n, word in enumerate(table.split())}, "i1")
        write(f"{name}.h5", y=np.zeros(2, [("kind", dtype)] if fields else dtype))
    assert len(H5Array(["a.h5", "c.h5"], stack=stack, fields=fields)) == 4 - 2 * stack
    with pytest.raises(TypeError, match="enums of .*a.h5 and .*b.h5 number their names"):
        H5Array(["a.h5", "b.h5"], stack=stack, fields=fields)


def test_a_file_object_is_no_list_of_paths():
    with pytest.raises(TypeError, match="an open BytesIO") as raised:
        H5Array(io.BytesIO(b"\x89HDF\r\n" * 999))
    assert len(str(raised.value)) < 300


def test_astype_stays_lazy(monkeypatch):
    with h5py.File(write("a.h5", x=numbered(9, 2, dtype="i2") * 30)) as file:
        view = file["x"].astype("u1")
        expected = view[:]
        monkeypatch.setattr(type(view), "__array__", None, raising=False)
        assert_same(H5Sequence(x=view, shuffle=False)[0][0], expected)


@pytest.fixture
def lists(tmp_path):
    """The files of three images and of their labels, each of which holds its number."""
    images = [write(tmp_path / f"img_{k:02}.h5", x=[k], y=[k]) for k in (1, 2, 10)]
    labels = [write(tmp_path / f"label_{k}.h5", y=[k]) for k in (1, 2, 10)]
    return images, labels


def test_two_lists_with_the_same_names_in_different_orders_are_refused(lists, tmp_path):
    images, labels = lists
    keys = [f"{kind}/{k}" for kind in ("image", "label") for k in range(3)]
    one_file = write(tmp_path / "all.h5", **{key: [1] for key in keys})
    for x, y in [
        (H5Array(images, "x"), H5Array(labels[::-1])),
        (H5Array(images, "x"), H5Array(images[::-1], "y")),
        (H5Array(one_file, keys[:3]), H5Array(one_file, keys[:2:-1])),
        (
            concatenate(H5Array(path, "x") for path in images),
            concatenate(map(H5Array, labels[::-1])),
        ),
    ]:
        with pytest.raises(ValueError, match="same names in different orders"):
            H5Sequence(x=x, y=y)


def test_other_pairings_by_two_lists_are_the_users_own(lists):
    images, labels = lists
    for x, y, expected in [
        (H5Array(images[::-1], "x"), H5Array(labels[::-1]), [10, 2, 1]),
        (H5Array(images[:2], "x"), H5Array(labels[1:]), [2, 10]),
        (H5Array(images, "x"), H5Array(images[::-1], "x"), [10, 2, 1]),
        (H5Array(images, "x"), H5Array(labels).take([2, 1, 0]), [10, 2, 1]),
    ]:
        assert H5Sequence(x=x, y=y).targets().tolist() == expected


@pytest.mark.parametrize("place", [0, 7, 40])
def test_one_of_many_inputs_that_is_out_of_line_is_refused(place):
    inputs = [H5Array("img_*") for _ in range(40)]
    inputs.insert(place, H5Array(["lab_2.h5", "lab_1.h5", "lab_3.h5"]))
    with pytest.raises(ValueError, match="would be paired with"):
        H5Sequence(x=inputs)
