"""`epochs()`, `get_state()`, `set_state()` and `backup()`."""

import itertools
import json
import os
import signal
import uuid

import h5py
import keras
import numpy as np
import pytest
from helpers import ROOT, run_python, write
from hypothesis import given
from hypothesis import strategies as st
from models import WORKERS, Recorder, assert_same_weights, classifier, every_worker

from keras_h5seq import H5Array, H5Sequence, write_h5

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(50, 4)).astype("f4"), RNG.integers(3, size=50)
IDS = np.arange(50)


def rows_in(loader, epoch):
    loader.epoch = epoch
    return [loader.rows(index).tolist() for index in range(len(loader))]


def lists(batches):
    return [batch[0].tolist() for batch in batches]


class Hooked(H5Sequence):
    def on_epoch_begin(self):
        self.calls = (*getattr(self, "calls", ()), self.epoch)

    def preprocess(self, batch, rng, training):
        return batch[0], np.full(len(batch[0]), os.getpid())


@every_worker
def test_epochs_reshuffles_and_fires_the_hooks(workers):
    with Hooked(x=IDS, batch_size=8, **workers) as loader:
        epochs = [list(batches) for batches in loader.epochs(2)]
        for batches in loader.epochs(2):
            next(batches)
        assert (loader.epoch, loader.calls) == (4, (0, 1, 2, 3))
        pids = {batch[1][0] for batch in [*epochs[0], *epochs[1], *loader]}
        assert (os.getpid() in pids, len(pids)) == (False, 2) or workers != WORKERS["processes"]
    assert [lists(each) for each in epochs] == [rows_in(loader, 0), rows_in(loader, 1)]


@every_worker
@pytest.mark.parametrize("taken", [0, 3, 7])
def test_a_state_counts_what_was_handed_out(workers, taken):
    with H5Sequence(x=IDS, batch_size=8, **workers) as loader:
        loader.epoch = 2
        batches = next(loader.epochs(1))
        before = lists(next(batches) for _ in range(taken))
        state = json.loads(json.dumps(loader.get_state()))
    assert (state["epoch"], state["batches"]) == (2, taken)
    resumed = H5Sequence(x=IDS, batch_size=8, workers=3)
    resumed.set_state(state)
    assert resumed.get_state() == state
    rest, following = (lists(each) for each in resumed.epochs(2))
    assert [before + rest, following] == [rows_in(loader, 2), rows_in(loader, 3)]
    resumed.set_state(state)
    assert (lists(resumed), lists(resumed)) == (rest, rows_in(loader, 3))


VERSION_1 = {
    **{"version": 1, "epoch": 2, "batches": 5, "steps": 5, "seed": 0, "num_samples": 50},
    **{"batch_size": 8, "shuffle": True, "drop_remainder": False, "steps_per_epoch": None},
    **{"block_size": 1, "shards": [], "resampled": False, "buckets": None},
}


# Saved by commit e5f3818 after three batches, with the batches that it went on to give.
RELEASED = json.loads((ROOT / "tests" / "released" / "states_version_1.json").read_text())
VIEWS = {
    "plain": lambda loader: loader,
    "shard": lambda loader: loader.shard(1, 2),
    "resample": lambda loader: loader.resample(IDS % 3),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_state_of_version_1_gives_the_batches_of_its_release(name):
    state = RELEASED[name]["state"]
    loader = H5Sequence(x=IDS, batch_size=4, seed=3, steps_per_epoch=state["steps_per_epoch"])
    (view := VIEWS[name.split()[0]](loader)).set_state(state)
    assert lists(view) == RELEASED[name]["rest"]


def test_a_state_of_version_1_takes_another_batch_size():
    loader = H5Sequence(x=IDS, batch_size=3)
    loader.set_state(VERSION_1)
    assert flat(lists(loader)) == flat(rows_in(loader, 2))[40:]


def flat(batches):
    return [row for batch in batches for row in batch]


SETUPS = st.tuples(st.integers(1, 12), st.integers(1, 4), st.integers(0, 4))


@given(setups=st.lists(SETUPS, min_size=2, max_size=4), shuffle=st.booleans())
def test_each_row_comes_once_through_any_changes_of_batch_size_and_processes(setups, shuffle):
    state, seen = None, []
    for turn, (size, count, steps) in enumerate(setups, 1):
        shards = [
            H5Sequence(x=IDS, batch_size=size, shuffle=shuffle).shard(k, count)
            for k in range(count)
        ]
        for shard in shards if state else ():
            shard.set_state(state)
        served = [
            lists(itertools.islice(each, steps if turn < len(setups) else None)) for each in shards
        ]
        assert (
            len({tuple(map(len, each)) for each in served}) == 1
        )  # equal steps, or they would hang
        seen += flat(flat(served))
        state = json.loads(json.dumps(shards[-1].get_state()))
    assert len(set(seen)) == len(seen) > len(IDS) - max(count for _, count, _ in setups)
    assert rows_in(shards[0], 1) == rows_in(
        H5Sequence(x=IDS, batch_size=size, shuffle=shuffle).shard(0, count), 1
    )


def test_a_chain_goes_on_under_another_batch_size():
    loader = H5Sequence(x=IDS, batch_size=8, steps_per_epoch=5)
    chain = flat(flat(rows_in(loader, epoch) for epoch in range(4)))
    loader.epoch = 1
    list(itertools.islice(loader, 2))
    smaller = H5Sequence(x=IDS, batch_size=4, steps_per_epoch=10)
    smaller.set_state(loader.get_state())
    rest, following = (lists(each) for each in smaller.epochs(2))
    assert (flat(rest), flat(following)) == (chain[56:80], chain[80:120])
    loader.set_state(smaller.get_state())
    assert flat(lists(loader)) == chain[120:160]


def stopped_after(loader, steps):
    return flat(lists(itertools.islice(loader, steps))), loader.get_state()


def test_a_batch_size_that_is_set_after_the_state_serves_no_row_again():
    seen, state = stopped_after(H5Sequence(x=IDS, batch_size=8), 3)
    loader = H5Sequence(x=IDS, batch_size=8)
    loader.set_state(state)
    loader.batch_size = 20
    rest = lists(loader)
    assert [len(each) for each in rest] == [20, 6]
    assert sorted(seen + flat(rest)) == sorted(flat(lists(loader))) == IDS.tolist()


def test_buckets_start_afresh_under_another_batch_size(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": [np.arange(1 + k % 7) for k in IDS]})
    loader, other = (H5Sequence(x=H5Array(path).pad(), batch_size=n).bucket(2) for n in (8, 4))
    with pytest.warns(UserWarning, match=r"starts afresh.*bucket\(\)"):
        other.set_state(stopped_after(loader, 2)[1])
    assert len(list(other)) == len(other)


def test_a_state_knows_its_rows_and_its_data_but_not_their_files(tmp_path):
    def on(*parts, options=None):
        names = [tmp_path / f"{uuid.uuid4().hex}.h5" for _ in parts]
        paths = [
            write(name, options, x=X[rows].astype(">f4" if options else "f4"))
            for name, rows in zip(names, parts, strict=True)
        ]
        return H5Sequence(paths, batch_size=4)

    halves = slice(25), slice(25, 50)
    _, state = stopped_after(on(*halves).folds(5)[2][0], 3)
    moved = on(slice(50), options={"chunks": (2, 4), "compression": 1}).folds(5)[2][0]
    moved.set_state(state)
    assert len(list(moved)) == 7
    for other, message in [
        (on(*halves).folds(5)[0][0], "a view of other rows.*strict=False"),
        (on(*halves[::-1]).folds(5)[2][0], "other data than 'x' in"),
        (on(halves[0], halves[0]).folds(5)[2][0], "other data"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.set_state({**state, "epoch": 4})
        other.set_state({**state, "epoch": 4}, strict=False)
        assert (other.epoch, len(list(other))) == (4, 10)


def test_the_fingerprints_of_stored_states_never_change():
    state = H5Sequence(x=IDS.astype("i8"), y=IDS.astype(str)).subset([3, 4, 9]).get_state()
    assert (state["version"], state["rows"][:12], state["data"][:12]) == (
        2,
        "e80bd724ddad",
        "0ed94ab75cb0",
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "saved with seed=1, but the loader has seed=0"),
        ({"num_samples": 49}, "num_samples=49"),
        ({"steps_per_epoch": 4}, "steps_per_epoch=4"),
        ({"version": 3}, "version 3.*upgrade"),
        ({"batches": 8}, "8 batches into an epoch of 7"),
        ({"epoch": -1}, "`epoch` must be at least 0"),
    ],
)
def test_a_state_of_another_loader_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        H5Sequence(x=IDS, batch_size=8).set_state({**VERSION_1, **change})


class Crash(keras.callbacks.Callback):
    """Stops `fit` at a step of the whole run, and notes the steps that were taken."""

    def __init__(self, at=None):
        self.at, self.taken = at, []

    def on_train_batch_begin(self, batch, logs=None):
        step = int(self.model.optimizer.iterations.numpy())
        if step == self.at:
            raise KeyboardInterrupt
        self.taken.append(step)


@pytest.mark.keras
def test_a_state_taken_in_fit_counts_steps_and_not_what_keras_read_ahead():
    whole, model, seen = classifier(), classifier(), []
    whole.fit(H5Sequence(x=X, y=Y, batch_size=8), epochs=3, verbose=0)
    loader = H5Sequence(x=X, y=Y, batch_size=8, workers=2)

    def note(batch, logs):
        seen.append(loader.get_state()["epoch"] * 7 + loader.get_state()["batches"])

    watch = keras.callbacks.LambdaCallback(on_train_batch_begin=note, on_train_batch_end=note)
    with pytest.raises(KeyboardInterrupt):
        model.fit(loader, epochs=3, callbacks=[Crash(10), watch], verbose=0)
    assert seen == [step + done for step in range(10) for done in (0, 1)]
    loader.set_state(loader.get_state())
    model.fit(loader, initial_epoch=1, epochs=3, verbose=0)
    assert_same_weights(model, whole)


def with_dropout():
    keras.utils.set_random_seed(1)
    layers = [
        keras.Input((4,)),
        keras.layers.Dropout(0.3, seed=2),
        keras.layers.Dense(3, "softmax"),
    ]
    model = keras.Sequential(layers)
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


@pytest.mark.keras
@pytest.mark.parametrize(
    ("view", "options", "fit", "save_freq"),
    [
        (lambda loader: loader, {}, {}, 1),
        (lambda loader: loader, {}, {}, "epoch"),
        (lambda loader: loader.shard(1, 2), {"batch_size": 4}, {}, 3),
        (lambda loader: loader.resample("balanced"), {"steps_per_epoch": 7}, {}, 2),
        (lambda loader: loader, {"batch_size": 5}, {"steps_per_epoch": 7}, 2),
        (lambda loader: loader, {"shuffle": False}, {}, 2),
    ],
)
def test_backup_repeats_only_the_steps_since_its_save(tmp_path, view, options, fit, save_freq):
    def run(crash, workers="alone"):
        model = with_dropout()
        with view(H5Sequence(x=X, y=Y, **{"batch_size": 8, **options}, **WORKERS[workers])) as data:
            backup = data.backup(tmp_path / "backup", save_freq=save_freq)
            assert isinstance(backup, keras.callbacks.BackupAndRestore)
            model.fit(data, epochs=3, callbacks=[backup, crash], verbose=0, **fit)
        return model

    whole, every, saved = run(Crash()), 7 if save_freq == "epoch" else save_freq, 0
    for at, workers in ((11, "processes"), (14, "alone")):
        with pytest.raises(KeyboardInterrupt):
            run(crash := Crash(at), workers)
        assert crash.taken == list(range(saved, at))
        saved = at // every * every
    assert_same_weights(run(crash := Crash(), "threads"), whole)
    assert crash.taken == list(range(saved, 21))
    assert not (tmp_path / "backup").exists()


@pytest.mark.keras
def test_a_backup_resumes_with_a_smaller_batch_but_not_on_another_fold(tmp_path):
    def run(size, crash, fold=2, **options):
        model = Recorder(50)
        model(np.zeros((1, 1), "f4"))
        train = H5Sequence(x=IDS[:, None].astype("f4"), y=Y, batch_size=size).folds(5)[fold][0]
        backup = train.backup(tmp_path / "backup", save_freq=1, **options)
        model.fit(train, callbacks=[backup, crash], verbose=0)
        return model.visits.numpy().tolist(), train

    for size, at in [(8, 2), (3, 4)]:
        with pytest.raises(KeyboardInterrupt):
            run(size, Crash(at))
    with pytest.raises(ValueError, match="does not fit this loader.*another fold"):
        run(8, Crash(), fold=0)
    visits, train = run(5, Crash())
    assert visits == np.isin(IDS, train.rows()).tolist()


KILLED = """
    import os, signal, sys
    import keras
    from keras_h5seq import H5Sequence
    from models import assert_same_weights, classifier

    def trained(backup, kill_at=None, **workers):
        model, steps = classifier(), []
        loader = H5Sequence("data.h5", "x", "y", batch_size=8, **workers)
        save = model.save_weights

        def dying(path):
            save(path)
            if int(model.optimizer.iterations.numpy()) == kill_at:
                os.truncate(path, 999)
                os.kill(os.getpid(), signal.SIGKILL)

        model.save_weights = dying
        count = keras.callbacks.LambdaCallback(on_train_batch_end=lambda n, logs: steps.append(n))
        callbacks = [loader.backup(backup, save_freq=2), count]
        model.fit(loader, epochs=4, callbacks=callbacks, verbose=0)
        print(len(steps))
        return model

    if __name__ == "__main__":
        options = {"workers": int(sys.argv[2]), "use_multiprocessing": True}
        assert_same_weights(trained("backup", int(sys.argv[1]), **options), trained("other"))
"""


@pytest.mark.keras
def test_two_kills_in_mid_save(tmp_path):
    write(tmp_path / "data.h5", x=X, y=Y)
    for step, workers in ((10, 2), (18, 0)):
        run_python(tmp_path, KILLED, step, workers, status=-signal.SIGKILL)
        assert len(os.listdir(tmp_path / "backup")) == 2  # the last good one, and the torn one
    assert run_python(tmp_path, KILLED, -1, 1).endswith("12\n28\n")


@pytest.mark.keras
def test_backups_that_are_damaged_foreign_or_from_keras(tmp_path):
    def run(crash, make, seed=0):
        model, loader = classifier(), H5Sequence(x=X, y=Y, batch_size=8, seed=seed)
        model.fit(loader, epochs=3, callbacks=[make(loader), crash], verbose=0)
        return model

    def ours(loader):
        return loader.backup(tmp_path, save_freq=2, double_checkpoint=True)

    whole = run(Crash(), lambda _: Crash())
    with pytest.raises(KeyboardInterrupt):
        run(Crash(9), lambda _: keras.callbacks.BackupAndRestore(str(tmp_path)))
    with pytest.raises(KeyboardInterrupt):
        run(Crash(12), ours)
    with h5py.File(tmp_path / "latest.weights.h5") as file:
        record = json.loads(file.attrs["keras_h5seq_backup"])
    assert (record["version"], record["fit_epoch"], record["loader"]["batches"]) == (1, 1, 4)
    with pytest.raises(ValueError, match="latest.weights.h5 does not fit.*seed=0"):
        run(Crash(), ours, seed=1)
    with pytest.raises(ValueError, match="the very loader"):
        run(Crash(), lambda loader: loader.subset(slice(9)).backup(tmp_path / "other"))
    os.truncate(tmp_path / "latest.weights.h5", 500)
    assert_same_weights(run(crash := Crash(), ours), whole)
    assert crash.taken[0] == 9


@pytest.mark.keras
@pytest.mark.parametrize("batches", [2, 5])
def test_a_backup_when_fewer_batches_remain_than_an_execution_takes(tmp_path, batches):
    loader = H5Sequence(x=X, y=Y, batch_size=50 // batches)
    model = classifier(steps_per_execution=4)
    backup = loader.backup(tmp_path / "backup", save_freq=1, delete_checkpoint=False)
    model.fit(loader, epochs=2, verbose=0, callbacks=[backup])
    resumed = H5Sequence(x=X, y=Y, batch_size=50 // batches)
    other = classifier(steps_per_execution=4)
    other.fit(resumed, epochs=3, verbose=0, callbacks=[resumed.backup(tmp_path / "backup")])
    model.fit(loader, epochs=1, verbose=0)
    assert_same_weights(model, other)
