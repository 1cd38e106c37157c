import json
import shlex

import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import numbered, run_python, write

from keras_h5seq import H5Array, H5Sequence
from keras_h5seq.cli.main import main


def inspect(capsys, *files):
    assert main(["inspect", "--json", *map(str, files)]) == 0
    return json.loads(capsys.readouterr().out)["files"][0]


def run(snippet):
    return eval(snippet, {"H5Array": H5Array, "H5Sequence": H5Sequence})


def shapes(snippet):
    loader = run(snippet)
    return [(loader.num_samples, *part.shape[1:]) for part in loader[0]]


def test_the_table_the_line_and_advice_that_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("my data.h5", "w") as file:
        for part, count in (("test", 90), ("train", 400)):
            file.create_dataset(
                f"{part}/images", data=numbered(count, 64), chunks=(50, 8), compression=1
            )
            file[f"{part}/ids"] = np.arange(count, dtype="u1")
            file[f"{part}/labels"] = np.arange(count)
    assert main(["inspect", "my data.h5"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "train/images (400, 64) float32 (50, 8) gzip slow: decodes 50x the row" in lines
    assert "train/labels (400,) int64 - - fast: read in place" in lines
    assert (
        "loader = H5Sequence('my data.h5', 'train/images', 'train/labels', batch_size=32)" in lines
    )
    (command,) = (line for line in lines if line.startswith("keras-h5seq repack"))
    assert main(shlex.split(command)[1:]) == 0
    capsys.readouterr()
    assert [entry["decode_ratio"] for entry in inspect(capsys, "repacked.h5")["datasets"]] == [0, 0]


def test_samples_last(tmp_path, capsys):
    report = inspect(capsys, write(tmp_path / "a.h5", x=numbered(3, 4, 50), y=numbered(1, 50)))
    assert shapes(report["snippet"]) == [(50, 3, 4), (50, 1)]
    assert "axis=-1" in report["advice"][0]


@pytest.mark.parametrize("form", ["fixed", "table"])
def test_frames_over_many_files(tmp_path, capsys, form):
    for k in range(3):
        frame = pd.DataFrame({"a": np.ones(5 + k), "b": 2, "target": 0})
        frame.to_hdf(tmp_path / f"part{k}.h5", key="df", format=form)
    report = inspect(capsys, tmp_path)
    assert "part*.h5" in report["snippet"]
    assert shapes(report["snippet"]) == [(18, 2), (18,)]
    assert "fields=" in " ".join(report["advice"])


def test_packed_values(tmp_path, capsys):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("v", data=np.full((4, 3), 2)).attrs["scale_factor"] = 0.5
    report = inspect(capsys, tmp_path / "a.nc")
    assert (run(report["snippet"])[0][0] == 1).all()


@pytest.mark.parametrize(
    "names",
    [
        [f"s{k}" for k in range(300)],
        [f"{k * 7919:x}z{k % 7 * 'q'}{chr(97 + k % 26)}" for k in range(300)],
    ],
)
def test_like_named_datasets_fold_into_one_row(tmp_path, capsys, names):
    members = {f"set/{name}/{key}": v for name in names for key, v in (("x", [1, 2]), ("y", 0))}
    report = inspect(capsys, write(tmp_path / "a.h5", **members))
    assert [entry["count"] for entry in report["datasets"]] == [300, 300]
    assert shapes(report["snippet"]) == [(300, 2), (300,)]


def test_a_fold_takes_in_no_strangers(tmp_path, capsys):
    members = {f"x{k}": np.ones(5) for k in range(20)}
    report = inspect(capsys, write(tmp_path / "a.h5", **members, x_mean=np.ones(5)))
    assert shapes(report["snippet"]) == [(20, 5)]


def test_names_stay_plain_text_and_are_quoted(tmp_path, capsys):
    name = "[red]a'); import os; (\"\x1b[2J\n:smile:*"
    path = write(tmp_path / "it's.h5", {"compression": 1}, **{name: numbered(400, 9)})
    assert shapes(inspect(capsys, path)["snippet"]) == [(400, 9)]
    main(["inspect", str(path)])
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert "\n[red]a'); import os; (\"\\x1b[2J\\n:smile:*  " in output


def test_bad_files_are_reported_beside_good_ones(tmp_path, capsys):
    (tmp_path / "bad.h5").write_text("<html>")
    good = write(tmp_path / "good.h5", x=[1], nothing=h5py.Empty("f4"))
    assert main(["inspect", str(tmp_path / "bad.h5"), str(tmp_path / "gone.h5"), str(good)]) == 2
    output, errors = capsys.readouterr()
    assert "null dataspace" in output
    assert "web page" in errors
    assert "gone.h5 does not exist" in errors


def test_the_module_runs_without_keras(tmp_path):
    write(tmp_path / "a.h5", x=[1])
    code = """
        import runpy, sys
        for sys.argv[1:] in (["inspect", "a.h5"], ["repack", "a.h5", "-o", "b.h5"]):
            try:
                runpy.run_module("keras_h5seq", run_name="__main__")
            except SystemExit as exit:
                print("exit", exit.code, "keras" in sys.modules)
    """
    assert run_python(tmp_path, code).count("exit 0 False") == 2


@pytest.mark.parametrize(
    ("columns", "target"),
    [
        ([("snout", "x"), ("snout", "y"), ("snout", "likelihood")], None),
        (["pos_X", "pos_Y", "speed"], None),
        (["x1", "y1", "x2", "y2", "label"], "label"),
        (["x", "y", "z", "class"], "class"),
        (["x1", "x2", "y"], "y"),
    ],
)
def test_a_y_beside_an_x_is_a_coordinate(tmp_path, capsys, columns, target):
    frame = pd.DataFrame(np.ones((9, len(columns))), columns=pd.Index(columns))
    frame.to_hdf(tmp_path / "a.h5", key="table")
    main(["inspect", str(tmp_path / "a.h5")])
    printed = capsys.readouterr().out
    if target:
        assert f"{target!r} is named like a target" in printed
    else:
        assert "these are the numeric ones" in printed
