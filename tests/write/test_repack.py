import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_same, numbered, write

from keras_h5seq import H5Array
from keras_h5seq.cli.main import main
from keras_h5seq.write import repack

X = numbered(20, 6, 12)
COSTLY = {"compression": "gzip", "chunks": True}


def run(folder, *arguments):
    return main(["repack", *map(str, arguments), "-o", str(folder / "out.h5")])


def read(folder, key):
    with h5py.File(folder / "out.h5") as file:
        return file[key][()]


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_merge_keeps_values_and_attributes_and_leaves_the_sources(tmp_path, compression, counts):
    ragged = np.array([np.arange(2), np.arange(3)], h5py.vlen_dtype(int))
    for k in (10, 2):
        write(
            tmp_path / f"in{k}.h5",
            COSTLY,
            **{"g/x": X + k, "y": np.full(20, k, f"i{8 if k > 2 else 1}")},
        )
        with h5py.File(tmp_path / f"in{k}.h5", "a") as file:
            file["version"], file["text"], file["ragged"] = "1.0", ["a", f"é{k}"], ragged
            file.attrs["who"], file["g"].attrs["list"] = "é", [1.5, 2]
            file["g/x"].attrs["units"] = np.bytes_("m")
    before = [path.read_bytes() for path in sorted(tmp_path.glob("in*"))]
    assert run(tmp_path, tmp_path / "in*.h5", "--compression", compression) == 0
    assert [path.read_bytes() for path in sorted(tmp_path.glob("in*"))] == before
    counts()
    H5Array(tmp_path / "out.h5", "g/x")[7]
    done = counts()
    assert (done.bytes_read > 0, done.chunks_decoded) == (True, compression == "gzip")
    assert_same(read(tmp_path, "g/x"), np.concatenate([X + 2, X + 10]))
    assert_same(read(tmp_path, "y"), np.repeat([2, 10], 20))
    assert_same(read(tmp_path, "ragged"), np.tile(ragged, 2))
    assert [text.decode() for text in read(tmp_path, "text")] == ["a", "é2", "a", "é10"]
    with h5py.File(tmp_path / "out.h5") as file:
        kept = file["version"][()], file.attrs["who"], file["g/x"].attrs["units"]
        assert (*kept, file["g"].attrs["list"].tolist()) == (b"1.0", "é", b"m", [1.5, 2])


def test_stack_and_keys(tmp_path):
    paths = [
        write(tmp_path / f"{k}.h5", x=X + k, y=k, name=f"n{k}", other=np.ones(k)) for k in (1, 2)
    ]
    assert run(tmp_path, *paths, "--stack", "--keys", "/x", "y", "name") == 0
    assert_same(read(tmp_path, "x"), np.stack([X + 1, X + 2]))
    assert (read(tmp_path, "y").tolist(), read(tmp_path, "name").tolist()) == (
        [1, 2],
        [b"n1", b"n2"],
    )
    with pytest.raises(KeyError):
        read(tmp_path, "other")


@pytest.mark.parametrize("axis", [0, -1])
def test_each_chunk_is_read_once_in_bounded_pieces(tmp_path, monkeypatch, axis):
    path = write(tmp_path / "a.h5", {"compression": 1, "chunks": (15, 4, 5)}, x=X)
    monkeypatch.setattr(repack, "_BOX_BYTES", 2500)
    boxes, get = [], h5py.Dataset.__getitem__
    with monkeypatch.context() as patch:
        patch.setattr(h5py.Dataset, "__getitem__", lambda d, box: boxes.append(box) or get(d, box))
        assert run(tmp_path, path, f"--axis={axis}") == 0
    assert_same(read(tmp_path, "x"), np.moveaxis(X, axis, 0))
    assert sum(X[box].size for box in boxes) == X.size
    assert max(X[box].nbytes for box in boxes) <= 2500
    assert not np.any([np.mod([cut.start for cut in box], (15, 4, 5)) for box in boxes])


@pytest.mark.parametrize("form", ["fixed", "table"])
def test_merged_frames_stay_readable_by_pandas(tmp_path, form):
    frames = [pd.DataFrame({"a": np.arange(k) / 2, "b": np.arange(k) > 1}) for k in (3, 5)]
    for k, frame in enumerate(frames):
        frame.to_hdf(tmp_path / f"{k}.h5", key="df", format=form, complevel=1)
    assert run(tmp_path, tmp_path / "0.h5", tmp_path / "1.h5") == 0
    pd.testing.assert_frame_equal(pd.read_hdf(tmp_path / "out.h5"), pd.concat(frames))
    assert_same(H5Array(tmp_path / "out.h5")[:], pd.concat(frames).to_numpy("f8"))
    frames[1].rename(columns={"a": "c"}).to_hdf(tmp_path / "1.h5", key="df", format=form)
    assert run(tmp_path, tmp_path / "0.h5", tmp_path / "1.h5", "--overwrite") == 2


def scaled(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=X).attrs["scale_factor"] = 2


def corrupt(path):
    write(path, COSTLY, x=X)
    path.write_bytes(path.read_bytes()[:-50] + bytes(50))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: write(path, x=X[:, :2]), "cannot be merged"),
        (lambda path: write(path, x=X, y=X), "only one of"),
        (scaled, "differ in their scale_factor"),
        (corrupt, "b.h5 cannot be read"),
    ],
)
def test_a_failure_leaves_no_output(tmp_path, capsys, make, message):
    make(tmp_path / "b.h5")
    assert run(tmp_path, write(tmp_path / "a.h5", x=X), tmp_path / "b.h5") == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.h5", "b.h5"]


def test_neither_a_source_nor_another_file_is_replaced(tmp_path, capsys):
    source, out = write(tmp_path / "a.h5", x=X), write(tmp_path / "out.h5", x=[1])
    assert run(tmp_path, source) == run(tmp_path, out, "--overwrite") == 2
    errors = capsys.readouterr().err
    assert "pass --overwrite" in errors
    assert "is one of the sources" in errors
    assert read(tmp_path, "x").tolist() == [1]
    assert run(tmp_path, source, "--overwrite") == 0
    assert_same(read(tmp_path, "x"), X)


@pytest.mark.parametrize("keys", [[], ["--keys", "t2m"]])
def test_xarray_opens_a_repacked_netcdf_file_with_its_dimensions(tmp_path, keys):
    parts = [
        xr.Dataset(
            {"t2m": (("time", "lat", "lon"), numbered(4, 3, 2, start=99 * k))},
            {"time": np.arange(4) + 4 * k, "lat": [5.0, 6, 7]},
        )
        for k in range(2)
    ]
    for k, part in enumerate(parts):
        part.to_netcdf(tmp_path / f"{k}.nc", encoding={"t2m": {"zlib": True}})
    assert main(["repack", str(tmp_path / "?.nc"), "-o", str(tmp_path / "all.nc"), *keys]) == 0
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "all.nc"), xr.concat(parts, "time"))


@pytest.mark.parametrize("kind", ["link", "virtual", "archive"])
def test_the_output_never_replaces_a_file_that_a_source_rests_on(tmp_path, capsys, kind):
    output = write(tmp_path / "out.h5", x=X, other=-X)
    source = tmp_path / "index.h5"
    with h5py.File(source, "w") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink(output, "x")
        else:
            layout = h5py.VirtualLayout(X.shape, X.dtype)
            layout[:] = h5py.VirtualSource(output, "x", X.shape)
            file.create_virtual_dataset("x", layout)
    if kind == "archive":
        with zipfile.ZipFile(output, "w") as archive:
            archive.write(write(source, x=X), "a.h5")
        source = f"zip://a.h5::{output}"
    before = output.read_bytes()
    assert run(tmp_path, source, "--keys", "x", "--overwrite") == 2
    assert "out.h5 is one of the sources" in capsys.readouterr().err
    assert output.read_bytes() == before
