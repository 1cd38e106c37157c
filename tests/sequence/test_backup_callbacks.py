"""Beside Keras's other callbacks, a resumed run goes as one that was never interrupted."""

import threading

import h5py
import keras
import numpy as np
import pytest
from models import assert_same_weights, classifier

from keras_h5seq import H5Sequence

pytestmark = pytest.mark.keras

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 4)).astype("f4")
Y = RNG.integers(3, size=40)
STEPS = 5
# The best epoch is the second. The rate falls after the fourth and the sixth, which is the last.
SCORES = [5, 3, 4, 4, 4, 4, 1, 1]


class Scripted(keras.callbacks.Callback):
    """Logs the score of each epoch, and interrupts the run as a step or a validation begins."""

    def __init__(self, step=None, validation=None):
        self.step = step
        self.validation = validation

    def on_train_batch_begin(self, batch, logs=None):
        if self.model.optimizer.iterations.numpy() == self.step:
            raise InterruptedError

    def on_test_begin(self, logs=None):
        if self.model.optimizer.iterations.numpy() // STEPS == self.validation:
            raise InterruptedError

    def on_epoch_end(self, epoch, logs=None):
        logs["score"] = SCORES[epoch]


def train(folder, script, is_backup_first=True, **options):
    watched = {"monitor": "score", "mode": "min"}
    best = folder / "best.weights.h5"
    monitors = [
        keras.callbacks.ReduceLROnPlateau(patience=2, **watched),
        keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True, **watched),
        keras.callbacks.ModelCheckpoint(
            best, save_best_only=True, save_weights_only=True, **watched
        ),
    ]
    loader = H5Sequence(x=X, y=Y, batch_size=8)
    backup = loader.backup(folder / "backup", **options)
    callbacks = [backup, script, *monitors] if is_backup_first else [script, *monitors, backup]
    model = classifier()
    history = model.fit(loader, validation_data=loader, epochs=8, callbacks=callbacks, verbose=0)
    checkpoint = classifier()
    checkpoint.load_weights(best)
    return model, checkpoint, history


@pytest.mark.parametrize(
    ("is_backup_first", "save_freq"), [(True, "epoch"), (False, "epoch"), (True, 1), (False, 3)]
)
def test_monitors_go_on_from_what_they_had_seen(tmp_path, is_backup_first, save_freq):
    expected, _, whole = train(tmp_path / "whole", Scripted())
    options = {"is_backup_first": is_backup_first, "save_freq": save_freq}
    for script in (Scripted(step=12), Scripted(validation=4), Scripted(step=23)):
        with pytest.raises(InterruptedError):
            train(tmp_path, script, **options)
    model, checkpoint, resumed = train(tmp_path, Scripted(), **options)
    assert (whole.epoch[-1], resumed.epoch) == (5, [4, 5])
    assert_same_weights(model, expected)
    assert_same_weights(checkpoint, expected)
    for name in ("learning_rate", "loss", "accuracy", "val_loss"):
        assert resumed.history[name] == pytest.approx(whole.history[name][4:], rel=1e-5)


def test_a_run_that_has_stopped_early_stays_stopped(tmp_path):
    expected, _, _ = train(tmp_path, Scripted(), delete_checkpoint=False)
    model, _, history = train(tmp_path, Scripted())
    assert history.epoch == []
    assert_same_weights(model, expected)


def test_a_backup_given_with_no_list_saves_in_step(tmp_path):
    loader = H5Sequence(x=X, y=Y, batch_size=2)
    model = classifier()
    save_weights = model.save_weights
    saves = []

    def note_save(path):
        save_weights(path)
        with h5py.File(path) as file:
            saves.append((threading.current_thread(), file["optimizer/vars/0"][()]))

    model.save_weights = note_save
    model.fit(loader, callbacks=loader.backup(tmp_path / "backup", save_freq=3), verbose=0)
    assert saves == [(threading.current_thread(), step) for step in range(3, 21, 3)]
