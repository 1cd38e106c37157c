"""Loading ranges of a local file ahead of their use."""

import mmap
import os
import platform
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from keras_h5seq import system
from keras_h5seq.io import page_cache
from keras_h5seq.io.local import LocalFile

MIB = 2**20

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps pages ahead")


@pytest.fixture
def content():
    return np.random.default_rng(0).bytes(16 * MIB)


@pytest.fixture
def file(tmp_path, content):
    path = tmp_path / "a.bin"
    path.write_bytes(content)
    return LocalFile.shared(str(path), None, system.fingerprint_of(path.stat()), 0, "auto")


def kernel_version():
    major, minor = re.findall(r"\d+", platform.release())[:2]
    return int(major), int(minor)


def mapped_bytes(path):
    """How much of a file has entries in this process's page tables, by Linux's own count."""
    maps = Path("/proc/self/smaps").read_text().split(f" {path}\n")[1:]
    return sum(1024 * int(re.search(r"Rss: +(\d+) kB", details)[1]) for details in maps)


def test_a_loaded_range_is_in_the_map_before_it_is_read(file, content):
    if kernel_version() < (5, 14):
        pytest.skip("this kernel has no MADV_POPULATE_READ")
    buffer = file.mapped()
    file.load(np.array([5 * MIB + 7]), 4 * MIB)
    # Linux may round the range out to whole huge pages.
    assert 4 * MIB <= mapped_bytes(file.path) <= 8 * MIB
    assert buffer == content


def test_loading_makes_no_map_of_its_own(file):
    file.load(np.array([0]), 4 * MIB)
    assert file.path not in Path("/proc/self/maps").read_text()


def test_a_file_cut_short_while_it_is_loaded_does_not_end_the_process(file, monkeypatch):
    def cut_short(descriptor, start, stop):
        os.truncate(file.path, mmap.PAGESIZE)

    monkeypatch.setattr(system, "read_into_page_cache", cut_short)
    page_cache.load(file, np.array([0]), 4 * MIB, file.mapped())
    assert mapped_bytes(file.path) <= mmap.PAGESIZE
    assert not file.is_unchanged()


def test_a_kernel_that_cannot_map_ahead_gives_the_same_bytes(file, content, monkeypatch):
    unknown_advice = 9999
    monkeypatch.setattr(system, "_MADV_POPULATE_READ", unknown_advice)
    buffer = file.mapped()
    file.load(np.array([0]), 4 * MIB)
    assert mapped_bytes(file.path) == 0
    assert buffer == content
