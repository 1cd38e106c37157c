"""Key globs against a plain recursive matcher, and files built to make a walk go astray."""

import fnmatch

import h5py
import numpy as np
import pytest
from helpers import write
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_h5seq import H5Array
from keras_h5seq.cli.main import main
from keras_h5seq.index.tree import Tree

GROUPS, LEAVES = ["a", "train", "s1", "_i_1"], ["x", "y", "x1"]
PARTS = st.sampled_from([*GROUPS, *LEAVES, "*", "**", "**", "s?", "[xy]*"])


def matches(parts, steps):
    if not parts or not steps:
        return not parts and not steps
    if parts[0] == "**":
        is_last = len(parts) == 1
        return is_last or matches(parts[1:], steps) or matches(parts, steps[1:])
    return fnmatch.fnmatchcase(steps[0], parts[0]) and matches(parts[1:], steps[1:])


def found(path, pattern):
    return H5Array(path, pattern, stack=True).names(":/(.*)")[:].tolist()


@settings(max_examples=300)
@given(
    keys=st.lists(
        st.tuples(st.lists(st.sampled_from(GROUPS), max_size=4), st.sampled_from(LEAVES)),
        min_size=4,
        max_size=25,
    ),
    parts=st.lists(PARTS, max_size=3),
    last=st.sampled_from(["x", "x1", "[xy]*", "**"]),
)
def test_a_glob_finds_what_a_recursive_matcher_does(tmp_path_factory, keys, parts, last):
    names = {"/".join([*groups, leaf]) for groups, leaf in keys}
    path = write(tmp_path_factory.mktemp("glob") / "a.h5", **dict.fromkeys(names, 1))
    expected = {name for name in names if matches([*parts, last], name.split("/"))}
    try:
        assert sorted(found(path, "/".join([*parts, last]))) == sorted(expected)
    except KeyError:
        assert not expected


def test_two_deep_wildcards(tmp_path):
    names = ["a/train/s1/t1/x", "a/train/s1/x", "a/train/x"]
    path = write(tmp_path / "a.h5", **dict.fromkeys([*names, "a/test/x"], 1))
    assert found(path, "**/train/**/x") == names


@pytest.mark.parametrize("pattern", ["**/x", "*/x"])
@pytest.mark.parametrize("is_soft", [True, False])
def test_a_second_name_serves_no_row_twice(tmp_path, pattern, is_soft):
    path = write(tmp_path / "a.h5", **{"run1/x": [1], "run2/x": [2]})
    with h5py.File(path, "a") as file:
        file["latest"] = h5py.SoftLink("/run2") if is_soft else file["run2"]
    assert sorted(H5Array(path, pattern)[:]) == [1, 2]


def test_only_pytables_hides_its_indexes(tmp_path):
    path = write(tmp_path / "a.h5", **{"_i_a/x": 1, "b/x": 2})
    assert found(path, "**/x") == ["_i_a/x", "b/x"]
    with h5py.File(path, "a") as file:
        file.attrs["PYTABLES_FORMAT_VERSION"] = np.bytes_("2.1")
    assert found(path, "**/x") == ["b/x"]


def test_a_ladder_of_double_links_is_walked_once(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file
        for _ in range(30):
            group["b"] = group = group.create_group("a")
        group["x"] = [7, 8]
    listed, links = [], Tree.links
    monkeypatch.setattr(Tree, "links", lambda *a: listed.append(1) or links(*a))
    assert H5Array(tmp_path / "a.h5", "**/x")[:].tolist() == [7, 8]
    assert len(listed) < 100
    assert main(["inspect", str(tmp_path / "a.h5")]) == 0


def test_nesting_past_the_limit_is_refused_briefly(tmp_path):
    path = write(tmp_path / "a.h5", **{"g/" * 1200 + "x": [1]})
    with pytest.raises(ValueError, match="a.h5 are nested over 1,000 levels") as raised:
        H5Array(path, "**/x")
    assert len(str(raised.value)) < 600
    assert H5Array(path, "g/" * 1200 + "x")[:].tolist() == [1]
