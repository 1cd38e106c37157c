"""Random NumPy expressions give on an `H5Array` what they give on the loaded array."""

import pickle
import warnings

import numpy as np
import pytest
from helpers import counting, shuffled, write
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from keras_h5seq import H5Array
from keras_h5seq.array import stats

RNG = np.random.default_rng(0)
VALUES = {
    "bytes": RNG.integers(256, size=(23, 4, 5, 3), dtype="u1"),
    "wide": RNG.normal(size=(9, 12, 100)).astype(">f4"),
    "gaps": np.where(RNG.random((31, 6)) < 0.2, np.nan, RNG.normal(size=(31, 6))),
    "labels": RNG.integers(5, size=40),
    "column": RNG.integers(2, size=(17, 1)).astype(bool),
}
LAYOUTS = ["contiguous", "rows", "tiles", "gzip", "shards", "last axis"]

# Each makes a row from the same row, given an array with at least so many axes.
LAZY = [
    (1, "x / 255"),
    (1, "np.float32(2) * x"),
    (1, "(x * 1.0) ** 2 // np.int64(3)"),
    (1, "3.0 - x"),
    (1, "(x - sample) / (1 + abs(sample))"),
    (1, "sample * x"),
    (1, "x + sample.tolist()"),
    (1, "rows - x"),
    (1, "x == x"),
    (1, "x != None"),
    (1, "(x > 1) ^ (x < 3)"),
    (1, "np.log1p(abs(x))"),
    (1, "np.maximum(x, rows)"),
    (1, "np.add(x, 1, dtype='f8')"),
    (1, "np.modf(x * 1.5)[1]"),
    (1, "np.clip(x, 0, sample)"),
    (1, "x.clip(max=1)"),
    (1, "np.where(x > 1, x, -1.5)"),
    (1, "np.where(rows > 0, sample, x)"),
    (1, "np.nan_to_num(x, nan=7)"),
    (1, "(x * 0.1).round(1)"),
    (1, "np.isin(x, [0, 3])"),
    (1, "np.digitize(x, [0, 2, 100])"),
    (1, "x.astype('f8')"),
    (1, "x.copy()"),
    (1, "x[..., None]"),
    (1, "x[:, None]"),
    (1, "np.expand_dims(x, 1)"),
    (1, "np.squeeze(x[:, None])"),
    (1, "x.reshape(len(x), -1)"),
    (1, "np.reshape(x, (-1, *x.shape[:0:-1]))"),
    (1, "np.stack([x, rows], -1)"),
    (1, "np.column_stack([x, x])"),
    (1, "np.concatenate([x, rows, x])"),
    (1, "np.append(rows, x, axis=0)"),
    (1, "sliding_window_view(x * 1, 3, axis=0)"),
    (2, "x[:, 0]"),
    (2, "x[..., -1]"),
    (2, "x[:, ::-2]"),
    (2, "x[:, -3:, None]"),
    (2, "x[..., :1]"),
    (2, "x[:, [-1, 0, 0]]"),
    (2, "x[..., np.arange(x.shape[-1]) % 2 == 0]"),
    (2, "x.mean(axis=1)"),
    (2, "x.max(axis=-1, keepdims=True)"),
    (2, "np.nansum(x, tuple(range(1, x.ndim)))"),
    (2, "x.std(-1, ddof=0)"),
    (2, "x.argmax(axis=-1)"),
    (2, "np.median(x, 1)"),
    (2, "np.percentile(x * 1.0, 30, axis=-1)"),
    (2, "np.linalg.norm(x, axis=-1)"),
    (2, "np.sort(x)"),
    (2, "np.take_along_axis(x, np.argsort(x, kind='stable'), -1)"),
    (2, "x.cumsum(1)"),
    (2, "np.flip(x, 1)"),
    (2, "np.roll(x, 2, -1)"),
    (2, "np.repeat(x, 2, 1)"),
    (2, "np.tile(x, 2)"),
    (2, "np.take(x, [0, 0], axis=1)"),
    (2, "np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 2)], mode='edge')"),
    (2, "abs(np.fft.rfft(x))"),
    (2, "np.concatenate([x, rows], axis=-1)"),
    (2, "np.hstack([x, x])"),
    (2, "np.vstack([x, x])"),
    (2, "np.array_split(x, [1], axis=1)[0]"),
    (2, "x.swapaxes(1, -1)"),
    (2, "np.moveaxis(x, -1, 1)"),
    (2, "x @ np.ones((x.shape[-1], 2))"),
    (3, "x[:, 0, ::2]"),
    (3, "x[:, -1:, [0]]"),
    (3, "x[:, [0, 0], [-1, 0]]"),
    (3, "np.rot90(x, axes=(1, 2))"),
    (3, "x.transpose(0, *range(x.ndim - 1, 0, -1))"),
]
# Each gives a NumPy array or a scalar.
LOADED = [
    *(f"x.{name}()" for name in ("sum", "mean", "var", "std", "min", "max", "any", "all")),
    *(f"np.{name}(x, 0)" for name in ("nansum", "nanmean", "nanvar", "nanmin", "nanmax", "max")),
    *("x.mean(axis=0, keepdims=True)", "np.nanstd(x, (0, x.ndim - 1)[: x.ndim], ddof=1)"),
    *("x.sum(tuple(range(max(1, x.ndim - 1))), 'f8')", "x.var(0)", "np.add.reduce(x)"),
    *("np.count_nonzero(x)", "np.count_nonzero(x, 0)", "np.average(x)"),
    *("np.unique(x)", "np.unique(x, return_counts=True)[1]", "np.bincount((x > 1).ravel() * 2)"),
    *(
        "np.histogram(np.nan_to_num(x) * 1.0, 3)[0]",
        "np.histogram(x * 1.0, [0, 1, 9], density=True)[0]",
    ),
    *("x[2]", "x[-1, ...]", "x[1:4]", "x[[3, 0, 3]]", "x[::2, ..., None]", "x[None]", "x[()]"),
    *("x[x > 1]", "x[np.where(x > 1)]", "x[(2,) * 1 + (0,) * (x.ndim - 1)]"),
    *("x[([1, 0],) + ([0, -1],) * (x.ndim - 1)]", "np.take(x, [2, 1], axis=0)"),
    *("np.median(x, 0)", "np.flip(x)", "x.T[0]", "x.reshape(1, -1)", "x.argmax()"),
    *("np.zeros_like(x)", "np.asarray(x, 'f8')", "np.array(x.tolist())", "np.array(np.shape(x))"),
]


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numpy")

    def stored(name, layout):
        values = VALUES[name]
        path = folder / f"{name} {layout}.h5"
        if layout == "shards":
            shards = enumerate(np.array_split(values, 3))
            return H5Array([write(f"{path}.{number}", x=part) for number, part in shards])
        if layout == "last axis":
            return H5Array(write(path, x=np.moveaxis(values, 0, -1)), axis=-1)
        options = {
            "rows": {"chunks": (2, *values.shape[1:])},
            "tiles": {"chunks": tuple(min(2, length) for length in values.shape)},
            "gzip": {"chunks": True, "compression": 1},
        }
        return H5Array(write(path, options.get(layout), x=values))

    return {(name, layout): stored(name, layout) for name in VALUES for layout in LAYOUTS}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(stats, "PASS_BYTES", 400)
    monkeypatch.setattr(stats, "_LEAST_WIDTH", 20)
    warnings.simplefilter("ignore", RuntimeWarning)


def evaluate(expression, x):
    rng = np.random.default_rng(1)
    operands = {"sample": rng.normal(size=x.shape[1:]), "rows": rng.normal(size=x.shape)}
    return eval(
        expression, {"np": np, "sliding_window_view": sliding_window_view, "x": x, **operands}
    )


def assert_equals_numpys(actual, expected):
    assert type(actual) is type(expected)
    actual = np.asarray(actual)
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(actual, expected)
        return
    # Sums are taken in another order.
    tolerance = 200 * np.finfo(expected.dtype).eps
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, min(tolerance, 0.02), min(tolerance, 0.02) * scale)


def apply_lazily(expression, lazy, plain):
    with counting() as counts:
        lazy = evaluate(expression, lazy)
        assert counts().bytes_read == 0
    plain = np.ascontiguousarray(evaluate(expression, plain))
    assert isinstance(lazy, H5Array)
    assert (lazy.shape, lazy.dtype) == (plain.shape, plain.dtype)
    return lazy, plain


def loaded(name):
    return VALUES[name].astype(VALUES[name].dtype.newbyteorder("="))


@pytest.mark.parametrize(("least_rank", "expression"), LAZY)
def test_each_lazy_expression(arrays, least_rank, expression):
    for name in VALUES:
        if VALUES[name].ndim >= least_rank:
            lazy, plain = apply_lazily(expression, arrays[name, "rows"], loaded(name))
            assert_equals_numpys(pickle.loads(pickle.dumps(lazy))[:], plain)


@pytest.mark.parametrize("expression", LOADED)
def test_each_expression_that_reads(arrays, expression):
    for name in VALUES:
        expected = evaluate(expression, loaded(name))
        assert_equals_numpys(evaluate(expression, arrays[name, "shards"]), expected)


@settings(max_examples=300)
@given(st.sampled_from(list(VALUES)), st.sampled_from(LAYOUTS), st.data())
def test_random_expressions_over_random_layouts(arrays, name, layout, data):
    lazy = arrays[name, layout]
    plain = loaded(name)
    for _ in range(data.draw(st.integers(1, 4))):
        fitting = [expression for rank, expression in LAZY if rank <= plain.ndim]
        lazy, plain = apply_lazily(data.draw(st.sampled_from(fitting)), lazy, plain)
    rows = shuffled(len(plain), 5)
    assert_equals_numpys(lazy[rows], plain[rows])
    values = lazy[:]
    assert_equals_numpys(values, plain)
    expression = data.draw(st.sampled_from(LOADED))
    assert_equals_numpys(evaluate(expression, lazy), evaluate(expression, values))
    if plain.ndim > 1:
        sizes = [data.draw(st.integers(1, length)) for length in plain.shape[1:3]]
        corner = (0, *map(slice, sizes))
        far_corner = (-1, *(slice(-size, None) for size in sizes))
        patches = lazy.patches(sizes)[[0, -1]]
        assert_equals_numpys(patches, np.stack([plain[corner], plain[far_corner]]))


@pytest.mark.parametrize(
    "expression",
    [
        *("x[:, 9]", "x[:, 0, 0, 0, 0]", "x[:, [0, 9]]", "x.mean(axis=4)", "x.sum((0, 0))"),
        *("x + np.ones(2)", "np.stack([x, x[:, 1:]], 1)", "x.reshape(7, -1)", "x.squeeze(1)"),
        *("x.transpose(0, 1)", "x @ np.ones(2)", "np.flip(x, 7)", "bool(x)", "np.bincount(x)"),
        *("-(x > 0)", "np.concatenate([x, x[:, 1:]])"),
    ],
)
def test_what_numpy_refuses_is_refused_with_the_same_type_of_error(arrays, expression):
    with pytest.raises((IndexError, TypeError, ValueError)) as of_numpy:
        evaluate(expression, VALUES["bytes"])
    with pytest.raises(of_numpy.type):
        evaluate(expression, arrays["bytes", "rows"])
