"""Threads that want the same pages of a remote file fetch them once."""

import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from keras_h5seq.io import block_store
from keras_h5seq.io.cache_paths import cache_path_for
from keras_h5seq.io.mirrored import MirroredFile
from keras_h5seq.io.pages import PAGE

PAGES = np.arange(4)


class Zeros(MirroredFile):
    path = "zeros"
    size = len(PAGES) * PAGE

    def read_spans(self, spans):
        return {(start, stop): bytes(stop - start) for start, stop in spans}

    def ask_if_changed(self):
        return False


# The methods that open a file as HDF5 are not needed here.
Zeros.__abstractmethods__ = frozenset()


@pytest.fixture(params=["in a mirror", "in memory"])
def file(request, tmp_path):
    cache_path = None
    if request.param == "in a mirror":
        cache_path = cache_path_for("auto", str(tmp_path), (), is_secret=True)
    file = Zeros(cache_path)
    file.mirror()
    yield file
    file.close()


def test_pages_that_arrived_after_they_were_missed_are_not_claimed(file):
    missed = file.absent(PAGES)
    file.fetch(file.claim(PAGES[:3]))
    assert file.claim(missed).tolist() == [3]


def test_two_threads_never_claim_one_page(file, monkeypatch):
    def slow_time():
        time.sleep(0.05)  # which lets the other thread run in the middle of a claim
        return time.time()

    monkeypatch.setattr(block_store, "time", types.SimpleNamespace(time=slow_time))
    with ThreadPoolExecutor(2) as threads:
        claims = list(threads.map(file.claim, [PAGES, PAGES]))
    assert sorted(np.concatenate(claims).tolist()) == PAGES.tolist()
