"""What NumPy code on an `H5Array` reads, what it holds in memory, and what it is refused."""

import tracemalloc

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, numbered, write
from models import KERAS
from numpy.lib.stride_tricks import sliding_window_view

from keras_h5seq import H5Array, H5Sequence, concatenate, system, write_h5

X = numbered(2000, 32, 32, 3, dtype="u1")
CLIPS = [numbered(length, 3, start=length) for length in (2, 5, 4, 2, 5, 1)]


@pytest.fixture
def x(tmp_path):
    return H5Array(write(tmp_path / "a.h5", x=X))


@pytest.fixture
def clips(tmp_path):
    return H5Array(write_h5(tmp_path / "clips.h5", {"x": CLIPS}))


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_slice_reads_only_its_box(x, counts):
    assert_same((x / 255)[:, 0, 0, 0][:], X[:, 0, 0, 0] / 255)
    assert counts().bytes_read <= X.nbytes / 32
    assert_same(x[5:9, 3], X[5:9, 3])
    assert counts().bytes_read == X[5:9, 3].nbytes


def test_patches_pass_their_boxes_through_functions_of_later_axes(tmp_path, counts):
    values = numbered(2, 256, 256, 3)
    array = H5Array(write(tmp_path / "a.h5", x=values))

    def shaped(x):
        return np.stack([x[:, 8::2].mean(axis=-1), np.log1p(x[:, 8::2, :, [2]])[..., 0]], -1)

    patch = shaped(array).patches((8, 8))[33]
    assert counts().bytes_read < values[0].nbytes / 100
    assert_same(patch, shaped(values)[0, 8:16, 8:16])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x / 255).mean(axis=0),
        lambda x: (x / 255).std(),
        lambda x: (x / 255).mean(axis=(1, 2))[:],
        lambda x: np.unique(x, return_counts=True),
        lambda x: np.histogram(x),
        lambda x: H5Sequence(x / 255).stats(),
    ],
)
def test_a_pass_takes_bounded_memory(x, limit, function):
    limit(cores=2)
    long = concatenate([x] * 20)
    assert peak_of(lambda: function(long)) < long.nbytes / 5


def test_a_sum_of_float32_does_not_stall_as_numpys_does(tmp_path):
    values = np.ones((100_000, 2), "f4")
    values[0] = 2**24
    total = H5Array(write(tmp_path / "a.h5", x=values)).sum(axis=0)
    assert_same(total, values.sum(axis=0, dtype="f8").astype("f4"))


@pytest.mark.parametrize(
    "load",
    [np.asarray, np.zeros_like, H5Array.tolist, lambda x: x[:1500], lambda x: np.median(x, 0)],
)
def test_what_would_not_fit_in_free_memory_is_refused_unread(x, limit, counts, load):
    limit(free_memory=X.nbytes // 2)
    with pytest.raises(ValueError, match=r"a\.h5.* is free.*take.*subset.*map.*H5Sequence\(x, y\)"):
        load(x)
    assert counts().bytes_read == 0
    assert_same(x[:500], X[:500])
    assert x.max() == X.max()


def test_the_result_counts_and_not_what_is_stored(x, limit):
    limit(free_memory=2 * X.nbytes)
    assert_same(np.asarray(x), X)
    for load in (
        lambda: np.asarray(x, "f4"),
        lambda: (x / 255)[:],
        lambda: np.outer(x, x + 1 + 0.5),
    ):
        with pytest.raises(ValueError, match="is free"):
            load()


def test_ragged_rows_are_measured_before_they_are_loaded(tmp_path, limit):
    rows = H5Array(write(tmp_path / "a.h5", x=X.ravel())).segments(np.arange(0, X.size + 1, 3072))
    limit(free_memory=X.nbytes // 2)
    with pytest.raises(ValueError, match="is free"):
        rows[:]


@pytest.mark.keras
def test_fit_on_an_array_that_would_not_fit_names_the_loader(x, limit):
    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    limit(free_memory=X.nbytes // 2)
    with pytest.raises(ValueError, match=r"H5Sequence\(x, y\)"):
        model.fit(x, np.zeros(len(x)), verbose=0)


def test_equality_and_truth_are_numpys(tmp_path):
    path = write(tmp_path / "a.h5", a=[1, 2, 3, 4], b=[1, 2, 0, 4], zero=[0], text=["p", "q"] * 2)
    a, b, zero, text = (H5Array(path, key) for key in ("a", "b", "zero", "text"))
    assert np.mean(a == b) == 0.75
    assert (text == np.array(["p", "p", "q", "q"])).tolist() == [True, False, False, True]
    assert (bool(zero), bool(zero + 1), 3 in a, 3 in b) == (False, True, True, False)
    with pytest.raises(ValueError, match="truth value"):
        bool(a)


def test_an_operand_is_copied_unless_it_has_a_row_for_each_sample(x):
    mean = np.ones(3)
    weights = np.ones((len(X), 1, 1, 1))
    scaled = (x - mean) * weights
    mean += 1
    weights += 1
    assert_same(scaled[:2], (X[:2] - np.ones(3)) * 2)


def test_a_stored_operand_with_fewer_axes_is_the_same_for_each_sample(x, tmp_path):
    mean = H5Array(write(tmp_path / "mean.h5", mean=X.mean(axis=0)))
    centred = x - mean
    assert isinstance(centred, H5Array)
    assert_same(centred[:2], X[:2] - X.mean(axis=0))


def test_operators_in_place_keep_the_type_and_reach_every_name(x):
    def standardise(values):
        values = values.astype("f4")
        alias = values
        before = values.copy()
        values /= 255
        values -= np.array([0.1, 0.2, 0.3])
        return alias[:5], before[:5]

    for actual, expected in zip(standardise(x), standardise(X), strict=True):
        assert_same(actual, expected)
    with pytest.raises(TypeError, match="read-only.*np.where"):
        x[x > 3] = 0
    with pytest.raises(TypeError, match="read-only"):
        np.nan_to_num(x, copy=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.log1p(x) - np.arange(3),
        lambda x: x[..., :2],
        lambda x: x[:, :4],
        lambda x: x[..., None],
        lambda x: np.concatenate([x, 2 * x], axis=-1),
    ],
)
def test_padding_is_followed(clips, function):
    shaped = function(clips.pad())
    real = [function(clip[None])[0] for clip in CLIPS]
    loader = H5Sequence(shaped, batch_size=2)
    np.testing.assert_allclose(
        loader.stats().mean, np.concatenate(real).reshape(-1, real[0].shape[-1]).mean(0), 1e-6
    )
    assert shaped.mask()[:].sum(axis=1).tolist() == list(map(len, real))
    assert min(batch.shape[1] for (batch,) in loader.bucket(2)) == 2


def test_padding_that_a_function_moves_is_refused_in_stats(clips):
    with pytest.raises(ValueError, match="holds padding"):
        H5Sequence(np.flip(clips.pad(), 1)).stats()


def test_numpys_windows_are_split_as_windows(tmp_path):
    series = H5Array(write(tmp_path / "a.h5", x=numbered(100, 1)))
    windows = sliding_window_view(series * 1, 10, axis=0)
    train, validation = H5Sequence(windows[..., :-1], windows[:, 0, -1]).split(0.2)
    assert train.targets().max() < validation[0][0].min()


@pytest.mark.parametrize(
    "shift", [lambda x: x[:, 4:], lambda x: x[:, :3:-1], lambda x: x[:, 4:, [0]]]
)
def test_patches_of_slices_are_kept_apart_by_their_pixels(tmp_path, shift):
    image = H5Array(write(tmp_path / "a.h5", x=numbered(1, 164, 1)))
    loader = H5Sequence(image[:, :160].patches(8), shift(image).patches(8), batch_size=20)
    sides = [np.concatenate(view.ordered()[0]) for view in loader.split(0.2)]
    assert not np.intersect1d(*sides).size


def test_a_state_knows_the_data_beneath_an_expression(x):
    state = H5Sequence(np.log1p(x[..., 0])).get_state()
    H5Sequence(np.log1p(x[..., 0])).set_state(state)
    with pytest.raises(ValueError, match="other data"):
        H5Sequence(np.log1p(x.take(np.arange(len(x))[::-1])[..., 0])).set_state(state)


@pytest.mark.parametrize(
    "workers", [{}, {"workers": 2}, {"workers": 2, "use_multiprocessing": True}]
)
def test_expressions_give_the_same_batches_on_any_workers(x, workers):
    def shaped(x):
        return np.flip(x[:, :4] - np.arange(3), 2) @ np.eye(3)

    with H5Sequence(shaped(x), x.max(axis=(1, 2, 3)), batch_size=100, **workers) as loader:
        for index, (inputs, _) in enumerate(loader):
            assert_same(inputs, shaped(X[loader.rows(index)]).astype("f4"))


def test_the_input_of_map_is_read_in_groups_and_its_function_gets_single_batches(
    tmp_path, counts, monkeypatch
):
    monkeypatch.setattr(system, "disk_reads", lambda: 0)  # a cold disk would put groups off
    values = numbered(640, 8)
    sizes = set()

    def negated(rows):
        sizes.add(len(rows))
        return -rows

    array = np.abs(H5Array(write(tmp_path / "a.h5", x=values))).map(negated)[:, ::2] + 1
    loader = H5Sequence(array, batch_size=10)
    epochs = loader.epochs(2)
    list(next(epochs))
    sizes.clear()
    counts()
    batches = next(epochs)
    assert_same(next(batches)[0], 1 - values[loader.rows(0), ::2])
    assert counts().bytes_read == values.nbytes
    list(batches)
    assert sizes == {10}


@pytest.mark.parametrize("first_gap", [0, 30_000, 59_990])
def test_map_refuses_filling_gaps_with_the_mean_of_the_batch(tmp_path, first_gap):
    values = numbered(60_000, 2)
    values[first_gap::50, 0] = np.nan
    array = H5Array(write(tmp_path / "a.h5", x=values))
    with pytest.raises(ValueError, match="another result alone"):
        array.map(lambda rows: np.where(np.isnan(rows), np.nanmean(rows, axis=0), rows))
    assert array.map(np.nan_to_num)[first_gap, 0] == 0


def test_columns_by_name(tmp_path):
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [0.5, 1.5, 2.5], "c": [7, 8, 9]})
    frame.to_hdf(tmp_path / "frame.h5", key="table")
    with h5py.File(tmp_path / "others.h5", "w") as file:
        file["records"] = frame.to_records(index=False)
        file.update({f"group/{name}": frame[name] for name in frame})
    tables = [
        H5Array(tmp_path / "frame.h5"),
        H5Array(tmp_path / "others.h5", "records"),
        H5Array(tmp_path / "others.h5", "group", fields=["a", "b", "c"]),
    ]
    for table in tables:
        assert table.columns == ["a", "b", "c"]
        assert_same(table["c"][:], frame["c"].to_numpy())
        assert_same(table[["b", "a"]][:], frame[["b", "a"]].to_numpy())
        assert table[["b", "a"]].columns == ["b", "a"]
        assert concatenate([table, table]).take([5, 0])["a"].tolist() == [3, 1]
        assert not hasattr(table["a"], "columns")
        with pytest.raises(KeyError, match="no field 'd'"):
            table[["a", "d"]]


@pytest.mark.keras
@pytest.mark.skipif(KERAS < (3, 14), reason="older ones take no iterable")
@pytest.mark.parametrize("axis", [1, -1, None])
def test_normalization_adapts_as_on_the_loaded_array(x, axis):
    on_disk = keras.layers.Normalization(axis=axis)
    in_memory = keras.layers.Normalization(axis=axis)
    on_disk.adapt(x + np.arange(32)[:, None, None])
    in_memory.adapt(X + np.arange(32)[:, None, None])
    for actual, expected in zip(on_disk.get_weights(), in_memory.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-3)


@pytest.mark.slow
def test_other_layers_adapt_as_on_the_loaded_array(tmp_path):
    texts = np.array(["a cat sat", "a dog", "the cat", "a cat"], object)
    numbers = np.random.default_rng(0).normal(size=(1000, 2))
    path = write_h5(tmp_path / "a.h5", {"texts": texts, "numbers": numbers})
    makers = {
        "texts": lambda: keras.layers.TextVectorization(output_mode="tf_idf"),
        "numbers": lambda: keras.layers.Discretization(num_bins=7),
    }
    for key, values in {"texts": texts, "numbers": numbers}.items():
        on_disk = makers[key]()
        in_memory = makers[key]()
        on_disk.adapt(H5Array(path, key))
        in_memory.adapt(values)
        np.testing.assert_array_equal(on_disk(values), in_memory(values))


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i2", "S5", "<i2,>f8"])
@pytest.mark.parametrize("index", [np.s_[:], np.s_[7:-3], np.s_[::-1], np.s_[5::2]])
def test_a_long_read_of_a_contiguous_dataset_is_h5pys(tmp_path, dtype, index):
    values = (np.arange(1_500_000) % 30_011).reshape(-1, 3).astype(dtype)
    path = write(tmp_path / "a.h5", before=np.zeros(3, "u1"), x=values)
    with h5py.File(path) as file:
        assert_same(H5Array(path, "x")[index], file["x"][:][index])
