"""In every way of training, ten short epochs reach every row once."""

import itertools

import keras
import numpy as np
import pytest
from helpers import write
from models import Recorder, every_worker

from keras_h5seq import H5Array, H5Sequence

ROWS = 200
X = np.arange(ROWS, dtype="f4")[:, None]
ONCE = np.ones(ROWS)


def tenths(**options):
    """A loader whose epochs each hold a tenth of the rows."""
    return H5Sequence(x=X, y=X, **{"batch_size": 5, "steps_per_epoch": 4, **options})


def rows_in(batches):
    return [int(row) for x, _ in batches for row in x[:, 0]]


def rows_of_epoch(loader, epoch):
    view = loader.subset(slice(None))
    view.epoch = epoch
    return np.concatenate([view.rows(index) for index in range(len(view))]).tolist()


def visits_in(rows):
    return np.bincount(rows, minlength=ROWS)


def visits_in_fits(model, loaders, **options):
    visits = []
    for loader in loaders:
        model.record(loader, **options)
        visits += model.epochs
    return np.sum(visits, axis=0)


@every_worker
def test_plain_loops(workers):
    with tenths(**workers) as loader:
        epochs = [rows_in(loader) for _ in range(10)]
    assert epochs == [rows_of_epoch(loader, epoch) for epoch in range(10)]
    np.testing.assert_array_equal(visits_in(np.ravel(epochs)), ONCE)


def test_a_loop_that_breaks_off_counts_and_a_look_does_not():
    loader = tenths()
    next(iter(loader))
    next(iter(loader))
    assert rows_in(itertools.islice(loader, 2)) == rows_of_epoch(loader, 0)[:10]
    next(iter(loader))
    assert rows_in(loader) == rows_of_epoch(loader, 1)


def test_loops_over_an_epoch_of_one_batch():
    loader = tenths(batch_size=20, steps_per_epoch=1)
    np.testing.assert_array_equal(visits_in(np.ravel([rows_in(loader) for _ in range(10)])), ONCE)


@pytest.mark.parametrize("looks", [False, True])
def test_a_program_that_ends_its_epochs_itself_skips_none(looks):
    loader = tenths()
    for epoch in range(3):
        assert rows_in(loader) == rows_of_epoch(loader, epoch)
        if looks:
            next(iter(loader))
        loader.on_epoch_end()


def test_an_epoch_that_is_set_holds_for_one_loop():
    loader = tenths()
    rows_in(loader)
    loader.epoch = 0
    assert rows_in(loader) == rows_of_epoch(loader, 0)
    assert rows_in(loader) == rows_of_epoch(loader, 1)


def test_indexing_and_ordered_views_move_nothing():
    loader = tenths()
    ordered = loader.ordered()
    for _ in range(3):
        assert rows_in(loader[index] for index in range(4)) == rows_of_epoch(loader, 0)
        assert rows_in(ordered) == list(range(ROWS))
    assert (loader.epoch, ordered.epoch) == (0, 0)


def test_moving_on_calls_the_hook_of_a_subclass_once():
    class Counting(H5Sequence):
        ends = 0

        def on_epoch_end(self):
            self.ends += 1

    loader = Counting(x=X, y=X)
    epochs = [rows_in(loader) for _ in range(3)]
    assert epochs == [rows_of_epoch(loader, epoch) for epoch in range(3)]
    assert loader.ends == 2


def test_plain_loops_with_a_new_batch_size_lose_no_row():
    loader = tenths()
    rows = rows_in(loader)
    loader.batch_size = 15
    for _ in range(3):
        rows += rows_in(loader)
    np.testing.assert_array_equal(visits_in(rows), ONCE)


@pytest.mark.keras
@pytest.mark.parametrize(
    ("of_loader", "of_fit"),
    [
        ({}, {}),
        ({"batch_size": 32}, {"batch_size": 5}),
        ({"steps_per_epoch": None}, {"steps_per_epoch": 4}),
    ],
)
def test_jobs_that_each_train_one_epoch(of_loader, of_fit):
    visits = np.zeros(ROWS)
    for epoch in range(10):
        model = Recorder(ROWS)
        model.record(tenths(**of_loader), initial_epoch=epoch, epochs=epoch + 1, **of_fit)
        visits += model.epochs[0]
    np.testing.assert_array_equal(visits, ONCE)


@pytest.mark.keras
def test_a_job_under_the_backups_of_keras_that_is_killed_every_two_epochs(tmp_path):
    def kill(epoch, logs):
        if epoch % 2:
            raise InterruptedError

    visits = []
    for _ in range(5):
        model = Recorder(ROWS)
        model(X)
        backup = keras.callbacks.BackupAndRestore(str(tmp_path))
        callbacks = [backup, keras.callbacks.LambdaCallback(on_epoch_end=kill)]
        with pytest.raises(InterruptedError):
            model.record(tenths(), epochs=10, callbacks=callbacks)
        visits += model.epochs
    np.testing.assert_array_equal(np.sum(visits, axis=0), ONCE)


@pytest.mark.keras
def test_fits_on_new_subsets():
    data = tenths()
    subsets = (data.subset(np.ones(ROWS, bool)) for _ in range(10))
    np.testing.assert_array_equal(visits_in_fits(Recorder(ROWS), subsets), ONCE)
    assert data.epoch == 0


@pytest.mark.keras
@pytest.mark.parametrize("is_short_by_fit", [False, True])
def test_fits_on_new_loaders_with_new_labels_and_copies_of_the_file(tmp_path, is_short_by_fit):
    steps = {"steps_per_epoch": 4}
    of_loader, of_fit = ({}, steps) if is_short_by_fit else (steps, {})

    def loader(number):
        x = H5Array(write(tmp_path / f"{number}.h5", x=X)) * 1
        return H5Sequence(x=x, y=X + number, batch_size=5, **of_loader)

    visits = visits_in_fits(Recorder(ROWS), map(loader, range(10)), **of_fit)
    np.testing.assert_array_equal(visits, ONCE)


@pytest.mark.keras
@pytest.mark.parametrize("method", ["resample", "mix"])
def test_fits_on_new_draws(method):
    data = H5Sequence(x=X, y=X, batch_size=50)
    given = 1 + (np.arange(ROWS) < 5)
    model = Recorder(ROWS)
    for epoch in range(4):
        model.record(getattr(data, method)(given))
        expected = getattr(data, method)(given)
        expected.epoch = epoch
        np.testing.assert_array_equal(model.epochs[0], visits_in(rows_in(expected)))


@pytest.mark.keras
def test_fits_that_a_callback_stops():
    model = Recorder(ROWS)
    loader = H5Sequence(x=X, y=X, batch_size=5)

    def stop(batch, logs):
        model.stop_training = True

    for epoch in range(3):
        model.record(loader, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=stop)])
        np.testing.assert_array_equal(model.epochs[0], visits_in(rows_of_epoch(loader, epoch)[:5]))


@pytest.mark.keras
def test_other_models_data_and_seeds_start_at_the_first_epoch():
    model = Recorder(ROWS)
    model.record(tenths(), epochs=3)
    other_data = H5Sequence(x=X[::-1], y=X, batch_size=50)
    other_seed = tenths(seed=1)
    for_other_model = tenths()
    model.record(other_data)
    model.record(other_seed)
    Recorder(ROWS).record(for_other_model)
    assert (other_data.epoch, other_seed.epoch, for_other_model.epoch) == (1, 1, 1)


@pytest.mark.keras
def test_an_epoch_or_a_state_of_the_users_wins():
    model = Recorder(ROWS)
    loader = tenths()
    state = loader.get_state()
    expected = [visits_in(rows_of_epoch(loader, epoch)) for epoch in range(3)]
    model.record(loader, epochs=5)
    loader.epoch = 1
    model.record(loader, initial_epoch=7, epochs=9)
    np.testing.assert_array_equal(model.epochs, expected[1:])
    loader.set_state(state)
    model.record(loader, initial_epoch=7, epochs=9)
    np.testing.assert_array_equal(model.epochs, expected[:2])
    model.record(loader)
    np.testing.assert_array_equal(model.epochs, expected[2:])
