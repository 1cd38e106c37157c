"""Each section of the page on seeds and tuning does what it says, in a real `fit`."""

import numpy as np
import pytest
from manual import run_section

pytestmark = pytest.mark.keras


def run(title):
    return run_section("tuning.md", title)


def test_a_run_repeats():
    first, second = run("Repeat a run")["scores"]
    assert first == second


def test_keras_tuner_tries_each_rate():
    trials = run("Tune with KerasTuner")["tuner"].oracle.get_best_trials(3)
    assert sorted(trial.hyperparameters["rate"] for trial in trials) == [0.001, 0.01]
    assert trials[0].score < trials[1].score


def test_the_members_of_an_ensemble_differ():
    names = run("Ensembles")
    assert len({member.get_weights()[0].tobytes() for member in names["members"]}) == 3
    assert names["ensemble"].shape == (60, 3)


def test_each_pass_of_augmentation_differs():
    names = run("Test-time augmentation")
    assert len({predictions.tobytes() for predictions in names["passes"]}) == 5
    assert np.isfinite(names["model"].history.history["val_loss"]).all()


def test_rounds_of_hard_examples_train_with_no_warning():
    model = run("Train on hard examples")["model"]
    assert int(model.optimizer.iterations.numpy()) == 4 * 8
