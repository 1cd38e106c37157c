"""How much is decoded and read, counted and never timed."""

import itertools
import logging
import os
import sys

import h5py
import numpy as np
import pytest
from helpers import assert_same, changes_open_files, forks, numbered, write

from benchmarks.timing import evict
from keras_h5seq import H5Array, H5Sequence, machine

VALUES = numbered(640, 256)
ROW_A_CHUNK = {"chunks": (1, 256), "compression": 1}
pytestmark = pytest.mark.filterwarnings("ignore:Each shuffled row")


@pytest.fixture
def decodes(counts):
    return lambda: counts().chunks_decoded


def run_epoch(loader):
    for batches in loader.epochs(1):
        for index, (x,) in enumerate(batches):
            assert_same(x, VALUES[loader.rows(index)])


WORKERS = [
    {},
    {"workers": 2},
    pytest.param({"workers": 2, "use_multiprocessing": True}, marks=forks),
]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_row_is_decoded_once_for_all_epochs_and_workers(tmp_path, decodes, workers):
    with H5Sequence(write(tmp_path / "a.h5", ROW_A_CHUNK, x=VALUES), **workers) as loader:
        loader[3]
        assert decodes() == 32  # no pass beforehand
        run_epoch(loader)
        assert decodes() == 640 - 32
        run_epoch(loader)
        assert decodes() == 0


def test_kept_rows_serve_the_next_run_unless_damaged(tmp_path, decodes):
    path, counts = write(tmp_path / "a.h5", ROW_A_CHUNK, x=VALUES), []
    for run in range(3):
        with H5Sequence(path, cache=tmp_path / "kept") as loader:
            run_epoch(loader)
        counts.append(decodes())
        if run == 1:
            copy = max((tmp_path / "kept").iterdir(), key=os.path.getsize)
            with open(copy, "r+b") as stream:
                stream.write(b"\xff" * 2000)
    assert counts == [640, 0, 2]


@pytest.mark.parametrize("scarce", ["memory", "disk"])
def test_rows_are_kept_as_far_as_they_fit_in_half(tmp_path, decodes, limit, scarce, temp_folder):
    limit(**{scarce: VALUES.nbytes}, free_memory=2**30)
    loader = H5Sequence(write(tmp_path / "a.h5", ROW_A_CHUNK, x=VALUES))
    run_epoch(loader)
    assert decodes() == 640
    run_epoch(loader)
    assert 320 <= decodes() <= 330


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(("share", "most_passes"), [(2, 1), (1 / 4, 7)])
def test_large_chunks_serve_many_batches(
    tmp_path, decodes, monkeypatch, workers, share, most_passes
):
    monkeypatch.setenv(machine.BUDGET_VARIABLE, str(int(VALUES.nbytes * share)))
    path = write(tmp_path / "a.h5", {"chunks": (160, 64), "compression": 1}, x=VALUES)
    with H5Sequence(path, batch_size=8, cache=False, **workers) as loader:
        run_epoch(loader)
    # Without notice, each of the 80 batches would take a pass. Workers may fall out of turn.
    assert decodes() <= 16 * most_passes * (3 if workers else 1)


def test_a_crop_decodes_only_its_tiles(tmp_path, decodes):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        shape, chunks = (2, 400_000, 400_000), (1, 100, 100)
        dataset = file.create_dataset("x", shape, "f4", chunks=chunks, compression=1)
        dataset[1, :400, :400] = values = numbered(400, 400)
    array = H5Array(tmp_path / "a.h5", select=np.s_[90:154, 210:274], cache=False)
    assert_same(array[1], values[90:154, 210:274])
    assert decodes() == 2


def test_patches_decode_each_chunk_once(tmp_path, decodes):
    values = numbered(2, 24, 24, 24)
    path = write(tmp_path / "a.h5", {"chunks": (1, 8, 8, 8), "compression": 1}, x=values)
    for _ in H5Sequence(x=H5Array(path).patches((10, 10, 10), stride=3)):
        pass
    assert decodes() == 2 * 27


@pytest.mark.skipif(sys.platform != "linux", reason="evicts a file as Linux does")
def test_only_a_real_pass_over_a_cold_file_preloads_it(tmp_path, caplog):
    path = write(tmp_path / "a.h5", x=numbered(64_000, 256))
    loader = H5Sequence(path, batch_size=8)
    evict(path)
    with caplog.at_level(logging.INFO, "keras_h5seq"):
        loader[0], list(loader.subset(slice(64)))
        assert not caplog.text
        list(itertools.islice(loader, 9))
    assert "while all of it is loaded in file order" in caplog.text


@changes_open_files
def test_one_of_many_files_cut_short_raises_at_the_next_read(tmp_path):
    array = H5Array([write(tmp_path / f"{k}.h5", x=VALUES[:20]) for k in range(30)])
    array[::-1]
    os.truncate(tmp_path / "17.h5", 10)
    with pytest.raises(OSError, match="17.h5 has changed .* truncated"):
        array[[0, 17 * 20 + 19]]


@pytest.mark.parametrize("cache", ["auto", False])
@pytest.mark.parametrize("step", [1, 7])
def test_rows_read_in_order_decode_each_chunk_about_once(tmp_path, decodes, cache, step):
    path = write(tmp_path / "a.h5", {"chunks": (64, 128), "compression": 1}, x=VALUES)
    array = H5Array(path, cache=cache)
    for start in range(0, 200, step):
        rows = array[start : start + step]
        assert_same(rows, VALUES[start : start + step])
        rows[:] = -1  # which no later read may see
        assert_same(array[start], VALUES[start])
    chunks_under_rows = 4 * 2
    assert decodes() <= chunks_under_rows * (1 if step == 1 else 3)
