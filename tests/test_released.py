"""The rows, draws, states and backups of release 79fe284, on which users' runs depend."""

import json
import shutil

import numpy as np
import pytest
import released_runs
from released_runs import FOLDER


def recorded(name):
    return json.loads((FOLDER / name).read_text())


@pytest.mark.parametrize("name", released_runs.ORDERS)
def test_rows_and_draws(tmp_path, name):
    assert released_runs.order_of(name, tmp_path) == recorded("orders.json")[name]


@pytest.mark.parametrize("name", released_runs.SPLITS)
def test_splits_and_folds(tmp_path, name):
    assert released_runs.splits_of(name, tmp_path) == recorded("splits.json")[name]


@pytest.mark.parametrize("name", released_runs.RESUMED)
def test_a_state_of_version_2_gives_the_batches_of_its_release(tmp_path, name):
    case = recorded("states_version_2.json")[name]
    assert released_runs.batches_after(case["state"], name, tmp_path) == case["rest"]


@pytest.mark.keras
def test_a_backup_of_version_2_resumes_to_the_weights_of_its_release(tmp_path):
    folder = shutil.copytree(FOLDER / "backup_version_2", tmp_path / "backup")
    model, loader = released_runs.model_and_loader()
    model.set_weights([0 * values for values in model.get_weights()])
    history = model.fit(loader, epochs=3, callbacks=[loader.backup(folder)], verbose=0)
    assert history.epoch == [1, 2]
    expected = recorded("weights_after_backup.json")
    for actual, released in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(actual, released, atol=1e-5)
