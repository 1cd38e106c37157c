"""The shuffle window gives the batches of reading in place, for a few passes over the bytes."""

import itertools
import logging
import os
import pickle

import numpy as np
import pytest
from helpers import assert_same, forks, numbered, write
from hypothesis import example, given, settings
from hypothesis import strategies as st

from keras_h5seq import H5Array, H5Sequence, concatenate, machine
from keras_h5seq.prefetch import window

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


@pytest.mark.parametrize("files", [1, 4])
def test_labels_that_fit_are_loaded_again_as_the_passes_go_by(tmp_path, counts, files):
    labels = Y.astype("u2")
    for k, rows in enumerate(np.split(Y, files)):
        write(tmp_path / f"x{k}.h5", x=X[rows])
        write(tmp_path / f"y{k}.h5", y=labels[rows])

    def bytes_read(targets):
        with H5Sequence(x=H5Array(tmp_path / "x*.h5", "x"), y=targets) as loader:
            counts()
            for x, y in next(loader.epochs(1)):
                assert_same(x, X[y])
        return counts().bytes_read

    label_bytes = bytes_read(H5Array(tmp_path / "y*.h5", "y")) - bytes_read(labels)
    # Once for the batches, once by the preload, and once in each of at least three passes.
    assert label_bytes >= 5 * labels.nbytes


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


def test_the_first_batches_are_spread_over_the_first_pass(path, caplog, monkeypatch, counts):
    """A loop that raced through its first group of 40 batches would then wait for a whole pass."""
    monkeypatch.setattr(window, "BLOCK_BYTES", X.nbytes // 100)
    batches = itertools.islice(H5Sequence(path, "x", batch_size=2), 40)
    progress = np.cumsum([counts().bytes_read for _ in batches]) / X.nbytes
    assert uses_the_window(caplog)
    assert progress[20] >= 0.25
    assert progress[35] >= 0.75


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
            list(itertools.islice(batches, 3))  # the rest of a group, and then one more


SMALL = numbered(3000, 6)
PICKS = np.random.default_rng(0).permutation(3000)
TRANSPOSED = SMALL.reshape(-1, 2, 3).transpose(0, 2, 1)
# Each gives a lazy view of 3,000 rows, and the same in NumPy.
VIEWS = {
    "itself": lambda a: (a, SMALL),
    "take": lambda a: (a.take(PICKS), SMALL[PICKS]),
    "each row twice": lambda a: (a.take(np.arange(3000) // 2), SMALL[np.arange(3000) // 2]),
    "pairs": lambda a: (a.take(PICKS[:, None] // [1, 2]), SMALL[PICKS[:, None] // [1, 2]]),
    "patches": lambda a: (a.patches(3).take(np.arange(3000)), SMALL.reshape(-1, 3)[:3000]),
    "one patch a row": lambda a: (a.patches(3).take(np.arange(1, 6000, 2)), SMALL[:, 3:]),
    "windows": lambda a: (a.windows(2, steps=0, pad=(1, 0)), SMALL[[0, *range(2999)]]),
    "scaled": lambda a: (a * 2 + a, SMALL * 3),
    "mapped": lambda a: (a.map(np.negative), -SMALL),
    "transposed": lambda a: (a.reshape(-1, 2, 3).transpose(0, 2, 1), TRANSPOSED),
    "padded": lambda a: (a.pad(8), np.pad(SMALL, [(0, 0), (0, 2)])),
    "segments": lambda a: (a.segments(np.arange(3001)).pad(), SMALL[:, None]),
    "joined": lambda a: (concatenate([a, a]).take(PICKS + 1500), SMALL[(PICKS + 1500) % 3000]),
}


@pytest.fixture(scope="module")
def small_path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("window") / "small.h5", x=SMALL)


@settings(max_examples=40)
@example(names=["each row twice", "patches"], batch_size=32, budget=60_000, workers=1)
@example(names=["itself", "one patch a row"], batch_size=32, budget=60_000, workers=1)
@given(
    names=st.lists(st.sampled_from(list(VIEWS)), min_size=2, max_size=2),
    batch_size=st.sampled_from([7, 32, 100]),
    budget=st.sampled_from([20_000, 60_000, 400_000]),
    workers=st.sampled_from([1, 2]),
)
def test_any_two_views_of_one_array(small_path, names, batch_size, budget, workers):
    array = H5Array(small_path)
    (x, expected_x), (y, expected_y) = (VIEWS[name](array) for name in names)
    with (
        pytest.MonkeyPatch.context() as patch,
        machine.limits(free_memory=1000),
        H5Sequence(x=x, y=y, batch_size=batch_size, workers=workers) as loader,
    ):
        patch.setenv(machine.BUDGET_VARIABLE, str(budget))
        for batches in loader.epochs(2):
            for index, batch in enumerate(batches):
                assert_same(batch[0], expected_x[loader.rows(index)])
                assert_same(batch[1], expected_y[loader.rows(index)])


@pytest.mark.parametrize("name", [name for name in VIEWS if "patch" not in name])
def test_every_view_of_whole_rows_is_served_from_the_window(tmp_path, counts, monkeypatch, name):
    monkeypatch.setenv(machine.BUDGET_VARIABLE, str(SMALL.nbytes * 9 // 10))
    path = write(tmp_path / "a.h5", {"chunks": (3000, 6), "compression": 1}, x=SMALL)
    view, expected = VIEWS[name](H5Array(path, cache=False))
    with H5Sequence(x=view, batch_size=10) as loader:
        counts()
        check_epochs(loader, expected, count=1)
    assert counts().chunks_decoded < 12  # in place, each of the 300 batches would decode it


def test_two_zipped_views_decode_about_as_much_as_two_loaders(tmp_path, counts):
    path = write(tmp_path / "a.h5", {"chunks": (2000, 64), "compression": 1}, x=X)

    def chunks_decoded(first, second):
        counts()
        for batches in zip(first.epochs(1), second.epochs(1), strict=True):
            for one, other in zip(*batches, strict=True):
                assert_same(one[0], X[one[1]])
                assert_same(other[0], X[other[1]])
        return counts().chunks_decoded

    def halves(first, second):
        return first.subset(slice(0, None, 2)), second.subset(slice(1, None, 2))

    loader, other = (H5Sequence(path, "x", Y, cache=False) for _ in range(2))
    of_two_loaders = chunks_decoded(*halves(loader, other))
    assert chunks_decoded(*halves(loader, loader)) <= 1.2 * of_two_loaders
    # Each has half of the budget for half of the rows, and the first gives up the pass it began.
    assert of_two_loaders <= 8 * (2 * PASSES + 2)
