"""Each example runs as a user would run it, and shows what it claims to."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, is_read_directly
from sklearn.datasets import load_digits

from keras_h5seq import H5Array, write_h5

pytestmark = pytest.mark.once

USPS = Path(os.environ.get("H5SEQ_CORPUS", "."), "usps", "usps.h5").absolute()


def run(*arguments, folder=ROOT):
    """The output, and its `name: number` lines."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    lines = re.findall(r"^([a-z ]+): ([\d.]+)$", done.stdout, re.MULTILINE)
    return done.stdout, {name: float(number) for name, number in lines}


@pytest.mark.parametrize(
    ("name", "figure"),
    [
        ("quickstart", "validation accuracy"),
        ("small_files", "variance explained"),
        ("from_tfrecords", "validation accuracy"),
        ("augmentation", "validation accuracy"),
        ("slow_preprocess", "validation accuracy"),
        ("clips", "validation accuracy"),
        ("traces", "validation accuracy"),
        ("single_cell", "validation accuracy"),
        ("segmentation", "dice score"),
        ("forecast", "variance explained"),
    ],
)
def test_it_learns(name, figure):
    assert run(f"examples/{name}.py")[1][figure] > 0.9


def test_the_quickstarts_digits_are_read_directly(tmp_path):
    path = write_h5(tmp_path / "digits.h5", {"images": load_digits().images})
    assert is_read_directly(H5Array(path))


@pytest.mark.skipif(not USPS.exists(), reason="needs usps/usps.h5 under H5SEQ_CORPUS")
def test_the_quickstart_on_a_file_from_elsewhere():
    _, figures = run("examples/quickstart.py", USPS, "train/data", "train/target")
    assert figures["validation accuracy"] > 0.9


def test_separate_files():
    output, figures = run("examples/separate_files.py")
    assert "`x` is unscaled" in output
    assert figures["loss when unscaled"] > 20 * figures["loss when scaled"]
    assert figures["test recall"] > 0.9


def test_sliding_windows():
    _, figures = run("examples/sliding_windows.py")
    assert min(figures["arrays"], figures["loader"]) > 0.9
    assert figures["unshuffled"] < 0.6


def test_pandas_table(tmp_path):
    _, figures = run(ROOT / "examples" / "pandas_table.py", folder=tmp_path)
    assert figures["arrays"] > 0.95
    assert figures["loader"] == pytest.approx(figures["arrays"], abs=0.005)
    assert (tmp_path / "curves.png").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks evict files as Linux does")
def test_the_benchmarks_run(tmp_path):
    output, _ = run("-m", "benchmarks", "--smoke", "--chart", tmp_path / "chart.png")
    assert "start-up on 400 files" in output
    assert (tmp_path / "chart.png").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks evict files as Linux does")
def test_the_scoreboard_runs():
    output, _ = run("-m", "benchmarks", "--smoke", "--scoreboard", "whole_arrays", "writing")
    assert "| one column of that table, over h5py | " in output


def test_the_scoreboard_marks_a_miss_and_a_slowdown():
    from benchmarks.scoreboard.races import table_line

    assert table_line("a", {"now": 1.4, "old": 4}, 1.3) == "| a | 1.40 | 4.00 | 1.3 | ok |"
    assert table_line("a", {"now": 1.2, "old": 1}, 1.3).endswith("| **slower than old** |")
    assert table_line("a", {"now": 1.5}, 1.3).endswith("| **misses its target** |")


def test_the_scoreboard_compares_turns_of_the_same_round():
    from benchmarks.scoreboard.races import paired_ratio

    # The machine slows down between the two turns of the second round.
    assert paired_ratio([1, 1, 2], [1, 2, 2]) == 1
