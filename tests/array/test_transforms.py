"""Transposing, reshaping, casting, operators, `map` and `concatenate`, against NumPy."""

import operator
import pickle

import h5py
import numpy as np
import pytest
from helpers import assert_same, numbered, shuffled, write
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from keras_h5seq import H5Array, H5Sequence, concatenate, write_h5

VALUES = numbered(12, 3, 4, 2, dtype="i2") % 97
LAYOUTS = [None, {"chunks": (2, 2, 2, 2)}, {"chunks": (1, 3, 4, 2), "compression": "gzip"}]
ARITHMETIC = [operator.add, operator.sub, operator.mul]
ORDERINGS = [operator.lt, operator.le, operator.gt, operator.ge]
CLIPS = [numbered(n, 3, start=n) for n in (2, 5, 1, 4, 4, 3)]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transforms")
    return [write(folder / f"{n}.h5", options, x=VALUES) for n, options in enumerate(LAYOUTS)]


@pytest.fixture
def array(paths):
    return H5Array(paths[0])


@pytest.fixture
def clips(tmp_path):
    path = write(tmp_path / "clips.h5", **{str(n): clip for n, clip in enumerate(CLIPS)})
    return H5Array(path, "*", stack=True, ragged=True)


def step(draw, lazy, plain):
    """One more method on a lazy array, and the same on the NumPy array that it stands for."""
    kinds = ["transpose", "reshape", "astype", "scalar", "array", "mask", "map", "take"]
    kind = draw(st.sampled_from([*kinds, "list", "concatenate", "windows", "patches", "pad"]))
    count, is_mask = len(plain), plain.dtype == bool
    if kind == "transpose":
        axes = 0, *draw(st.permutations(range(1, plain.ndim)))
        return lazy.transpose(*axes), plain.transpose(*axes)
    if kind == "reshape":
        shape = draw(st.sampled_from([(count, -1), (-1, *plain.shape[:0:-1]), (*plain.shape, 1)]))
        return lazy.reshape(shape), plain.reshape(shape)
    if kind == "astype" or (is_mask and kind in ("scalar", "list", "array", "map")):
        dtype = draw(st.sampled_from(["f4", "f8", "i8"]))
        return lazy.astype(dtype), plain.astype(dtype)
    if kind == "scalar":
        scalar = draw(st.sampled_from([2, 0.5, -3]))
        function = draw(st.sampled_from([*ARITHMETIC, operator.truediv, operator.eq, *ORDERINGS]))
        if function in ARITHMETIC and draw(st.booleans()):
            return function(scalar, lazy), function(scalar, plain)
        return function(lazy, scalar), function(plain, scalar)
    if kind == "list":
        shape = [draw(st.sampled_from([1, length])) for length in plain.shape[1:]]
        values = numbered(1, *shape).tolist()
        function = draw(st.sampled_from(ARITHMETIC + ORDERINGS))
        return function(lazy, values), function(plain, values)
    if kind == "array":
        function = draw(st.sampled_from(ARITHMETIC + ORDERINGS))
        largest = lambda rows: rows.max(axis=-1, keepdims=True)  # noqa: E731
        if plain.ndim > 1 and draw(st.booleans()):
            return function(lazy, lazy.map(largest)), function(plain, largest(plain))
        return function(lazy + 1, lazy), function(plain + 1, plain)
    if kind == "mask":
        return ~(lazy > 9) | (lazy > 50) & (lazy != 60), ~(plain > 9) | (plain > 50) & (plain != 60)
    if kind == "map":
        return lazy.map(np.maximum, plain[::-1]), np.maximum(plain, plain[::-1])
    if kind == "concatenate":
        parts = [plain[:2].astype("f4"), plain]
        return concatenate([lazy, parts[0], lazy]), np.concatenate([plain, *parts])
    if kind == "windows" and count > 2:
        stacked = np.stack([plain[n : n + 2] for n in range(count - 1)])
        return (lazy + 0 if not is_mask else ~~lazy).windows(2, across=True), stacked
    if kind == "patches" and plain.ndim > 1:
        sizes = [draw(st.integers(1, n)) for n in plain.shape[1 : draw(st.integers(2, plain.ndim))]]
        axes = range(1, 1 + len(sizes))
        boxes = np.moveaxis(
            sliding_window_view(plain, sizes, axes),
            range(-len(sizes), 0),
            range(1 + len(sizes), 1 + 2 * len(sizes)),
        )
        return lazy.patches(sizes, stride=1), boxes.reshape(-1, *boxes.shape[1 + len(sizes) :])
    if kind == "pad" and plain.ndim > 1:
        widths = [(0, 0), (0, 1), *[(0, 0)] * (plain.ndim - 2)]
        return lazy.pad(plain.shape[1] + 1), np.pad(plain, widths)
    rows = shuffled(count, 7)
    return lazy.take(rows), plain[rows]


@settings(max_examples=250)
@given(st.data())
def test_any_chain_of_methods_gives_what_numpy_gives(paths, data):
    lazy, plain = H5Array(data.draw(st.sampled_from(paths))), VALUES
    for _ in range(data.draw(st.integers(1, 5))):
        lazy, plain = step(data.draw, lazy, plain)
        assert (lazy.shape, lazy.dtype) == (plain.shape, plain.dtype)
    rows = shuffled(len(plain), 9)
    assert_same(lazy[rows], plain[rows])
    assert_same(lazy[:], plain)
    assert_same(lazy[:0], plain[:0])


@pytest.mark.parametrize("options", [None, {"chunks": (1, 3, 32, 32)}])
def test_patches_of_a_transposed_and_scaled_array_read_only_their_boxes(tmp_path, counts, options):
    values = numbered(2, 3, 256, 256, dtype="u2")
    array = H5Array(write(tmp_path / "a.h5", options, x=values), cache=False)
    patches = (array.transpose(0, 2, 3, 1).astype("f4") / 255).patches((8, 8))
    counts()
    assert_same(patches[[33]], values.transpose(0, 2, 3, 1)[:1, 8:16, 8:16].astype("f4") / 255)
    assert 0 < counts().bytes_read <= values[0].nbytes / 20


def test_operators_leave_an_array_in_memory_as_it_was():
    values = numbered(5, 3)
    assert_same((concatenate([values]) * 2 + 1)[:], numbered(5, 3) * 2 + 1)
    assert_same(values, numbered(5, 3))


def test_ragged_samples(clips):
    turned = pickle.loads(pickle.dumps(clips.transpose(0, 2, 1).astype("f8") / 2 + 1))
    for actual, clip in zip(turned, CLIPS, strict=True):
        assert_same(actual, clip.T.astype("f8") / 2 + 1)
    assert turned.shapes.tolist() == [[3, len(clip)] for clip in CLIPS]
    assert_same(clips.map(lambda one: one.mean(axis=1))[:], np.stack([c.mean(0) for c in CLIPS]))
    assert_same(clips.map(lambda one: one[:, ::2])[1], CLIPS[1][::2])
    assert_same(concatenate([clips, clips]).pad()[7], CLIPS[1])


def test_a_comparison_is_a_lazy_mask(tmp_path):
    path = write(tmp_path / "a.h5", label=[1, 0, 1, 2], kind=["a", "b", "b", "a"])
    label, kind = H5Array(path, "label"), H5Array(path, "kind")
    assert H5Sequence(x=label).subset(label == 1).rows().tolist() == [0, 2]
    assert ((kind == "b") & (label != 0))[:].tolist() == [False, False, True, False]
    with pytest.raises(ValueError, match="truth value"):
        bool(label > 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.reshape(12, 5), "cannot be reshaped"),
        (lambda a: a.map(lambda rows: rows - rows.mean(axis=0)), "another result alone"),
        (lambda a: a.map(lambda rows: rows.sum()), "Keep axis 0"),
        (lambda a: a + a.take([0, 1]), "12.*2"),
        (lambda a: a + a.reshape(12, -1), "as many axes"),
        (lambda a: concatenate([a, a.reshape(12, -1)]), "samples of one shape"),
    ],
)
def test_refusals(array, call, message):
    with pytest.raises(ValueError, match=message):
        call(array)


def test_lists_of_arrays_and_loaders_are_told_what_to_write(array, tmp_path):
    with pytest.raises(TypeError, match=r"concatenate\(\[a, b\]\)"):
        H5Array([array, array])
    with pytest.raises(TypeError, match="is a loader"):
        write_h5(tmp_path / "out.h5", {"x": H5Sequence(x=array)})


def test_concatenated_arrays_know_their_files(paths):
    both = concatenate([H5Array(paths[0]) / 2, H5Array(paths[1])])
    assert both.names(r"(\d)\.h5")[:].tolist() == ["0"] * 12 + ["1"] * 12
    _, val = H5Sequence(x=both).split(0.5, groups="file")
    assert val.rows().tolist() == list(range(12, 24))


def test_stats_and_write_h5_see_the_methods(array, tmp_path):
    shaped, expected = array.transpose(0, 2, 3, 1) / 4, VALUES.transpose(0, 2, 3, 1) / 4
    np.testing.assert_allclose(H5Sequence(x=shaped).stats().mean, expected.mean(axis=(0, 1, 2)))
    with h5py.File(write_h5(tmp_path / "out.h5", {"x": shaped})) as file:
        assert_same(file["x"][:], expected)


def test_a_function_goes_to_spawned_workers(array):
    doubled = array.map(lambda rows: rows * 2)
    with H5Sequence(x=doubled, batch_size=2, workers=2, use_multiprocessing=True) as loader:
        assert_same(np.concatenate([x for (x,) in loader.ordered()]), VALUES * 2)


def test_symbols_for_each_molecule_are_padded_and_encoded(tmp_path):
    molecules = {"a": b"CHHHH", "b": b"OHH", "c": b"NH"}
    path = write(tmp_path / "a.h5", **{k: np.frombuffer(v, "S1") for k, v in molecules.items()})
    species = H5Array(path, "*", stack=True, ragged=True)
    assert species.pad()[1].tolist() == [b"O", b"H", b"H", b"", b""]
    assert species.encode().pad(value=-1)[2].tolist() == [2, 1, -1, -1, -1]
    assert species.pad().encode(["", "H", "C", "N", "O"])[1].tolist() == [4, 1, 1, 0, 0]


@pytest.mark.parametrize("ragged", [False, True])
def test_what_a_function_keeps_is_never_written_to(tmp_path, ragged):
    kept = np.ones((8, 3), "f4")
    path = write(tmp_path / "a.h5", a=numbered(3), b=numbered(2 if ragged else 3))
    source = H5Array(path, "*", stack=True, ragged=ragged)
    ones = source.map(lambda rows: kept[: len(rows), : rows.shape[1]])
    for _ in range(3):
        assert (ones * 2)[0].tolist() == [2, 2, 2]
        ones[0][:] = 7
    assert (kept == 1).all()


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="it came with NumPy 2")
@pytest.mark.parametrize("stored", [h5py.string_dtype(), h5py.string_dtype(length=8), "i4"])
def test_a_cast_to_numpys_strings_of_any_length(tmp_path, stored):
    texts = ["12", "3", "12"] if stored == "i4" else ["é", "abc", "é"]
    values = np.array(texts).astype("i4") if stored == "i4" else [t.encode() for t in texts]
    text = H5Array(write(tmp_path / "a.h5", x=np.array(values, stored))).astype("T")
    assert text.dtype == text[:].dtype == np.dtype("T")
    assert text[:].tolist() == text.map(lambda rows: rows)[:].tolist() == texts
    assert (text == texts[0])[:].tolist() == [True, False, True]
    assert text.encode().classes.tolist() == sorted(set(texts))
    assert text.lookup({texts[0]: 1, texts[1]: 2})[:].tolist() == [1, 2, 1]

    class Lengths(H5Sequence):
        def preprocess(self, batch, rng, training):
            assert batch[0].dtype == object  # as all text comes
            return (np.array([len(word) for word in batch[0]]),)

    assert Lengths(x=text, shuffle=False)[0][0].tolist() == list(map(len, texts))
