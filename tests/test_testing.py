"""The helpers and fixtures, proved on subclasses broken in each way they should catch."""

import os
import random
import threading
import unittest

import numpy as np
import pytest
from helpers import numbered, run_python

from keras_h5seq import H5Array, H5Sequence
from keras_h5seq.testing import assert_loader_contract, assert_matches_arrays, make_loader

X, Y = numbered(70, 4, dtype="f8"), np.arange(70)


def preprocessing(function, **attributes):
    class Custom(H5Sequence):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            vars(self).update(attributes)

        def preprocess(self, batch, rng, training):
            return function(self, *batch, rng, training)

    return Custom


def remembering(self, x, y, *_):
    self.seen.append(len(x))
    return x, y


class NoInit(H5Sequence):
    def __init__(self, *arguments, **options):
        pass


class NoEpochEnd(H5Sequence):
    def on_epoch_end(self):
        pass


class NoGetitem(H5Sequence):
    def __getitem__(self, index):
        return X[:8], Y[:8]


class ShortTargets(H5Sequence):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x, y[1:]


BROKEN = {
    "numpy's global": (
        preprocessing(lambda s, x, y, *_: (x + np.random.rand(), y)),
        "global random",
    ),
    "python's global, rarely": (
        preprocessing(lambda s, x, y, *_: (x + (random.random() < 1e-9), y)),
        "global random",
    ),
    "unseeded": (
        preprocessing(lambda s, x, y, *_: (x + np.random.default_rng().random(), y)),
        "differs when read again",
    ),
    "own generator": (
        preprocessing(lambda s, x, y, *_: (x + s.own.random(), y), own=np.random.default_rng(0)),
        "changed state: self.own",
    ),
    "state": (preprocessing(remembering, seen=[]), "changed state: self.seen"),
    "lock": (preprocessing(remembering, lock=threading.Lock()), "self.lock cannot be pickled"),
    "lambda": (preprocessing(remembering, scale=lambda x: x), "self.scale cannot be pickled"),
    "rows dropped": (preprocessing(lambda s, x, y, *_: (x[1:], y)), "equal length"),
    "short targets": (ShortTargets, "equal length"),
    "shape": (preprocessing(lambda s, x, y, rng, _: (x[:, : rng.integers(1, 4)], y)), "drift"),
    "shape by epoch": (preprocessing(lambda s, x, y, *_: (x[:, s.epoch :], y)), "drift"),
    "dtype": (preprocessing(lambda s, x, y, *_: (x, y if len(y) == 8 else y / 1)), "drift"),
    "__init__": (NoInit, r"super\(\).__init__"),
    "on_epoch_end": (NoEpochEnd, r"super\(\).on_epoch_end"),
    "__getitem__": (NoGetitem, r"super\(\).__getitem__"),
}


@pytest.mark.parametrize(("cls", "message"), BROKEN.values(), ids=BROKEN)
def test_the_contract_catches(h5_loader, cls, message):
    loader = h5_loader(X, Y, cls=cls, batch_size=8)
    with pytest.raises(AssertionError, match=message):
        assert_loader_contract(loader)


def test_a_sound_subclass_passes_and_is_left_as_it_was(h5_loader, h5_file):
    def sound(self, x, y, rng, training):
        noise = rng.normal(size=x.shape) * training * self.epoch
        return {"x": x + noise + self.table[0] * 0, "blank": x * np.nan}, y

    loader = h5_loader(X, Y, cls=preprocessing(sound, table=H5Array(h5_file(t=X))), batch_size=8)
    for view in (loader, *loader.split(0.2), loader.resample("balanced").shard(1, 2)):
        assert_loader_contract(view)
    assert loader.epoch == 0
    assert_matches_arrays(loader, {"x": X, "blank": X * np.nan}, Y)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X + (Y == 40)[:, None] * 0.01, Y, "Row 40 of `x`"),
        (X, Y[::-1], "Row 0 of `y`"),
        (X[:-1], None, "has 70 rows, `x` 69"),
        (X, Y[:, None], "Rows of `y` have shape"),
        ({"a": X}, Y, "The loader gives"),
    ],
)
def test_mismatches_are_located(h5_loader, x, y, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches_arrays(h5_loader(X, Y), x, y)


def test_the_helpers_work_from_unittest(tmp_path):
    class Case(unittest.TestCase):
        def test_passes(self):
            loader = make_loader(tmp_path, [X, {"y": Y}], Y.tolist(), sample_weight=Y / 2)
            assert_matches_arrays(loader, [X, {"y": Y}], Y)

        def test_fails(self):
            assert_loader_contract(make_loader(tmp_path, X, cls=NoEpochEnd))

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(result)
    assert (result.testsRun, len(result.failures), result.errors) == (2, 1, [])


@pytest.mark.skipif("WINEPREFIX" in os.environ, reason="the package is not installed there")
def test_the_plugin_registers_and_imports_nothing_heavy(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_unrelated():\n"
        "    assert not {'keras', 'h5py'} & set(sys.modules)\n"
        "def test_file(h5_file):\n"
        "    assert h5_file(x=[1]) != h5_file(x=[2]) and 'keras' not in sys.modules\n"
    )
    code = "import pytest; pytest.main(['-q', '-p', 'no:hypothesispytest', 'test_other.py'])"
    assert "2 passed" in run_python(tmp_path, code)
