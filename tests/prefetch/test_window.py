"""The shuffle window gives the batches of reading in place, for a few passes over the bytes."""

import logging
import os
import pickle

import numpy as np
import pytest
from helpers import assert_same, forks, numbered, write

from keras_h5seq import H5Array, H5Sequence, machine

X = numbered(16_000, 64, dtype=">f4")
Y = np.arange(len(X))
BUDGET = X.nbytes // 3
# A row takes a little room beside its values, and a stretch leaves some slots to the workers.
PASSES = 4.2
WORKERS = [
    {},
    {"workers": 3},
    pytest.param({"workers": 2, "use_multiprocessing": True}, marks=forks),
]

pytestmark = pytest.mark.filterwarnings("ignore:Each shuffled row")


@pytest.fixture(autouse=True)
def _small_machine(monkeypatch, limit, caplog):
    monkeypatch.setenv(machine.BUDGET_VARIABLE, str(BUDGET))
    limit(free_memory=100_000)
    caplog.set_level(logging.INFO, "keras_h5seq")


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.h5", x=X, y=Y)


def check_epochs(loader, expected=X, count=2):
    for batches in loader.epochs(count):
        for index, batch in enumerate(batches):
            assert_same(batch[0], expected[loader.rows(index)])


def uses_the_window(caplog):
    assert "has stopped" not in caplog.text
    return "through the shuffle window" in caplog.text


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("files", [1, 40])
def test_plain_rows_take_a_few_passes(tmp_path, caplog, counts, workers, files):
    for k, rows in enumerate(np.split(Y, files)):
        write(tmp_path / f"{k}.h5", x=X[rows], y=rows)
    with H5Sequence(tmp_path, "x", "y", **workers) as loader:
        counts()
        for batches in loader.epochs(3):
            for x, y in batches:
                assert_same(x, X[y])
        # Each pass streams the file, and each row is copied out once.
        assert 3 * 3 < counts().bytes_read / X.nbytes < 3 * (PASSES + 1) + 3
    assert uses_the_window(caplog)
    assert caplog.text.count("Reading 'x'") == 1  # one window runs on from epoch to epoch


@pytest.mark.parametrize("workers", WORKERS)
def test_all_workers_share_each_pass_over_large_chunks(tmp_path, counts, workers):
    path = write(tmp_path / "a.h5", {"chunks": (2000, 64), "compression": 1}, x=X)
    with H5Sequence(path, cache=False, **workers) as loader:
        check_epochs(loader)
        assert counts().chunks_decoded <= 8 * (2 * PASSES + 2)


@pytest.mark.parametrize(
    "view",
    [
        lambda loader: loader.split(0.2, shuffle=True)[0],
        lambda loader: loader.split(0.5)[1],
        lambda loader: loader.shard(1, 3),
        lambda loader: loader.resample((Y % 1000 == 0) * 300 + 1),
    ],
)
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 70}, {"block_size": 2}])
def test_views(path, caplog, view, options):
    with view(H5Sequence(path, "x", **options)) as loader:
        check_epochs(loader, count=3)
    assert uses_the_window(caplog)


@pytest.mark.parametrize("layout", [{}, {"chunks": (1, 64), "compression": 1}])
def test_windows_and_takes_of_one_array(tmp_path, caplog, counts, layout):
    series = H5Array(write(tmp_path / "a.h5", layout, x=X[:8000]), cache=False)
    pairs = np.random.default_rng(0).integers(8000, size=(7997, 2))
    with H5Sequence(x=series.windows(4, steps=slice(3)), y=series.take(pairs)) as loader:
        for index, (x, y) in enumerate(next(loader.epochs(1))):
            assert_same(x, X[loader.rows(index)[:, None] + np.arange(3)])
            assert_same(y, X[pairs[loader.rows(index)]])
    assert uses_the_window(caplog)


def test_held_batches_read_nothing_and_random_ones_do_not_lose_them(tmp_path, counts, monkeypatch):
    monkeypatch.setenv(machine.BUDGET_VARIABLE, str(X.nbytes * 9 // 10))
    path = write(tmp_path / "a.h5", {"chunks": (2000, 64), "compression": 1}, x=X)
    with H5Sequence(path, cache=False) as loader:
        batches = next(loader.epochs(1))
        next(batches)
        assert_same(loader[499][0], X[loader.rows(499)])
        counts()
        for index in range(1, 12):  # too few to free the slots for a block of the next pass
            assert_same(next(batches)[0], X[loader.rows(index)])
        assert counts().chunks_decoded <= 1
        assert_same(pickle.loads(pickle.dumps(loader))[300][0], X[loader.rows(300)])


def test_the_first_batches_wait_for_no_pass_after_set_state_either(path, caplog, monkeypatch):
    loader = H5Sequence(path, "x")
    loader.set_state({**loader.get_state(), "batches": 200, "served": 200 * 32})
    monkeypatch.setattr("threading.Thread.start", lambda _: None)  # so that no pass ever ends
    assert_same(next(next(loader.epochs(1)))[0], X[loader.rows(200)])
    assert uses_the_window(caplog)


def test_indexing_in_turn_is_a_loop_too(path, caplog):
    with H5Sequence(path, "x") as loader:
        for index in range(len(loader)):
            assert_same(loader[index][0], X[loader.rows(index)])
    assert uses_the_window(caplog)


def test_wide_rows_a_small_view_a_glance_and_warm_data_are_read_in_place(
    tmp_path, path, caplog, limit
):
    wide = numbered(100, 40_000)
    check_epochs(H5Sequence(write(tmp_path / "wide.h5", x=wide), batch_size=2), wide)
    check_epochs(H5Sequence(path, "x").subset(slice(100)))
    H5Sequence(path, "x")[5], next(iter(H5Sequence(path, "x")))
    limit(free_memory=3 * X.nbytes)
    check_epochs(H5Sequence(path, "x"))
    assert not uses_the_window(caplog)


@pytest.mark.skipif(os.name == "nt", reason="Windows refuses to cut a mapped file")
def test_a_changed_file_raises_though_its_rows_are_held(path):
    with H5Sequence(path, "x") as loader:
        batches = next(loader.epochs(1))
        for _ in range(20):
            next(batches)
        os.utime(path, (0, 0))
        with pytest.raises(OSError, match="a.h5 has changed"):
            next(batches)
