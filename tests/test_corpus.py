"""Every dataset under the folder named by H5SEQ_CORPUS gives h5py's values or a clear error."""

import io
import json
import os
import re
from pathlib import Path

import anndata
import h5py
import numpy as np
import pytest
from helpers import assert_same
from PIL import Image
from scipy import sparse

from keras_h5seq import H5Array, H5Sequence
from keras_h5seq.cli.main import main

FOLDER = os.environ.get("H5SEQ_CORPUS")
FILES = (
    sorted(p for p in Path(FOLDER).rglob("*") if p.is_file() and h5py.is_hdf5(p)) if FOLDER else []
)
CLEAR = (
    "is a scalar|has no rows|null dataspace|broken (external )?link|is not installed|"
    "NumPy cannot hold|Keras model|virtual dataset|limit on this machine|netCDF dimension"
)
# Some datasets are far too large to read whole.
MOST_BYTES_COPIED = 2**26

pytestmark = [
    pytest.mark.filterwarnings("ignore:Each shuffled row"),
]
every_file = pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
# How many datasets of each file are refused, mostly as scalars. All others must be read.
REFUSED = {
    "adata_v0.7.8.h5ad": 3,
    "anndataR_example.h5ad": 22,
    "test_file.hdf5": 2,
    "test_odd_datasets_latest.hdf5": 1,
    "my_keras_model.h5": 7,
    "20171025_2056.Cloud_Top_Height.nc": 25,
    "issue672.nc": 3,
    "Therm_6_2.nxs": 28,
    "random.h5": 40,
    "Tables_lzo1.h5": 3,
    "float.h5": 1,
    "times-nested-be.h5": 3,
    "minimal_instance.pkg.slp": 3,
}
# On Windows, h5py itself can read neither 80-bit floats nor szip.
if np.finfo(np.longdouble).bits == 64:
    REFUSED["float.h5"] += 1
if "szip" not in h5py.filters.decode:
    REFUSED["test_szip.h5"] = 1


def keys_in(file):
    """Datasets and broken links."""
    keys = []
    file.visit_links(keys.append)
    nodes = {key: file.get(key) for key in keys}
    return [key for key, node in nodes.items() if node is None or holds_its_values(node)]


def holds_its_values(node):
    if not isinstance(node, h5py.Dataset):
        return False
    is_reference = node.id.get_type().get_class() == h5py.h5t.REFERENCE
    return not is_reference and "MATLAB_empty" not in node.attrs


def public(name):
    path = Path(FOLDER or "/nowhere", name)
    if not path.exists():
        pytest.skip(f"{name} is not in H5SEQ_CORPUS")
    return path


@every_file
def test_h5pys_values_or_a_clear_error(path):
    with h5py.File(path) as file:
        keys, refused = keys_in(file), 0
        assert keys
        for key in keys:
            try:
                array = H5Array(path, key, cache=False, unpack=False)
            except (OSError, KeyError, TypeError, ValueError) as error:
                message = str(error)
                assert path.name in message
                assert re.search(CLEAR, message), message
                refused += 1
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
    assert refused == REFUSED.get(path.name, 0)


@every_file
def test_inspect_survives_and_its_line_runs(path, capsys):
    assert main(["inspect", str(path)]) == 0
    output = capsys.readouterr().out
    assert path.name in output
    for code in re.findall(r"^from .*\nloader = .*", output, re.MULTILINE):
        names = {}
        exec(code, names)
        with names["loader"] as loader:
            assert len(loader[0][0]) == len(loader.rows(0))


# The shapes of `x` and `y`, or None where no line should be given.
ANSWERS = {
    "anndata/adata_v0.7.8.h5ad": [(30, 20), (30,)],
    "anndata/anndataR_example.h5ad": [(50, 100), (50,)],
    "biotrainer/embeddings_file_word2vec.h5": [(3, 14, 512)],
    "caffe/sample_data.h5": [(10, 8, 6, 5), (10, 1)],
    "caffe/sample_data_2_gzip.h5": [(10, 8, 6, 5), (10, 1)],
    "h5py/vlen_string_s390x.h5": None,
    "jhdf/bitshuffle_datasets.hdf5": None,
    "jhdf/test_file.hdf5": None,
    "jhdf/test_large_group_latest.hdf5": [(1000, 1)],
    "keras_model/my_keras_model.h5": None,
    "loom/retina.loom": [(25, 1316), (25, 1)],
    "matlab/partial.mat": None,
    "matlab/sparse.mat": None,
    "matlab/testfile3.mat": None,
    "netcdf4/20171025_2056.Cloud_Top_Height.nc": None,
    "nexus/Therm_6_2.nxs": None,
    "pytables/flavored_vlarrays-format1.6.h5": [(3, 4)],
    "sleap/minimal_instance.pkg.slp": [(1, 384, 384, 1)],
    "tenx/v3_filtered_feature_bc_matrix.h5": [(1107, 507)],
    "usps/usps.h5": [(7291, 256), (7291,)],
    "vaex/titanic.hdf5": [(1309, 7)],
}


@pytest.mark.parametrize("name", ANSWERS)
def test_the_suggested_line_is_the_right_one(name, capsys):
    assert main(["inspect", "--json", str(public(name))]) == 0
    line = json.loads(capsys.readouterr().out)["files"][0]["snippet"]
    loader = line and eval(line, {"H5Array": H5Array, "H5Sequence": H5Sequence})
    assert (loader and [(loader.num_samples, *p.shape[1:]) for p in loader[0]]) == ANSWERS[name]
    assert main(["check", str(public(name))]) in ((0, 1) if line else (2,))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["adata_v0.7.8.h5ad", "anndataR_example.h5ad"])
def test_anndatas_values(name):
    cells = anndata.read_h5ad(path := public(f"anndata/{name}"))
    layers = {"X": cells.X, **{f"layers/{key}": each for key, each in cells.layers.items() if key}}
    for key, matrix in layers.items():
        assert_same(H5Array(path, key)[:], sparse.csr_matrix(matrix).toarray())
    for column, values in cells.obs.items():
        is_known = values.notna().to_numpy()
        assert H5Array(path, "obs", fields=column)[is_known].tolist() == values[is_known].tolist()


def test_sparse_matrices_of_10x_and_matlab():
    with h5py.File(path := public("tenx/v3_filtered_feature_bc_matrix.h5")) as file:
        parts = tuple(file["matrix"][name][:] for name in ("data", "indices", "indptr"))
        assert_same(H5Array(path, "matrix")[:], sparse.csc_matrix(parts, (507, 1107)).toarray().T)
    path = public("matlab/sparse.mat")
    assert_same(H5Array(path, "sparse_eye")[:], np.eye(20))
    assert_same(H5Array(path, "sparse_zeros")[:], np.zeros((20, 20)))
    with h5py.File(path) as file:
        parts = tuple(file["sparse_random"][name][:] for name in ("data", "ir", "jc"))
    assert_same(H5Array(path, "sparse_random", axis=-1)[:], sparse.csc_matrix(parts).toarray())


def test_structs_columns_and_pictures():
    with h5py.File(path := public("matlab/testfile3.mat")) as file:
        expected = np.stack([file[each] for each in file["raw1/h"][:, 0]])
    assert_same(H5Array(path, "raw1/h")[:], expected)
    with h5py.File(path := public("vaex/titanic.hdf5")) as file:
        expected = np.column_stack([file[f"table/columns/{n}/data"] for n in ("age", "pclass")])
    assert_same(H5Array(path, "table/columns", fields=["age", "pclass"])[:], expected)
    assert H5Array(path, "table/columns", fields="sex").encode().classes[0] == "female"
    with h5py.File(path := public("sleap/minimal_instance.pkg.slp")) as file:
        picture = Image.open(io.BytesIO(file["video0/video"][0].tobytes())).convert("RGB")
    assert_same(H5Array(path, "video0/video").images()[0], np.array(picture))
    assert len(H5Array(public("loom"), "matrix", axis=-1)) == 25
