import re

import h5py
import keras
import matplotlib.image
import netCDF4
import numpy as np
import pytest
from helpers import write

from keras_h5seq import H5Array, H5Sequence, check
from keras_h5seq.cli.main import main
from keras_h5seq.diagnosis import sample

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(600, 5)), RNG.integers(3, size=600)
ONE_HOT = np.eye(3)[Y]
IMAGES = RNG.integers(256, size=(600, 8, 8, 3), dtype="u1")


def changed(values, place, value):
    values = values.copy()
    values[place] = value
    return values


def assert_problems(report, *patterns):
    assert len(report.problems) == len(patterns), report
    for problem, pattern in zip(report.problems, patterns, strict=True):
        assert re.search(pattern, problem), report


HEALTHY = {
    "classes": (X, Y),
    "one-hot": (X, ONE_HOT),
    "smoothed": (X, ONE_HOT * 0.9 + 0.1 / 3),
    "several labels a row": (X, RNG.random((600, 6)) < 0.3),
    "regression": (X, X[:, 0] * 3),
    "counts": (X, RNG.poisson(40, 600)),
    "sorted but shuffled": (X, np.sort(Y)),
    "many classes": (X, RNG.integers(50, size=600)),
    "no targets": (X, None),
    "images with a margin": (changed(IMAGES[..., 0] / 255, np.s_[:, :, 0], 0), Y),
    "sparse": (RNG.random((600, 20)) < 0.05, Y),
    "one feature": (RNG.integers(2, size=600), Y),
    "tokens": (RNG.integers(9000, size=(600, 7)), Y),
    "several of each": ({"a": X, "b": IMAGES / 255}, (Y, X)),
}


@pytest.mark.parametrize(("x", "y"), HEALTHY.values(), ids=HEALTHY)
def test_healthy_data_has_no_problems(h5_loader, x, y):
    report = check(h5_loader(x, y))
    assert_problems(report)
    assert re.search(r"batches per second.*\n\nNo problems found.$", str(report))


FAULTY = {
    "infinite target": (X, changed(X, (7, 1), -np.inf), "`y` holds infinity in 1 of 600.*row 7 of"),
    "too large for float32": (changed(X, (9, 1), 1e300), Y, "`x` holds infinity.*row 9 of 'x'"),
    "raw pixels": (IMAGES, Y, "`x` is unscaled: it runs from 0 to 255"),
    "one raw feature": (X * [1, 1, 500, 1, 1], Y, "unscaled"),
    "tiny": (X * 1e-6, Y, "unscaled"),
    "raw targets": (X, X[:, 0] * 1e4, "`y` is unscaled"),
    "constant": (changed(X, np.s_[:, 3], 1), Y, "1 constant feature of 5 along its last axis: 3"),
    "unwritten": (changed(X, np.s_[450:], 0), Y, "150 of 600 .* unwritten.*row 450 of 'x'"),
    "unwritten, sparse": (changed(HEALTHY["sparse"][0], np.s_[500:], 0), Y, "unwritten"),
    "a gap": (changed(X, np.s_[30:33], -1), Y, "only -1.*row 30 of"),
    "imbalanced": (X, RNG.random(600) < 0.03, "imbalanced.*class_weight"),
    "one class": (X, Y * 0, "Every row .* class 0"),
    "one-hot": (X, changed(ONE_HOT, 12, 0), "must sum to 1, but 1 of 600.*row 12 of 'y'"),
    "from 1": (X, Y[:, None] + 1.0, "start at 1.*y - 1"),
}


@pytest.mark.parametrize(("x", "y", "pattern"), FAULTY.values(), ids=FAULTY)
def test_each_fault_is_found_alone(h5_loader, x, y, pattern):
    assert_problems(check(h5_loader(x, y)), pattern)


def test_nan_is_traced_to_its_file_and_row_through_a_view(tmp_path):
    write(tmp_path / "1.h5", x=X, y=Y)
    write(tmp_path / "2.h5", x=changed(X, (41, 2), np.nan), y=Y)
    view = H5Sequence(tmp_path, {"table": "x"}, "y").subset(np.s_[:100:-1])
    assert_problems(check(view), r"`x\['table'\]` holds NaN.* row 41 of 'x' in .*2.h5")


def test_sorted_labels_matter_only_to_unshuffled_training(h5_loader):
    loader = h5_loader(X, np.sort(Y), shuffle=False)
    assert_problems(check(loader), "sorted and shuffling is off")
    assert_problems(check(loader.ordered()))
    assert_problems(check(h5_loader(X, Y, shuffle=False)))


def test_it_sees_what_preprocess_returns_and_what_is_stored(h5_loader):
    class Mended(H5Sequence):
        def preprocess(self, batch, rng, training):
            return batch[0] / 127.5 - rng.random(batch[0].shape), batch[1] - 1

    loader = h5_loader(IMAGES, Y + 1, cls=Mended)
    assert_problems(check(loader))
    assert loader.epoch == 0
    assert_problems(check(h5_loader(changed(IMAGES, -1, 0), Y + 1, cls=Mended)), "unwritten")


def test_the_sample_is_bounded_and_includes_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_MOST_ROWS", 100)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**10, 2), "f4", chunks=(1, 2), fillvalue=1)[-1] = np.nan
    report = check(H5Sequence(tmp_path / "a.h5"))
    assert "Sampled 100 rows" in str(report)
    assert "row 9,999,999,999 of" in report.problems[0]


def model_with(loss, units=3, activation="softmax", first=None):
    first = [keras.Input((5,))] if first is None else first
    model = keras.Sequential([*first, keras.layers.Dense(units, activation)])
    model.compile("sgd", loss)
    return model


SPARSE, DENSE = "sparse_categorical_crossentropy", "categorical_crossentropy"


@pytest.mark.keras
@pytest.mark.parametrize(
    ("x", "y", "model", "patterns"),
    [
        (X, Y, lambda: model_with(SPARSE), []),
        (X, ONE_HOT, lambda: model_with(keras.losses.CategoricalCrossentropy(True), 3, None), []),
        (X, Y > 0, lambda: model_with("binary_crossentropy", 1, "sigmoid"), []),
        (X, Y + 1, lambda: model_with("mse", 1, None), []),
        (X * 99, Y, lambda: model_with(SPARSE, first=[keras.layers.BatchNormalization()]), []),
        (X[:, :4], Y, lambda: model_with(SPARSE), [r"shape \(None, 4\).*input of \(None, 5\)"]),
        (X, ONE_HOT, lambda: model_with(SPARSE), ["one-hot labels need categorical_crossentropy"]),
        (X, Y, lambda: model_with(DENSE, first=[]), ["integer labels need sparse_categorical"]),
        (X, Y, lambda: model_with(SPARSE, 2), ["has 2 classes.*runs from 0 to 2"]),
        (X, Y, lambda: model_with("binary_crossentropy", 1, "sigmoid"), ["targets from 0 to 1"]),
        (X, Y, lambda: model_with(SPARSE, 3, None), ["from_logits=True"]),
        (X, X, lambda: model_with("mse"), [r"\(5,\) and the model's output has \(3,\)"]),
        (X, None, lambda: model_with("mse"), ["no targets"]),
        (X, (Y, Y), lambda: model_with(SPARSE), ["do not match the model's outputs"]),
    ],
)
def test_against_a_model(h5_loader, x, y, model, patterns):
    model = model()
    was_built = model.built
    assert_problems(check(h5_loader(x, y), model), *patterns)
    assert model.built == was_built


@pytest.mark.keras
def test_named_outputs_are_paired_by_name(h5_loader):
    inputs = keras.Input((5,))
    heads = keras.layers.Dense(3, "softmax", name="kind"), keras.layers.Dense(1, name="size")
    model = keras.Model(inputs, [head(inputs) for head in heads])
    model.compile("sgd", {"size": "mse", "kind": SPARSE})
    assert_problems(check(h5_loader(X, {"size": X[:, 0], "kind": Y}), model))
    assert_problems(check(h5_loader(X, [ONE_HOT, X[:, 0]]), model), r"`y\[0\]`.*one-hot labels")


@pytest.mark.parametrize(
    "x", [X, X[:, 0], IMAGES, IMAGES[..., 0], X.reshape(600, 5, 1, 1), X * np.nan]
)
@pytest.mark.parametrize("y", [Y, None])
def test_the_plot_is_a_picture(h5_loader, tmp_path, x, y):
    check(h5_loader(x, y)).plot(tmp_path / "plot.png")
    assert matplotlib.image.imread(tmp_path / "plot.png").std() > 0.05


def test_the_commands_exit_codes(tmp_path, capsys):
    path = str(write(tmp_path / "a.h5", x=X, raw=IMAGES, y=Y))
    assert main(["check", path, "-x", "x", "-y", "y", "--plot", str(tmp_path / "a.png")]) == 0
    assert (tmp_path / "a.png").exists()
    assert main(["check", path, "-x", "raw"]) == 1
    assert "unscaled" in capsys.readouterr().out
    assert main(["check", path, "-x", "X"]) == 2
    assert re.fullmatch(
        r"keras-h5seq: error: .*a.h5.*Did you mean 'x'.*\n", capsys.readouterr().err
    )
    assert main(["check", path]) == 0
    assert "'x', 'y'" in capsys.readouterr().out


def test_the_command_takes_a_users_own_loader(tmp_path, capsys, monkeypatch):
    write(tmp_path / "a.h5", raw=IMAGES, y=Y)
    (tmp_path / "my_loaders.py").write_text(
        "from keras_h5seq import H5Sequence\n"
        "class Scaled(H5Sequence):\n"
        "    def preprocess(self, batch, rng, training): return batch[0] / 255, batch[1]\n"
        "raw = H5Sequence('a.h5', 'raw', 'y')\n"
        "def scaled(): return Scaled('a.h5', 'raw', 'y')\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # so that the path is restored
    assert [main(["check", f"my_loaders:{name}"]) for name in ("scaled", "raw", "no")] == [0, 1, 2]
    assert "my_loaders has no 'no'" in capsys.readouterr().err


def embedding_model(kind):
    layers = keras.layers
    if kind == "sequential":
        model = keras.Sequential(
            [layers.Embedding(50, 4), layers.Flatten(), layers.Dense(3, "softmax")]
        )
    else:
        inputs = {"ids": keras.Input((7,), name="ids"), "size": keras.Input((1,), name="size")}
        embedded = layers.Flatten()(layers.Embedding(50, 4)(inputs["ids"]))
        joined = layers.Concatenate()([embedded, inputs["size"]])
        model = keras.Model(inputs, layers.Dense(3, "softmax")(joined))
    model.compile("sgd", SPARSE)
    return model


@pytest.mark.keras
@pytest.mark.parametrize("kind", ["sequential", "functional"])
def test_ids_beyond_an_embedding(kind):
    def report_on(ids):
        x = ids if kind == "sequential" else {"size": X[:, :1], "ids": ids}
        return check(H5Sequence(x=x, y=Y), embedding_model(kind))

    ids = RNG.integers(50, size=(600, 7))
    assert_problems(report_on(ids))
    report = report_on(ids + 1)
    assert_problems(report, "Embedding .* takes ids from 0 to 49, but `x.*` runs from 1 to 50")
    assert report.bad_rows.tolist() == np.flatnonzero((ids == 49).any(axis=1)).tolist()


@pytest.mark.keras
def test_a_full_check_finds_one_label_that_the_model_lacks(monkeypatch):
    monkeypatch.setattr(sample, "_MOST_ROWS", 50)
    loader = H5Sequence(x=X, y=changed(Y, 300, 3))
    assert_problems(check(loader, model_with(SPARSE)))
    report = check(loader, model_with(SPARSE), full=True)
    assert_problems(report, "has 3 classes.*runs from 0 to 3, first in row 300")
    assert report.bad_rows.tolist() == [300]
    ignoring = model_with(keras.losses.SparseCategoricalCrossentropy(ignore_class=3))
    assert_problems(check(loader, ignoring, full=True))


@pytest.mark.keras
@pytest.mark.parametrize(
    ("weights", "patterns"),
    [
        (np.ones((600, 5)), []),
        (np.ones((600, 1)), []),
        (np.ones((600, 5, 3)), [r"`sample_weight` has rows of shape \(5, 3\).*shape \(5,\)"]),
        (np.ones((600, 4)), [r"`sample_weight` has rows of shape \(4,\)"]),
        (changed(np.ones((600, 5)), 9, -1), ["negative in 1 of 600 rows sampled, first in row 9"]),
        (np.zeros((600, 5)), ["is 0 in every row"]),
    ],
)
def test_weights_that_do_not_suit_the_loss(weights, patterns):
    model = model_with(SPARSE, first=[keras.Input((5, 1))])
    loader = H5Sequence(x=X[..., None], y=RNG.integers(3, size=(600, 5)), sample_weight=weights)
    assert_problems(check(loader, model), *patterns)


def test_a_jump_in_time_under_windows(tmp_path):
    days = np.delete(np.arange(630), np.s_[200:230])
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", len(days))
        time = file.createVariable("time", "i4", ("time",))
        time.units = "days since 2020-01-01"
        time[:] = days
        file.createVariable("a", "f4", ("time",))[:] = X[:, 0]
    series = H5Array(tmp_path / "a.nc", "a")
    assert_problems(check(H5Sequence(x=series.windows(5))), "1 jump in the time .* row 200 of 'a'")
    for x in (series, series.windows(5, groups=days > 200), series.take(range(200)).windows(5)):
        assert_problems(check(H5Sequence(x=x)))


@pytest.mark.parametrize("scale", [lambda x: x / 255, lambda x: (x - 127) / 74])
def test_scaling_only_in_training(scale):
    class Scaled(H5Sequence):
        def preprocess(self, batch, rng, training):
            x = batch[0].astype("f4")
            return (scale(x) if training else x,)

    assert_problems(check(Scaled(x=IMAGES)), "in training, but 12.* under evaluate.*`if training`")


def test_augmentation_only_in_training_is_no_problem():
    class Augmented(H5Sequence):
        def preprocess(self, batch, rng, training):
            x = batch[0] / 255
            if training:
                x = x[:, ::-1] * rng.uniform(0.6, 1.4) + rng.normal(0, 0.3, x.shape)
            return (x,)

    assert_problems(check(Augmented(x=IMAGES)))
