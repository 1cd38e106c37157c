"""`loader[i]`, sources and arguments, without a model."""

import functools
import pickle
import random
import threading

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, numbered, write

from keras_h5seq import H5Array, H5Sequence, machine

X, Y = numbered(50, 3), np.arange(50)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "train.h5", images=X.astype(">f8"), labels=Y.astype(">i8"))


def test_a_batch_is_its_rows_fresh_writable_native_and_cast(path):
    loader = H5Sequence(path, "images", "labels", Y / 2, batch_size=16)
    assert (len(loader), loader.num_samples, len(list(loader))) == (4, 50, 4)
    for index in (0, 0, -1, np.int64(2)):
        rows = loader.rows(index)
        for actual, expected in zip(loader[index], (X, Y, Y.astype("f4") / 2), strict=True):
            assert_same(actual, expected[rows])
            actual[:] = 0
    for index in (4, -5):
        with pytest.raises(IndexError, match="4 batches"):
            loader[index]


def test_floats_follow_floatx_after_preprocess(path, monkeypatch):
    class Halved(H5Sequence):
        def preprocess(self, batch, rng, training):
            assert batch[0].dtype == np.float64
            return [[batch[0][:, ::-1] / 2, np.broadcast_to(1, (32, 2))], batch[1]]

    monkeypatch.setattr(keras.config, "floatx", lambda: "float16")
    (halved, ones), _ = Halved(path, "images", "labels", shuffle=False)[0]
    assert_same(halved, (X[:32, ::-1] / 2).astype("f2"))
    assert ones.flags.writeable


def test_every_kind_of_source(path):
    frame = pd.DataFrame({"a": Y / 2, "b": Y > 9}, index=Y[::-1])
    with h5py.File(path) as file:
        x = {
            "names": ["images", "/labels"],
            "array": H5Array(path, "images"),
            "open": file["images"],
        }
        loader = H5Sequence(path, x, (Y.tolist(), X.tolist(), frame, frame["b"], range(50)))
    (x, y), rows = loader[1], loader.rows(1)
    assert isinstance(x["names"], tuple)
    expected = X, Y, X, X, Y, X, frame.to_numpy("f4"), Y > 9, Y
    for actual, whole in zip((*x["names"], x["array"], x["open"], *y), expected, strict=True):
        assert_same(actual, whole[rows])


def test_an_open_dataset_behind_links_is_the_one_read(tmp_path):
    write(tmp_path / "real.h5", values=X, soft=-X)
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["outer"] = h5py.ExternalLink("real.h5", "/values")
        file["soft"] = h5py.SoftLink("/outer")
    with h5py.File(tmp_path / "links.h5") as file:
        loader = H5Sequence(x=file["soft"], shuffle=False)
    assert_same(loader[0][0], X[:32])


def test_x_may_be_left_out_and_files_may_be_an_iterator(tmp_path):
    write(tmp_path / "1.h5", x=X)
    assert len(H5Sequence(tmp_path / "1.h5")[0]) == 1
    assert H5Sequence(tmp_path.glob("*.h5"), "x", "x").num_samples == 50


class Noisy(H5Sequence):
    def preprocess(self, batch, rng, training):
        return (rng.random(len(batch[0])),)


def test_a_batch_is_a_pure_function_of_seed_epoch_and_index(path):
    def noise(seed=0, epoch=0, index=0, shard=0):
        loader = Noisy(path, "images", seed=seed, batch_size=5).shard(shard, 2)
        loader.epoch = epoch
        return loader[index][0].tobytes()

    first = noise()
    keras.utils.set_random_seed(5)
    state = random.getstate(), pickle.dumps(np.random.get_state())
    assert noise(index=-5) == first
    assert len({first, noise(seed=1), noise(epoch=1), noise(index=1), noise(shard=1)}) == 5
    assert (random.getstate(), pickle.dumps(np.random.get_state())) == state


def test_on_epoch_end_advances_and_reading_does_not(path):
    loader = H5Sequence(path, "images")
    before = loader.rows(0)
    list(loader)
    loader.on_epoch_begin()
    assert np.array_equal(loader.rows(0), before)
    loader.on_epoch_end()
    assert loader.epoch == 1
    assert set(loader.rows(0)) != set(before)
    with pytest.raises(AttributeError):
        loader.training = False


@pytest.mark.parametrize("options", [None, {"compression": "gzip"}])
def test_a_used_loader_pickles_small(tmp_path, options):
    path = write(tmp_path / "a.h5", options, x=numbered(100_000, 4))
    with H5Sequence(path) as loader:
        (batch,) = loader[7]
        assert len(pickle.dumps(loader)) < 10_000
        assert_same(pickle.loads(pickle.dumps(loader))[7][0], batch)


def test_the_repr(path):
    assert repr(H5Sequence(path, "images", "labels")) == (
        "<H5Sequence: 50 samples, 2 batches of 32, shuffled, epoch 0, no workers; "
        "stored x: (3,) float64, y: () int64>"
    )


def test_the_repr_tells_views_apart(path):
    loader = H5Sequence(path, "images", "labels", workers=2, use_multiprocessing=True)
    loader.epoch = 3
    train, val = loader.split(0.2)
    assert "shuffled, a subset of 50 rows, epoch 3, 2 processes" in repr(train)
    assert "1 batch of 32, in order, for scoring" in repr(val)
    assert "resampled, shard 1 of 2" in repr(loader.resample(np.ones(50)).shard(1, 2))
    assert "mixed" in repr(loader.mix(np.arange(50) % 2))
    assert "in order, with training=True" in repr(loader.ordered(training=True))


def test_block_size_warns_when_runs_are_few(path):
    H5Sequence(path, "images", batch_size=32, block_size=4)
    with pytest.warns(UserWarning, match="fewer than 8 runs.*block_size=4"):
        H5Sequence(path, "images", batch_size=32, block_size=5)


def test_one_warning_for_a_loader_without_its_copies(tmp_path):
    path = write(tmp_path / "a.h5", {"compression": "gzip"}, x=numbered(900, 8), y=numbered(900))
    with pytest.warns(UserWarning, match="repack") as said:
        list(H5Sequence(path, "x", "y", cache=False))
    assert len(said) == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"y": Y[:10]},
            ValueError,
            "same number of rows, but 'images' in .*train.h5 has 50 .* has 10",
        ),
        ({"y": "lables"}, KeyError, "Did you mean 'labels'"),
        ({"x": X[:0]}, ValueError, "`x` has no rows"),
        ({"x": []}, ValueError, "one or more sources"),
        ({"x": 3}, TypeError, "`x` must be a dataset name"),
        ({"x": [[1, 2], [3]]}, ValueError, "one shape"),
        ({"files": X}, TypeError, "no `files` were given"),
        ({"files": None}, TypeError, "no `files` were given"),
        ({"files": None, "x": None}, TypeError, "needs data"),
        ({"sample_weight": Y}, ValueError, "no `y` was given"),
        ({"batch_size": 0}, ValueError, "`batch_size` must be at least 1, but got 0"),
        ({"batch_size": 2.0}, TypeError, "`batch_size` must be an integer"),
        ({"batch_size": 64, "drop_remainder": True}, ValueError, "at least one batch.*train.h5"),
        ({"shuffle": "batch"}, TypeError, "`shuffle` must be True or False"),
        ({"seed": -1}, ValueError, "`seed`"),
        ({"steps_per_epoch": 0}, ValueError, "`steps_per_epoch`"),
        ({"block_size": 0}, ValueError, "`block_size`"),
        ({"workers": -1}, ValueError, "`workers`"),
        ({"max_queue_size": 0}, ValueError, "`max_queue_size`"),
    ],
)
def test_bad_arguments_fail_at_construction(path, options, error, message):
    with pytest.raises(error, match=message):
        H5Sequence(**{"files": path, "x": "images", **options})


def test_a_batch_too_large_for_memory(path, monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 500)
    with pytest.raises(ValueError, match="32 rows of .*train.h5 needs 768 B.*is 500 B.*batch_size"):
        H5Sequence(path, "images")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x, y: None, r"must return \(x,\), \(x, y\)"),
        (lambda x, y: x, r"must return \(x,\), \(x, y\)"),
        (lambda x, y: (x, y[1:]), r"keep the row count.*`y` with shape \(31,\)"),
        (lambda x, y: (list(x), y), "np.stack"),
    ],
)
def test_what_preprocess_returns_is_checked(path, result, message):
    class Wrong(H5Sequence):
        def preprocess(self, batch, rng, training):
            return result(*batch)

    with pytest.raises((TypeError, ValueError), match=message):
        Wrong(path, "images", "labels")[0]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a", "bb"], "strings or variable-length rows.*preprocess"),
        (np.array([b"a", b"bb"]), "strings or variable-length rows"),
        (np.zeros(2, "i4,f4"), "records with the fields f0, f1.*fields="),
    ],
)
def test_what_keras_cannot_take(tmp_path, values, message):
    with pytest.raises(TypeError, match=f"Keras cannot take `x`, from 'v' in .*a.h5.*{message}"):
        H5Sequence(write(tmp_path / "a.h5", v=values))[0]


def test_globs_that_match_different_files(tmp_path):
    for name, rows in {
        "x_01": 3,
        "x_02": 5,
        "y1": 3,
        "y2": 5,
        "z1": 3,
        "z3": 5,
        "w1": 5,
        "w2": 3,
    }.items():
        write(tmp_path / f"{name}.h5", values=np.zeros(rows))
    x = H5Array(tmp_path / "x*")
    assert H5Sequence(x=x, y=H5Array(tmp_path / "y*")).num_samples == 8
    with pytest.raises(ValueError, match=r"x_02.h5 \(5 rows\) would be paired with .*z3.h5"):
        H5Sequence(x=x, y=H5Array(tmp_path / "z*"))
    with pytest.raises(ValueError, match=r"x_01.h5 \(3 rows\) .*w1.h5 \(5 rows\).*lists of files"):
        H5Sequence(x=x, y=H5Array(tmp_path / "w*"))
    x = H5Array([tmp_path / "x_01.h5", tmp_path / "x_02.h5"])
    assert H5Sequence(x=x, y=H5Array([tmp_path / "z1.h5", tmp_path / "z3.h5"])).num_samples == 8


def test_globs_that_match_different_groups_and_shards_that_disagree(tmp_path):
    groups = dict.fromkeys(["ann/x", "ann/y", "bob/x", "cy/y"], np.zeros(2))
    with pytest.raises(ValueError, match="'bob/x' in .* paired with 'cy/y' in"):
        H5Sequence(write(tmp_path / "a.h5", **groups), "*/x", "*/y", stack=True)
    files = [write(tmp_path / f"{n}.h5", x=np.zeros(n), y=np.zeros(5 - n)) for n in (2, 3)]
    with pytest.raises(ValueError, match="The totals agree"):
        H5Sequence(files, "x", "y")


def test_a_view_keeps_what_pickling_leaves_out(path):
    class Locked(H5Sequence):
        def __getstate__(self):
            return {**vars(self), "lock": None}

    loader = Locked(path, "images")
    loader.lock = threading.Lock()
    assert loader.ordered().lock is loader.lock


@pytest.mark.parametrize("method", ["preprocess", "__getitem__"])
def test_an_override_is_known_under_the_name_of_the_method_that_it_wraps(method):
    @functools.wraps(H5Sequence.preprocess)
    def preprocess(self, batch, rng, training):
        return (np.char.str_len(batch[0].astype(str)),)

    @functools.wraps(H5Sequence.__getitem__)
    def get_item(self, index):
        return preprocess(self, H5Sequence.__getitem__(self, index), None, False)

    override = {"preprocess": preprocess, "__getitem__": get_item}[method]
    lengths = type("Lengths", (H5Sequence,), {method: override})
    assert lengths(x=np.array(["a", "bcd"]), shuffle=False)[0][0].tolist() == [1, 3]


CHANNELS = np.array([0.485, 0.456, 0.406])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    "arithmetic",
    [
        lambda x: x / 255,
        lambda x: x / 127.5 - 1,
        lambda x: x * (1 / 255),
        lambda x: 7.0 / (x + 1.0),
        lambda x: x + np.float64(0.1),
        lambda x: x * np.float64(3) + x,
        lambda x: (x - CHANNELS) / CHANNELS,
        lambda x: (x / np.array([255.0, 3.0, 7.0])).astype("float32"),
        lambda x: np.sqrt(x / 255),
    ],
)
def test_arithmetic_has_the_bits_of_numpys_result_as_float32(tmp_path, dtype, arithmetic):
    largest = 2**30 if dtype == "int32" else 255
    values = np.random.default_rng(0).uniform(0, largest, (96, 20, 20, 3)).astype(dtype)
    expected = arithmetic(values).astype("float32")
    x = arithmetic(H5Array(write(tmp_path / "a.h5", x=values)))
    loader = H5Sequence(x=x, batch_size=32)

    assert loader[1][0].tobytes() == expected[loader.rows(1)].tobytes()
    for index, (batch,) in enumerate(loader):
        assert batch.tobytes() == expected[loader.rows(index)].tobytes()


@pytest.mark.keras
def test_a_predict_step_of_ones_own_gets_the_targets():
    class Echo(keras.Model):
        def call(self, x):
            return x

        def predict_step(self, *arguments):
            _, y = arguments[-1]
            return (y, arguments[0][1]) if keras.config.backend() == "jax" else y

    y = np.arange(40, dtype="float32")
    loader = H5Sequence(x=np.zeros((40, 2), "float32"), y=y, batch_size=8)
    np.testing.assert_array_equal(Echo().predict(loader, verbose=0), y)
