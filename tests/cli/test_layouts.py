"""The right line for each kind of layout. Every line that is printed is run."""

import io
import json
import shlex

import h5py
import netCDF4
import numpy as np
import pytest
from helpers import numbered, write
from PIL import Image

from keras_h5seq import H5Array, H5Sequence, write_h5
from keras_h5seq.cli.main import main

ONES = np.ones


def jpeg(k, size=(20, 30)):
    Image.new("RGB", size, (k, 0, 255)).save(stream := io.BytesIO(), "JPEG")
    return stream.getvalue()


def one_file(attrs=None, **datasets):
    def make():
        with h5py.File(write("a.h5", **datasets), "a") as file:
            for key, values in (attrs or {}).items():
                file[key].attrs.update(values)

    return make


def files(name, count, datasets):
    return lambda: [write(name.format(k), **datasets(k)) for k in range(count)]


def monthly(is_packed_alike):
    def make():
        for month, days in enumerate([31, 28, 31], 1):
            with netCDF4.Dataset(f"era_{month:02}.nc", "w") as file:
                for name, size in {"time": days, "lat": 20, "lon": 30}.items():
                    file.createDimension(name, size)
                    file.createVariable(name, "f4", name)[:] = np.arange(size)
                for name in ("t2m", "u10"):
                    variable = file.createVariable(name, "i2", ("time", "lat", "lon"), zlib=True)
                    variable.scale_factor = 0.5 if is_packed_alike else month / 10
                    variable[:] = ONES((days, 20, 30))

    return make


def each(count, datasets):
    return {key: value for k in range(count) for key, value in datasets(k).items()}


# How to make it, and the shapes of `x` and `y`; None where no line should be given.
LAYOUTS = {
    "a dataset a sample": (one_file(**each(5, lambda k: {f"img_{k}": ONES((8, 8))})), [(5, 8, 8)]),
    "two samples": (one_file(sample_0=ONES((8, 8)), sample_1=ONES((8, 8))), [(2, 8, 8)]),
    "a group a patient": (
        one_file(**each(3, lambda k: {f"p{k}/{n}": ONES((4 + k, 6, 6)) for n in ("ct", "mask")})),
        [(3, 6, 6, 6), (3, 6, 6, 6)],
    ),
    "patients by name": (
        one_file(**{f"{p}/{n}": v for p in "ab" for n, v in (("mri", ONES((5, 5))), ("label", 1))}),
        [(2, 5, 5), (2,)],
    ),
    "clips with a speaker": (
        one_file(
            each(6, lambda k: {f"clips/c{k}": {"speaker": "ab"[k % 2]}}),
            **each(6, lambda k: {f"clips/c{k}": ONES((9 + k, 4))}),
        ),
        [(6, 14, 4), (6,)],
    ),
    "a group a class": (
        one_file(**each(6, lambda k: {f"{('cat', 'dog')[k % 2]}/{k}": ONES((8, 8, 3))})),
        [(6, 8, 8, 3), (6,)],
    ),
    "parts": (
        one_file(**{f"data/part{k}": ONES((n, 7)) for k, n in enumerate([60, 10, 30])}),
        [(100, 7)],
    ),
    "parts with labels": (
        one_file(**each(3, lambda k: {f"g{k}/x": ONES((9 + k, 7)), f"g{k}/y": ONES(9 + k)})),
        [(30, 7), (30,)],
    ),
    "episodes": (
        one_file(
            **each(
                4, lambda k: {f"data/demo_{k}/{n}": ONES((9 + k, 7)) for n in ("obs", "actions")}
            )
        ),
        [(42, 7), (42, 7)],
    ),
    "written pictures": (
        lambda: write_h5("a.h5", ({"jpeg": jpeg(k), "kind": "ab"[k % 2]} for k in range(9))),
        [(9, 30, 20, 3), (9,)],
    ),
    "opaque pictures": (
        one_file(**each(6, lambda k: {f"{'ab'[k % 2]}/{k}.jpg": np.void(jpeg(k, (9 + k, 9)))})),
        [(6, 224, 224, 3), (6,)],
    ),
    "text labels": (one_file(f=numbered(9, 4), label=[b"a", b"a", b"b"] * 3), [(9, 4), (9,)]),
    "splits side by side": (
        one_file(x_train=ONES((50, 4)), y_train=ONES(50), x_test=ONES((9, 4)), y_test=ONES(9)),
        [(50, 4), (50,)],
    ),
    "a file a sample": (
        files("s{}.h5", 100, lambda k: {"volume": ONES((4, 4, 4)), "label": k % 2}),
        [(100, 4, 4, 4), (100,)],
    ),
    "shards": (
        files("f{}.h5", 3, lambda k: {"a": ONES((9 + k, 4, 4)), "labels": ONES(9 + k)}),
        [(30, 4, 4), (30,)],
    ),
    "monthly netCDF, packed alike": (monthly(True), [(90, 20, 30, 2)]),
    "monthly netCDF, packed apart": (monthly(False), [(90, 20, 30, 2)]),
    "no evidence": (one_file(alpha=ONES((9, 5)), beta=ONES((9, 5)), gamma=ONES((8, 6))), None),
    "layers": (
        one_file(layer_0=ONES((64, 32)), layer_1=ONES((32, 16)), layer_2=ONES((16, 3))),
        None,
    ),
    "many layers": (one_file(**each(24, lambda k: {f"layer_{k}": ONES((9 + k, 10 + k))})), None),
    "like layers": (one_file(**each(3, lambda k: {f"layer_{k}": ONES((9, 4))})), None),
    "a wide table": (
        one_file(label=ONES(50), signal=ONES(50), **{name: ONES(50) for name in "abc"}),
        None,
    ),
    "numbered columns": (one_file(label=ONES(50), **each(30, lambda k: {f"c{k}": ONES(50)})), None),
    "samples along either axis": (one_file(recording=ONES((8, 5000))), None),
    "sentences": (
        one_file(embeddings=ONES((9, 4)), text=[f"This is line {k}".encode() for k in range(9)]),
        [(9, 4)],
    ),
    "sentences called targets": (
        one_file(
            x=ONES((9, 4)),
            target=[b"A dog runs across the wet grass %d" % (k % 3) for k in range(9)],
        ),
        [(9, 4)],
    ),
    "a small array beside the input": (
        one_file(mri=ONES((9, 4, 4)), spacing=ONES(3), label=ONES(9)),
        [(9, 4, 4), (9,)],
    ),
    "two of a kind": (one_file(left=ONES((9, 5)), right=ONES((9, 5))), None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_line_is_right_and_all_that_is_printed_runs(tmp_path, monkeypatch, capsys, layout):
    monkeypatch.chdir(tmp_path)
    make, expected = LAYOUTS[layout]
    make()
    assert main(["inspect", "--json", "."]) == 0
    line = json.loads(capsys.readouterr().out)["files"][0]["snippet"]
    loader = line and eval(line, {"H5Array": H5Array, "H5Sequence": H5Sequence})
    assert (loader and [(loader.num_samples, *p.shape[1:]) for p in loader[0]]) == expected, line
    assert main(["inspect", "."]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 25
    assert "4,096x" not in str(lines)
    assert f"loader = {line}" in lines if line else "Candidates: " in str(lines)
    assert main(["check", "."]) in ((0, 1) if line else (2,))
    for command in (each for each in lines if each.startswith("  keras-h5seq ")):
        assert main(shlex.split(command)[1:]) == 0
