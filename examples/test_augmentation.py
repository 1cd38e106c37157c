"""Run with `pytest examples`. The `h5_loader` fixture comes with the package."""

import numpy as np
import pytest
from augmentation import Mirrored

from keras_h5seq.testing import assert_loader_contract, assert_matches_arrays

IMAGES = np.random.default_rng(0).integers(256, size=(100, 4, 4), dtype="uint8")
LABELS = np.arange(100)


@pytest.fixture
def loader(h5_loader):
    return h5_loader(IMAGES, LABELS, cls=Mirrored, batch_size=64)


def test_it_is_safe_with_any_workers(loader):
    assert_loader_contract(loader)


def test_evaluation_only_scales(loader):
    assert_matches_arrays(loader, IMAGES / 255, LABELS)


def test_training_mirrors_some_and_keeps_their_labels(loader):
    images, labels = loader[0]
    stored = IMAGES[labels] / 255
    is_kept = np.isclose(images, stored).all(axis=(1, 2))
    assert 16 < is_kept.sum() < 48
    assert np.allclose(images[~is_kept], stored[~is_kept, :, ::-1])
