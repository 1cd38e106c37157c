"""Views and whole passes, with scikit-learn and NumPy as oracles."""

import pickle

import h5py
import keras
import numpy as np
import pytest
from helpers import assert_same, numbered, write
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.utils.class_weight import compute_class_weight

from keras_h5seq import H5Array, H5Sequence

X = numbered(100, 2)
Y = np.repeat([0, 1, 3], [70, 20, 10])


class Marked(H5Sequence):
    def __init__(self, *arguments, mark=1000, **options):
        super().__init__(*arguments, **options)
        self.mark = mark

    def preprocess(self, batch, rng, training):
        x, y = batch
        return x + self.mark * training, y + 1


def rows_of(loader):
    return np.concatenate([loader.rows(index) for index in range(len(loader))])


@pytest.fixture
def loader(h5_loader):
    return h5_loader(X, Y, batch_size=8)


def test_views_keep_the_subclass_and_have_their_own_epoch(h5_loader):
    loader = h5_loader(X, Y % 2, cls=Marked, mark=5000, steps_per_epoch=2, block_size=2)
    loader.epoch = 3
    train, validation = loader.split(0.25)
    train.on_epoch_end()
    assert (type(train), train.epoch, validation.epoch, loader.epoch) == (Marked, 4, 3, 3)
    assert (len(train), train.training, validation.training) == (2, True, False)
    assert_same(train[0][0], X[train.rows(0)] + 5000)
    assert_same(validation[0][0], X[75:])
    assert not validation.subset([0]).training


def test_subsets_are_positions_in_the_view_and_compose(loader):
    picks = np.array([5, 0, 5, -1])
    view = loader.subset(np.s_[::-2]).subset(np.arange(50) >= 10).subset(picks)
    picks[:] = 0
    assert rows_of(view.ordered()).tolist() == [69, 79, 69, 1]
    assert sorted(rows_of(view)) == [1, 69, 69, 79]
    with pytest.raises(IndexError, match="out of range for 4 rows"):
        view.subset([4])
    with pytest.raises(ValueError, match="no rows"):
        view.subset([])


def test_a_billion_rows_cost_no_memory(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**9,), "u1", fillvalue=3)
    x = H5Array(tmp_path / "a.h5").windows(10)
    train, validation = H5Sequence(x=x).subset(np.s_[1000:]).split(0.5)
    assert train.ordered().rows(-1)[-1] + 10 == validation.rows(0)[0]
    assert (train.shard(1, 4)[-1][0] == 3).all()
    assert len(pickle.dumps((train, validation))) < 5000


@pytest.mark.parametrize("shuffle", [False, True])
def test_stratified_split(loader, shuffle):
    train, validation = loader.split(0.2, stratify=True, shuffle=shuffle)
    assert np.bincount(validation.targets()).tolist() == [14, 4, 0, 2]
    assert sorted([*rows_of(train), *rows_of(validation)]) == list(range(100))
    tails = [*range(56, 70), *range(86, 90), 98, 99]
    assert (rows_of(validation).tolist() == tails) is not shuffle


def test_a_shuffled_split_depends_on_the_seed_alone(h5_loader):
    def held_out(seed, epoch):
        loader = h5_loader(X, seed=seed)
        loader.epoch = epoch
        return rows_of(loader.split(0.33, shuffle=True)[1]).tolist()

    assert len(held_out(0, 0)) == 33
    assert held_out(0, 0) == held_out(0, 5) != held_out(1, 0)


@pytest.mark.parametrize("stratify", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_groups_stay_whole(loader, shuffle, stratify):
    groups = np.array([f"patient {row // 2}" for row in range(100)])
    train, validation = loader.split(0.2, groups=groups, shuffle=shuffle, stratify=stratify)
    assert not set(groups[rows_of(train)]) & set(groups[rows_of(validation)])
    assert (train.num_samples, validation.num_samples) == (80, 20)
    if stratify:
        assert np.bincount(validation.targets()).tolist() == [14, 4, 0, 2]


def test_groups_by_file_and_by_dataset(tmp_path):
    for k in range(3):
        write(tmp_path / f"{k}.h5", a=np.zeros(4), b=np.zeros(6))
    loader = H5Sequence(tmp_path, "?")
    assert rows_of(loader.split(0.2, groups="file")[1]).tolist() == list(range(20, 30))
    assert rows_of(loader.split(0.2, groups="dataset")[1]).tolist() == list(range(24, 30))


@given(
    length=st.integers(1, 6),
    stride=st.integers(1, 7),
    fraction=st.floats(0.1, 0.5),
    view=st.sampled_from([np.s_[:], np.s_[::-1], np.s_[3::2], [9, 1, 0, 7, 8, 2, 11, 12]]),
    options=st.sampled_from([{}, {"groups": "dataset", "shuffle": True}, {"stratify": True}]),
)
def test_windows_share_no_step_and_only_those_that_would_are_dropped(
    tmp_path_factory, length, stride, fraction, view, options
):
    path = tmp_path_factory.mktemp("series") / "a.h5"
    series = H5Array(write(path, a=np.arange(60), b=np.arange(60, 100)), "?")
    steps = series.windows(length, stride=stride)[:]
    labels = steps[:, 0] // 30 % 2
    loader = H5Sequence(x=series.windows(length, stride=stride, steps=0), y=labels).subset(view)
    members = rows_of(loader.ordered())
    assume("groups" not in options or steps[members].max() >= 60)
    try:
        train, validation = loader.split(fraction, **options)
    except ValueError as error:
        assume("Every training window" not in str(error))
        raise
    held = set(steps[rows_of(validation)].ravel())
    assert sorted(rows_of(train)) == sorted(row for row in members if not held & set(steps[row]))


def test_a_shuffled_split_of_overlapping_windows_is_refused(h5_file):
    series = H5Array(h5_file(x=X))
    with pytest.raises(ValueError, match="would leak.*`groups`"):
        H5Sequence(x=series.windows(5)).split(0.2, shuffle=True)
    assert H5Sequence(x=series.windows(5, stride=5)).split(0.2, shuffle=True)[0].num_samples == 16


def test_resample(h5_loader):
    loader = h5_loader(X, Y, batch_size=1000, steps_per_epoch=9)
    balanced = loader.resample("balanced")
    np.testing.assert_allclose(np.bincount(Y[rows_of(balanced)])[[0, 1, 3]], 3000, rtol=0.06)
    assert rows_of(balanced.ordered()).tolist() == list(range(100))
    assert set(rows_of(loader.subset([7, 8, 9]).resample([1, 0, 2]))) == {7, 9}
    assert not np.array_equal(balanced.shard(0, 2).rows(0), balanced.shard(1, 2).rows(0))


def test_shards(loader):
    shards = [loader.shard(index, 3) for index in range(3)]
    assert [shard.num_samples for shard in shards] == [33] * 3
    assert len(set(np.concatenate([rows_of(shard) for shard in shards]))) == 99
    assert_same(np.concatenate([shard.targets() for shard in shards]), Y)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda it: it.shard(0, 2).subset([0]), "`subset` cannot follow"),
        (lambda it: it.resample("balanced").split(0.5), "`split` cannot follow"),
        (lambda it: it.shard(2, 2), "less than count=2"),
        (lambda it: it.shard(0, 101), "no rows"),
        (lambda it: it.split(1), "between 0 and 1"),
        (lambda it: it.subset([0]).split(0.1), "leaves one side"),
        (lambda it: it.split(0.1, groups="file"), "one group"),
        (lambda it: it.split(0.1, groups="patient"), "'file' or 'dataset'"),
        (lambda it: it.split(0.1, groups=[1, 2]), "100 in all"),
        (lambda it: it.resample("even"), "'balanced' or one per row"),
        (lambda it: it.resample(np.zeros(100)), "not all zero"),
        (lambda it: it.resample(Y - 1), "not negative"),
        (lambda it: it.stats(axis=0), "feature axes"),
    ],
)
def test_misuse(loader, misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(loader)


def test_targets_are_what_the_model_gets_and_x_is_not_read(tmp_path, h5_loader):
    x = write(tmp_path / "x.h5", x=X)
    loader = H5Sequence(x=H5Array(x), y={"a": Y, "b": Y / 2}, drop_remainder=True)
    x.unlink()
    targets = loader.subset(np.s_[::-1]).targets()
    assert_same(targets["a"], Y[::-1])
    assert_same(targets["b"], Y[::-1].astype("f4") / 2)
    assert_same(h5_loader(X, Y, cls=Marked).targets(), Y + 1)
    with pytest.raises(ValueError, match="no targets"):
        h5_loader(X).targets()


@pytest.mark.parametrize("y", [Y, Y[:, None], Y.astype("f4"), np.eye(4)[Y]])
def test_class_weight_is_scikit_learns(h5_loader, y):
    expected = compute_class_weight("balanced", classes=np.unique(Y), y=Y)
    assert h5_loader(X, y).class_weight() == pytest.approx(
        dict(zip([0, 1, 3], expected, strict=True))
    )


@pytest.mark.parametrize("y", [Y / 2, X, (Y, Y)])
def test_class_weight_needs_classes(h5_loader, y):
    with pytest.raises(ValueError, match=r"class_weight\(\) needs"):
        h5_loader(X, y).class_weight()


@pytest.mark.parametrize(
    ("axis", "reduced"), [(-1, (0, 1)), (1, (0, 2)), ((1, 2), 0), (None, None)]
)
def test_stats_are_numpys(h5_loader, monkeypatch, axis, reduced):
    monkeypatch.setattr("keras_h5seq.array.stats.PASS_BYTES", 500)
    x = np.random.default_rng(0).normal(1e8, [1, 2, 3], (100, 4, 3))
    stats = h5_loader(x, Y, cls=Marked).subset(np.s_[10:]).stats(axis=axis)
    np.testing.assert_allclose(stats.mean, x[10:].mean(reduced), rtol=1e-14)
    np.testing.assert_allclose(stats.variance, x[10:].var(reduced), rtol=1e-6)
    np.testing.assert_array_equal(
        [stats.min, stats.max], [x[10:].min(reduced), x[10:].max(reduced)]
    )


@pytest.mark.slow
def test_stats_of_several_inputs_suit_normalization(h5_loader):
    stats = h5_loader({"table": X, "byte": (Y + 250).astype("u1")}).stats()
    assert stats["byte"].mean == pytest.approx(250.5)
    layer = keras.layers.Normalization(mean=stats["table"].mean, variance=stats["table"].variance)
    expected = (X - X.mean(0)) / X.std(0)
    np.testing.assert_allclose(keras.ops.convert_to_numpy(layer(X)), expected, atol=1e-5)
