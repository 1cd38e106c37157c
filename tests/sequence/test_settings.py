"""What a loader says of itself stays true of its batches: statistics, `seed` and `shuffle`."""

import tracemalloc

import h5py
import numpy as np
import pytest
from helpers import numbered

from keras_h5seq import H5Sequence, check
from keras_h5seq.testing import assert_loader_contract

X = numbered(50, 3, 4)


class Turned(H5Sequence):
    def preprocess(self, batch, rng, training):
        return (batch[0].transpose(0, 2, 1) / 255 + training,)


def test_stats_of_what_preprocess_returns():
    loader, turned = Turned(x=X, batch_size=16), X.transpose(0, 2, 1) / 255
    stats = loader.stats(preprocessed=True)
    np.testing.assert_allclose(stats.mean, turned.mean(axis=(0, 1)), 1e-5)
    np.testing.assert_allclose(stats.variance, turned.var(axis=(0, 1)), 1e-5)
    np.testing.assert_allclose(loader.stats(preprocessed=False).mean, X.mean(axis=(0, 1)))
    with pytest.raises(ValueError, match="preprocessed=True.*preprocessed=False"):
        loader.stats()


def test_stats_need_no_argument_where_preprocess_only_augments():
    loader = H5Sequence(x=X)
    loader.preprocess = lambda batch, rng, training: (batch[0] + training,)
    np.testing.assert_allclose(loader.stats().mean, X.mean(axis=(0, 1)))


@pytest.mark.parametrize("index", [0, 1, 2])
def test_summaries_of_a_shard_are_those_of_all_rows(index):
    x = np.arange(90.0)
    y = np.repeat([0, 1, 2], [60, 20, 10])
    shard = H5Sequence(x=x, y=y).shard(index, 3)
    for view in (shard, shard.ordered()):
        assert (view.stats().mean, view.stats().variance) == pytest.approx((x.mean(), x.var()))
        assert view.class_weight() == pytest.approx(dict(enumerate(30 / np.bincount(y))))
    assert len(shard.targets()) == 30


def test_seed_and_shuffle_take_effect_from_the_next_loop():
    def order(loader):
        return np.concatenate([x for (x,) in loader]).tolist()

    loader = H5Sequence(x=np.arange(100), workers=2)
    first, loader.seed = order(loader), 5
    assert first != order(loader) == order(H5Sequence(x=np.arange(100), seed=5))
    loader.shuffle = False
    assert order(loader) == list(range(100))


def test_the_contract_finds_draws_in_evaluation():
    class Noisy(H5Sequence):
        def preprocess(self, batch, rng, training):
            return (batch[0] + rng.normal(size=batch[0].shape),)

    with pytest.raises(AssertionError, match="draws from `rng` in evaluation"):
        assert_loader_contract(Noisy(x=X))


@pytest.mark.parametrize("dtype", ["u2", "i4"])
def test_token_ids_are_not_called_unscaled(dtype):
    tokens = np.random.default_rng(0).integers(50_000, size=(200, 16)).astype(dtype)
    assert not check(H5Sequence(x=tokens)).problems


def test_folds_share_their_memory():
    count, loader = 100_000, H5Sequence(x=np.zeros(100_000))
    groups = np.random.default_rng(0).integers(200, size=count)
    tracemalloc.start()
    folds = loader.folds(200, groups=groups)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 10 * 8 * count
    train, val = folds[7]
    assert len(set(groups[val.rows()])) == 1
    assert train.rows().tolist() == np.setdiff1d(np.arange(count), val.rows()).tolist()


def test_epochs_and_steps_work_up_to_their_limit_and_are_refused_beyond_it():
    rows = np.arange(128)
    with pytest.raises(ValueError, match="at most .* rows in all its epochs.*`steps_per_epoch`"):
        H5Sequence(x=rows, steps_per_epoch=2**60)
    longest = H5Sequence(x=rows, steps_per_epoch=2**55)
    assert len(set(longest[-1][0].tolist())) == 32

    for loader in (H5Sequence(x=rows), H5Sequence(x=rows, steps_per_epoch=4)):
        with pytest.raises(ValueError, match="at most .* rows in all its epochs.*`epoch`"):
            loader.epoch = 2**60
        assert loader.epoch == 0
        loader.epoch = 2**53 - 1
        assert sorted(np.concatenate([x for (x,) in loader])) == rows.tolist()


def test_too_many_folds_are_refused_at_once(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**10,), "u1", chunks=(2**24,))
    loader = H5Sequence(tmp_path / "a.h5")
    with pytest.raises(ValueError, match="`count` must be at most 100,000"):
        loader.folds(10**9)
    assert len(loader.folds(1000)) == 1000
