"""Sparse matrices and groups of columns, against SciPy and anndata."""

import pickle

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, numbered, shuffled, write
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from keras_h5seq import H5Array, H5Sequence

pytestmark = pytest.mark.filterwarnings("ignore:Each shuffled row")


def save(path, matrix, style, options=None):
    """`matrix` has a sample a row, and is compressed by row."""
    names = ("data", "ir", "jc") if style == "matlab" else ("data", "indices", "indptr")
    parts = dict(zip(names, (matrix.data, matrix.indices, matrix.indptr), strict=True))
    with h5py.File(path, "w") as file:
        group, shape = file.create_group("X"), matrix.shape
        for name, values in parts.items():
            group.create_dataset(name, data=values, **(options or {}) if len(values) else {})
        if style == "10x":
            group.update(shape=shape[::-1], barcodes=np.zeros(shape[0], "S4"))
        elif style == "matlab":
            group.attrs.update(MATLAB_sparse=shape[1], MATLAB_class=np.bytes_("double"))
        elif style == "old":
            group.attrs.update(h5sparse_format="csr", h5sparse_shape=shape)
        else:
            shape = shape if style == "csr" else shape[::-1]
            group.attrs.update({"encoding-type": f"{style}_matrix", "shape": shape})
    return path


@settings(max_examples=200)
@given(
    rows=st.lists(st.lists(st.integers(0, 6), max_size=9), min_size=1, max_size=8),
    style=st.sampled_from(["csr", "csc", "old", "10x", "matlab"]),
    dtype=st.sampled_from(["f4", "i4", "f8"]),
    options=st.sampled_from([{}, {"chunks": True}, {"compression": 1}]),
    axis=st.sampled_from([0, -1]),
    cache=st.sampled_from(["auto", False]),
)
def test_scipys_rows(tmp_path_factory, rows, style, dtype, options, axis, cache):
    """Indices come in any order, and repeat."""
    indices, pointers = np.concatenate(rows).astype("i4"), np.cumsum([0, *map(len, rows)])
    data = numbered(len(indices), dtype=dtype, start=1)
    matrix = sparse.csr_matrix((data, indices, pointers), (len(rows), 7))
    path = save(tmp_path_factory.mktemp("sparse") / "a.h5", matrix, style, options)
    expected = np.moveaxis(matrix.toarray().T if style == "csc" else matrix.toarray(), axis, 0)
    array, picks = H5Array(path, "X", axis=axis, cache=cache), shuffled(len(expected))
    assert_same(array[picks], expected[picks])
    assert_same(pickle.loads(pickle.dumps(array))[:], expected)
    assert_same(H5Array([path, path], "X", axis=axis, select=np.s_[:2])[-1], expected[-1, :2])
    np.testing.assert_array_equal(H5Sequence(x=matrix, shuffle=False)[0][0], matrix.toarray())


def test_a_matrix_far_too_large_to_be_dense(tmp_path):
    matrix = sparse.csr_matrix(([1.0, 2.0], ([5, 999_999], [7, 999_998])), (10**6, 10**6))
    path = save(tmp_path / "a.h5", matrix, "csr")
    assert_same(H5Array(path, "X")[[5]], matrix[[5]].toarray())
    assert_same(H5Array(path, "X", axis=-1)[[999_998]], matrix.T.tocsr()[[999_998]].toarray())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("indices", 4, "'X' in .*a.h5 has the index 4 in its stored row 2"),
        ("indices", -1, "'X' in .*a.h5 has the index -1 in its stored row 2"),
        ("indptr", 0, "'X' in .*a.h5 must never fall.* row 1"),
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_damaged_matrix(tmp_path, name, value, message, axis):
    with h5py.File(save(tmp_path / "a.h5", sparse.eye(4, format="csr"), "csr"), "a") as file:
        file["X"][name][2] = value
    with pytest.raises(ValueError, match=message):
        H5Array(tmp_path / "a.h5", "X", axis=axis)[:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_what_anndata_writes(tmp_path, form, compression):
    obs = {
        "kind": pd.Categorical(list("TBTNBT"), list("TNB")),
        "age": pd.array([1, None, 3, 4, 5, 6], "Int64"),
        "depth": numbered(6),
    }
    matrix = sparse.random(6, 40, 0.3, form, "f4", 0)
    cells = anndata.AnnData(matrix)
    for name, values in obs.items():
        cells.obs[name] = values
    cells.write_h5ad(path := tmp_path / "a.h5ad", compression=compression)
    cells = anndata.read_h5ad(path)
    assert_same(H5Array(path, "X")[shuffled(6)], cells.X.toarray()[shuffled(6)])
    kinds = H5Array(path, "obs", fields="kind")
    assert kinds[:].tolist() == cells.obs["kind"].tolist()
    assert kinds.encode().classes[kinds.encode()[:]].tolist() == cells.obs["kind"].tolist()
    expected = cells.obs[["depth", "age"]].to_numpy(float, na_value=np.nan)
    assert_same(H5Array(path, "obs", fields=["depth", "age"])[:], expected)


def test_columns_must_be_there_and_alike(tmp_path):
    path = write(tmp_path / "a.h5", **{"t/a": [1, 2], "t/b": [0.5, 1], "t/c": [1]})
    assert H5Array(path, "t", fields=["b", "a"])[:].tolist() == [[0.5, 1], [1, 2]]
    with pytest.raises(KeyError, match="'t' in .*a.h5 has no field 'd'"):
        H5Array(path, "t", fields=["a", "d"])
    with pytest.raises(ValueError, match="'t' in .*a.h5 must have one shape"):
        H5Array(path, "t", fields=["a", "c"])
