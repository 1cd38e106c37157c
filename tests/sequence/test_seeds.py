"""`seed=None` repeats and varies as arrays do."""

import json

import keras
import numpy as np
import pytest
from helpers import write
from models import Recorder, assert_same_weights, classifier, every_worker

from keras_h5seq import H5Sequence

ROWS = 60
NUMBERS = np.arange(ROWS, dtype="f4")[:, None]
X = np.random.default_rng(0).normal(size=(ROWS, 4)).astype("f4")
Y = np.arange(ROWS) % 3


def unseeded(**options):
    return H5Sequence(x=X, y=Y, batch_size=8, seed=None, **options)


def order_of(loader):
    return np.concatenate([loader.rows(index) for index in range(len(loader))]).tolist()


def test_the_global_seed_decides_the_order_and_the_split():
    def made_after(seed):
        keras.utils.set_random_seed(seed)
        loader = unseeded()
        return order_of(loader), loader.split(0.25, shuffle=True)[1].rows().tolist()

    first, again, other = map(made_after, (1, 1, 2))
    assert first == again
    assert first[0] != other[0]
    assert first[1] != other[1]


def test_the_seed_in_use_can_be_read_and_fixed():
    loader = unseeded()
    assert order_of(loader) == order_of(H5Sequence(x=X, batch_size=8, seed=loader.seed))
    with pytest.raises(ValueError, match="shard.*seed=None"):
        loader.shard(0, 2)
    loader.seed = 3
    fixed = H5Sequence(x=X, batch_size=8, seed=3)
    assert order_of(loader.shard(0, 2)) == order_of(fixed.shard(0, 2))


def test_each_new_view_draws_afresh_in_a_loop_of_ones_own():
    loader = unseeded()
    assert order_of(loader.resample(np.ones(ROWS))) != order_of(loader.resample(np.ones(ROWS)))
    assert order_of(loader.mix(Y)) != order_of(loader.mix(Y))


@pytest.mark.keras
@every_worker
def test_seed_build_fit_repeats_on_one_loader(workers):
    def trained(seed):
        model = classifier()
        keras.utils.set_random_seed(seed)
        model.fit(loader, epochs=2, verbose=0)
        return model

    with unseeded(**workers) as loader:
        first, again, other = map(trained, (5, 5, 6))
    assert_same_weights(first, again)
    assert not np.array_equal(first.get_weights()[0], other.get_weights()[0])


@pytest.mark.keras
def test_a_fit_starts_at_its_initial_epoch_and_leaves_the_splits_alone():
    loader = unseeded()
    held_out = loader.split(0.25, shuffle=True)[1].rows().tolist()
    first_fold = loader.folds(3, shuffle=True)[0][1].rows().tolist()
    model = classifier()
    model.fit(loader, epochs=7, initial_epoch=5, verbose=0)
    assert loader.epoch == 7
    model.fit(loader, epochs=1, verbose=0)
    assert loader.epoch == 1
    assert loader.split(0.25, shuffle=True)[1].rows().tolist() == held_out
    assert loader.folds(3, shuffle=True)[0][1].rows().tolist() == first_fold


@pytest.mark.keras
def test_a_state_brings_its_seed():
    loader = H5Sequence(x=NUMBERS, y=NUMBERS, batch_size=10, seed=None)
    batches = iter(loader)
    served = next(batches)[0][:, 0]
    resumed = H5Sequence(x=NUMBERS, y=NUMBERS, batch_size=10, seed=None)
    resumed.set_state(json.loads(json.dumps(loader.get_state())))
    model = Recorder(ROWS)
    model.record(resumed)
    np.testing.assert_array_equal(model.epochs[0], ~np.isin(np.arange(ROWS), served))


@pytest.mark.keras
def test_a_backup_brings_its_seed(tmp_path):
    def crash(batch, logs):
        if loader.epoch == 1 and batch == 4:
            raise InterruptedError

    whole = classifier()
    whole.fit(unseeded(), epochs=3, verbose=0)

    model = classifier()
    loader = unseeded()
    crasher = keras.callbacks.LambdaCallback(on_train_batch_end=crash)
    callbacks = [loader.backup(tmp_path / "backup", save_freq=2), crasher]
    with pytest.raises(InterruptedError):
        model.fit(loader, epochs=3, verbose=0, callbacks=callbacks)

    model = classifier()
    keras.utils.set_random_seed(99)
    loader = unseeded()
    model.fit(loader, epochs=3, verbose=0, callbacks=[loader.backup(tmp_path / "backup")])
    assert_same_weights(model, whole)


def rows_seen_in_rounds(make_view):
    model = Recorder(ROWS)
    seen = np.zeros(ROWS, bool)
    for number in range(10):
        model.record(make_view(number))
        seen |= model.epochs[0] > 0
    return seen.sum()


@pytest.mark.keras
def test_rounds_of_resampling_reach_every_row():
    keras.utils.set_random_seed(0)
    train = H5Sequence(x=NUMBERS, y=NUMBERS, batch_size=30, seed=None)
    assert rows_seen_in_rounds(lambda _: train.resample(np.ones(ROWS))) == ROWS


@pytest.mark.keras
def test_identical_keras_tuner_trials_score_alike(tmp_path):
    import keras_tuner

    def build(hyperparameters):
        hyperparameters.Choice("unused", [1, 2, 3])
        return classifier()

    path = write(tmp_path / "train.h5", x=X, y=Y)
    train, val = H5Sequence(path, "x", "y", batch_size=8, seed=None).split(0.25, shuffle=True)
    tuner = keras_tuner.GridSearch(build, "val_loss", directory=tmp_path)
    tuner.search(train, validation_data=val, epochs=2, verbose=0)
    scores = [trial.score for trial in tuner.oracle.get_best_trials(3)]
    assert len(scores) == 3
    assert len(set(scores)) == 1


@pytest.mark.keras
def test_preprocess_gets_the_same_draws_in_fit_as_from_indexing():
    draws = []

    class Drawing(H5Sequence):
        def preprocess(self, batch, rng, training):
            draws.append(rng.random())
            return batch

    loader = Drawing(x=np.zeros((70, 4), "f4"), y=np.zeros(70, int), batch_size=1)
    classifier().fit(loader, epochs=2, verbose=0)
    in_fit = draws[-140:]
    draws.clear()
    for loader.epoch in range(2):
        for index in range(70):
            loader[index]
    assert in_fit == draws
    assert len(set(draws)) == 140
