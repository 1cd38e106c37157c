import numpy as np
import pytest
from helpers import write
from manual import RNG


@pytest.fixture(autouse=True)
def train_h5(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.arange(300) % 3
    images = RNG.integers(256, size=(300, 4, 4, 3), dtype="u1")
    write("train.h5", images=images, labels=labels, table=RNG.random((300, 2)))
    write("reviews.h5", text=["very good", "bad", "not very good"] * 20, stars=[5, 1, 2] * 20)
    np.savetxt("labels.csv", labels, "%d")
