"""Closing one array or loader takes no copy away from any other."""

import gzip
import logging

import numpy as np
import pytest
from helpers import assert_same, numbered, write

from benchmarks.server import Server
from keras_h5seq import H5Array, H5Sequence

X = numbered(600, 256)
Y = np.arange(600)
WORKERS = [{}, {"workers": 2}, {"workers": 2, "use_multiprocessing": True}]


def copies_in(folder):
    return sorted(folder.glob("keras_h5seq*"))


def train_while_closing(loader, close):
    for batches in loader.epochs(2):
        for x, y in batches:
            assert_same(x, X[y])
            close()


def read_labels_of(source):
    with H5Array(source, "y") as labels:
        assert_same(labels[:], Y)


@pytest.mark.parametrize("workers", WORKERS)
def test_an_unpacked_file(tmp_path, temp_folder, caplog, workers):
    path = tmp_path / "a.h5.gz"
    path.write_bytes(gzip.compress(write(tmp_path / "a.h5", x=X, y=Y).read_bytes(), 1))
    caplog.set_level(logging.INFO, "keras_h5seq")
    with H5Sequence(path, "x", "y", **workers) as loader:
        train_while_closing(loader, lambda: read_labels_of(path))
    assert caplog.text.count("Unpacked") == 1
    assert not copies_in(temp_folder)


@pytest.mark.parametrize("workers", WORKERS)
def test_a_remote_file(tmp_path, temp_folder, workers):
    write(tmp_path / "a.h5", x=X, y=Y)
    with Server(tmp_path) as server:
        url = f"{server.url}/a.h5"
        with H5Sequence(url, "x", "y", **workers) as loader:
            train_while_closing(loader, lambda: read_labels_of(url))
        assert server.sent < 1.5 * X.nbytes
    assert not copies_in(temp_folder)


def test_an_array_that_loaders_share(tmp_path, temp_folder, counts):
    array = H5Array(write(tmp_path / "a.h5", {"chunks": (200, 64), "compression": 1}, x=X))
    loader, other = (H5Sequence(x=array, y=Y) for _ in range(2))
    for close in (array.close, other.close):
        train_while_closing(loader, close)
    assert counts().chunks_decoded == 12
    loader.close()
    assert not copies_in(temp_folder)
