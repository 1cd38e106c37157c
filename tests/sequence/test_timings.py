"""`loader.timings` puts time where it went.

The tests put in pauses, and assert only that no pause is lost. They hold on a machine of any speed.
"""

import math
import pickle
import threading
import time

import keras
import numpy as np
import pytest
from models import classifier, every_worker

from keras_h5seq import H5Sequence, concatenate
from keras_h5seq.sequence.keras import bundles
from keras_h5seq.sequence.timings import Timings
from keras_h5seq.workers.job import Workers

PAUSE = 0.02
BATCHES = 8
X = np.zeros((4 * BATCHES, 4), "f4")
Y = np.arange(4 * BATCHES) % 3


class Slow(H5Sequence):
    def preprocess(self, batch, rng, training):
        time.sleep(2 * PAUSE)
        return batch


def slowly(rows):
    time.sleep(PAUSE)
    return rows


def slow_loader(**workers):
    return Slow(x=concatenate([X]).map(slowly), y=Y, batch_size=4, **workers)


def assert_holds_the_pauses(timings):
    slack = 0.8  # the clock of `sleep` is coarse on Windows
    assert timings.reading > slack * BATCHES * PAUSE
    assert timings.preprocessing > slack * BATCHES * 2 * PAUSE
    assert 0 < timings.waiting <= timings.total


@pytest.mark.keras
def test_the_batches_that_choose_the_workers_are_counted():
    with slow_loader(workers="auto") as loader:
        classifier().fit(loader, verbose=0)
    assert_holds_the_pauses(loader.timings)
    assert loader.timings.waiting > 2 * PAUSE


@pytest.mark.keras
@every_worker
def test_fit_is_timed_and_scoring_does_not_hide_it(workers):
    seen = []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(loader.timings))
    with slow_loader(**workers) as loader:
        assert loader.timings is None
        model = classifier()
        model.predict(loader, verbose=0)
        assert "the loop" in str(loader.timings)
        model.fit(loader, epochs=2, validation_data=loader, callbacks=[note], verbose=0)
        model.evaluate(loader, verbose=0)
    assert seen[0] != seen[1] == loader.timings
    assert "training" in str(loader.timings)
    assert_holds_the_pauses(loader.timings)
    assert loader.ordered().timings is None


@pytest.mark.keras
@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="only it fetches on a thread")
def test_a_batch_that_is_made_while_the_model_is_busy_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(bundles, "_MOST_BATCHES_OF_USER_CODE", 1)
    long_pause = 25 * PAUSE
    is_model_busy = threading.Event()
    is_made = threading.Event()

    class Overlapping(H5Sequence):
        def __getitem__(self, index):
            if self.epoch == 1 and index == 1:
                assert is_model_busy.wait(60)
                time.sleep(long_pause)
                is_made.set()
            return super().__getitem__(index)

    class Busy(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if loader.epoch == 1 and batch == 0:
                is_model_busy.set()
                assert is_made.wait(60)

    loader = Overlapping(x=X, y=Y, batch_size=4)
    classifier().fit(loader, epochs=2, callbacks=[Busy()], verbose=0)
    assert loader.timings.preprocessing > long_pause
    assert loader.timings.total - loader.timings.waiting > long_pause


def test_the_model_waits_for_all_of_a_bundle_once_it_needs_the_first():
    demand = bundles.Demand()
    demand.begin_steps(3)
    demand.begin_bundle()
    assert all(demand.waits_since(step) < math.inf for step in (2, 3, 4))
    demand.begin_bundle()
    assert demand.waits_since(5) == math.inf


def test_a_loop_of_ones_own_waits_for_the_loader_and_not_for_itself():
    loader = slow_loader()
    for _ in loader:
        time.sleep(PAUSE)
    timings = loader.timings
    assert_holds_the_pauses(timings)
    assert timings.waiting >= timings.reading + timings.preprocessing
    assert timings.total - timings.waiting > 0.8 * BATCHES * PAUSE
    plain = H5Sequence(x=X)
    list(plain)
    assert plain.timings.reading > plain.timings.preprocessing == 0
    assert pickle.loads(pickle.dumps(plain)).timings == plain.timings


@pytest.mark.parametrize(
    ("waiting", "reading", "count", "is_processes", "words"),
    [
        (0.5, 9, 2, True, "did not hold training up: it waited for 0.50 s of 10.00 s (5%)."),
        (0.5, 1, 1, False, "may have held training up"),
        (0.5, 1, 2, False, "Python code there slows"),
        (6, 1, 1, False, 'reading took 1.00 s and preprocessing 5.00 s. Try workers="auto"'),
        (6, 1, 2, False, "use_multiprocessing=True"),
        (6, 1, 2, True, "more workers if cores are idle"),
        (6, 9, 2, False, "keras-h5seq inspect"),
    ],
)
def test_the_verdict(waiting, reading, count, is_processes, words):
    assert words in str(Timings(10, waiting, reading, 5, Workers(count, is_processes, 10), True))


def test_a_little_preprocessing_on_threads_is_not_blamed():
    assert "did not hold" in str(Timings(10, 0.5, 9, 2, Workers(2, False, 10), True))
