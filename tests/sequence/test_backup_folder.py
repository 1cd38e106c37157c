"""A backup, and a file of predictions, leave the user's own files as they are."""

import json

import keras
import numpy as np
import pytest
from helpers import write
from models import classifier

from keras_h5seq import H5Sequence, predict_to_h5

RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 4)).astype("f4")
Y = RNG.integers(3, size=32)

pytestmark = pytest.mark.keras


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def train(folder, *callbacks, **options):
    loader = H5Sequence(x=X, y=Y)
    callbacks = [*callbacks, loader.backup(folder, **options)]
    return classifier().fit(loader, epochs=2, callbacks=callbacks, verbose=0)


def test_a_finished_fit_removes_only_the_backup(tmp_path):
    write(tmp_path / "train.h5", x=X, y=Y)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "plan.txt").write_text("mine")
    (tmp_path / "training_metadata.json").write_text(json.dumps({"epoch": 3, "rate": 0.1}))
    classifier().save_weights(tmp_path / "previous.weights.h5")
    before = contents_of(tmp_path)
    best = tmp_path / "best.weights.h5"
    train(tmp_path, keras.callbacks.ModelCheckpoint(best, save_weights_only=True))
    assert contents_of(tmp_path) == {**before, best: best.read_bytes()}


def test_a_folder_that_held_only_backups_is_removed(tmp_path):
    folder = tmp_path / "backup"
    of_keras = keras.callbacks.BackupAndRestore(str(folder), delete_checkpoint=False)
    classifier().fit(X, Y, epochs=1, callbacks=[of_keras], verbose=0)
    assert train(folder, double_checkpoint=True).epoch == [1]
    assert not folder.exists()


@pytest.mark.parametrize("name", ["latest.weights.h5", "previous.weights.h5"])
def test_a_checkpoint_with_the_name_of_a_backup_is_not_replaced(tmp_path, name):
    classifier().save_weights(tmp_path / name)
    before = contents_of(tmp_path)
    with pytest.raises(FileExistsError, match=f"{name} cannot be read as a backup"):
        train(tmp_path, double_checkpoint=True)
    assert contents_of(tmp_path) == before


def test_predictions_never_replace_their_inputs(tmp_path):
    path = write(tmp_path / "train.h5", x=X)
    loader = H5Sequence(path)
    model = classifier()
    before = path.read_bytes()
    with pytest.raises(ValueError, match="train.h5 is one of the sources"):
        predict_to_h5(model, loader, path, overwrite=True)
    assert path.read_bytes() == before
    other = write(tmp_path / "other.h5", x=X)
    assert predict_to_h5(model, loader, other, overwrite=True).shape == (32, 3)
