"""Every dataset under the folder named by H5SEQ_CORPUS gives h5py's values or a clear error."""

import os
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import assert_same

from keras_h5seq import H5Array
from keras_h5seq.cli.main import main

FOLDER = os.environ.get("H5SEQ_CORPUS")
FILES = (
    sorted(p for p in Path(FOLDER).rglob("*") if p.is_file() and h5py.is_hdf5(p)) if FOLDER else []
)
CLEAR = (
    "is a scalar|has no rows|null dataspace|broken (external )?link|is not installed|"
    "NumPy cannot hold|Keras model|virtual dataset|limit on this machine"
)
# Some datasets are far too large to read whole.
MOST_BYTES_COPIED = 2**26

pytestmark = [
    pytest.mark.filterwarnings("ignore:Each shuffled row"),
    pytest.mark.parametrize("path", FILES, ids=lambda path: path.name),
]


def keys_in(file):
    """Datasets and broken links."""
    keys = []
    file.visit_links(keys.append)
    return [key for key in keys if not isinstance(file.get(key), h5py.Group | h5py.Datatype)]


def test_h5pys_values_or_a_clear_error(path):
    with h5py.File(path) as file:
        keys = keys_in(file)
        assert keys
        for key in keys:
            try:
                array = H5Array(path, key, cache=False, unpack=False)
            except (OSError, KeyError, TypeError, ValueError) as error:
                message = str(error)
                assert path.name in message
                assert re.search(CLEAR, message), message
                continue
            rows = np.random.default_rng(0).integers(len(array), size=8)
            expected = np.concatenate([file[key][row : row + 1] for row in rows], dtype=array.dtype)
            assert len(array) == len(file[key])
            assert array.dtype == file[key].dtype.base.newbyteorder("=")
            assert_same(array[rows], expected)
            if file[key].nbytes < MOST_BYTES_COPIED:
                with H5Array(path, key, unpack=False) as cached:
                    assert_same(cached[rows], expected)
                    assert_same(cached[:], file[key][...])


def test_inspect_survives_and_its_line_runs(path, capsys):
    assert main(["inspect", str(path)]) == 0
    output = capsys.readouterr().out
    assert path.name in output
    for code in re.findall(r"^from .*\nloader = .*", output, re.MULTILINE):
        names = {}
        exec(code, names)
        with names["loader"] as loader:
            assert len(loader[0][0]) == len(loader.rows(0))
