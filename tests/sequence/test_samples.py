"""Arguments as for `fit`; and splits, weights and predictions that follow their samples."""

import hashlib
import shutil

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import assert_same, numbered, write
from models import Recorder, classifier

from keras_h5seq import H5Array, H5Sequence, concatenate, predict_to_h5, write_h5
from keras_h5seq.testing import assert_loader_contract, assert_matches_arrays

X = numbered(60, 4)
Y = np.arange(60) % 3
WEIGHTS = np.linspace(1, 2, 60)
IDS = np.arange(60) // 2


@pytest.fixture
def path(tmp_path):
    return write_h5(
        tmp_path / "a.h5", {"x": X, "y": Y, "id": [f"é{number}" for number in range(60)]}
    )


def test_arrays_come_first_as_in_fit(path):
    with h5py.File(path) as file:
        for x in (
            H5Array(path, "x"),
            file["x"],
            X,
            X.tolist(),
            pd.DataFrame(X),
            scipy.sparse.csr_matrix(X),
        ):
            assert_matches_arrays(H5Sequence(x, Y), X, Y)
    assert_matches_arrays(H5Sequence(X), X)
    assert_matches_arrays(H5Sequence(X, y=Y), X, Y)
    assert_matches_arrays(H5Sequence([X, H5Array(path, "y")], {"a": Y}), [X, Y], {"a": Y})
    assert_matches_arrays(H5Sequence({"a": X}, Y.tolist()), {"a": X}, Y)
    for loader in (H5Sequence(X, Y, WEIGHTS), H5Sequence(X, Y, sample_weight=WEIGHTS)):
        assert_same(loader[0][2], WEIGHTS[loader.rows(0)].astype("f4"))
    with pytest.raises(TypeError, match="there are four"):
        H5Sequence(X, Y, WEIGHTS, WEIGHTS)


def test_a_column_of_text_is_paths_only_beside_names(path):
    paths = pd.Series([str(path)])
    assert_matches_arrays(H5Sequence(paths, "x", Y), X, Y)
    assert H5Sequence(paths, [1]).num_samples == 1


def test_stats_past_nan():
    rng = np.random.default_rng(0)
    x = rng.normal(1e6, 2, (300, 5, 3))
    x[rng.random(x.shape) < 0.3] = np.nan
    x[..., 2] = np.nan
    stats = H5Sequence(x).stats(skipna=True)
    frame = pd.DataFrame(x.reshape(-1, 3))
    np.testing.assert_allclose(stats.mean, frame.mean())
    np.testing.assert_allclose(stats.std, frame.std(ddof=0))
    np.testing.assert_array_equal([stats.min, stats.max], [frame.min(), frame.max()])
    assert np.isnan(H5Sequence(x).stats().mean).all()


def held_out(pair):
    return pair[1].rows().tolist()


def test_a_split_has_a_seed_of_its_own():
    expected = H5Sequence(X, seed=5)
    loader = H5Sequence(X, seed=1)
    for options in ({}, {"shuffle": True}):
        pair = loader.split(0.2, seed=5, **options)
        assert held_out(pair) == held_out(expected.split(0.2, shuffle=True))
        assert pair[0].seed == 1
    folds = map(held_out, loader.folds(3, seed=5))
    assert list(folds) == list(map(held_out, expected.folds(3, shuffle=True)))
    assert held_out(loader.split(0.2, shuffle=False, seed=5)) == list(range(48, 60))


def stable_ids(ids, **options):
    loader = H5Sequence(np.zeros(len(ids)), seed=len(ids))
    train, validation = loader.split(0.2, groups=ids, stable=True, **options)
    assert train.num_samples + validation.num_samples == len(ids)
    return {int(float(each)) for each in np.asarray(ids)[validation.rows()]}


def test_a_stable_split_keeps_each_group_on_its_side():
    ids = np.arange(3000) // 3
    held = stable_ids(ids)
    scores = [hashlib.blake2b(b"0:%d" % each, digest_size=6).hexdigest() for each in range(1000)]
    assert held == {each for each, score in enumerate(scores) if int(score, 16) < 0.2 * 2**48}
    assert 170 < len(held) < 230
    changed = np.random.default_rng(0).permutation(np.arange(300, 3300) // 3)
    assert {each for each in stable_ids(changed) if each < 1000} == {e for e in held if e >= 100}
    for dtype in ("f4", "u2", "S", "U", object):
        assert stable_ids(ids.astype(dtype)) == held
    assert stable_ids(ids, seed=1) != held


def test_stable_folds_keep_each_group_in_its_fold():
    ids = np.arange(500)
    fewer = H5Sequence(ids[:400]).folds(4, groups=ids[:400], stable=True)
    more = H5Sequence(ids).folds(4, groups=ids, stable=True)
    assert sorted(np.concatenate(list(map(held_out, more)))) == ids.tolist()
    for one, other in zip(fewer, more, strict=True):
        assert held_out(one) == [row for row in held_out(other) if row < 400]


@pytest.mark.parametrize("groups", ["file", "dataset"])
def test_a_stable_split_of_files_goes_by_their_names(tmp_path, groups):
    def held_files(folder):
        return set(H5Sequence(folder, "x", "x").split(0.3, groups=groups, stable=True)[1].targets())

    (tmp_path / "first").mkdir()
    for number in range(20):
        write(tmp_path / "first" / f"{number}.h5", x=[number] * 2)
    moved = shutil.copytree(tmp_path / "first", tmp_path / "moved")
    (moved / "0.h5").unlink()
    assert held_files(moved) == held_files(tmp_path / "first") - {0}


def test_a_stable_split_keeps_copies_together(path):
    x = H5Array(path, "x")
    train, validation = H5Sequence(concatenate([x, -x])).split(
        0.2, groups=np.arange(120), stable=True
    )
    assert not set(train.rows() % 60) & set(validation.rows() % 60)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs `groups`"),
        ({"groups": IDS, "stratify": True}, "cannot be combined with `stratify`"),
        ({"groups": IDS * 0}, "one side without any"),
    ],
)
def test_what_a_stable_split_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        H5Sequence(X, Y).split(0.2, stable=True, **options)


def test_split_takes_the_groups_that_windows_took(tmp_path):
    patients = np.repeat([7, 3, 9, 4, 5], [10, 14, 9, 12, 15])
    windows = H5Array(write(tmp_path / "a.h5", x=patients)).windows(4, groups=patients)
    loader = H5Sequence(windows * 1, windows[:, 0]).subset(slice(2, None))
    by_step = loader.split(0.4, shuffle=True, groups=patients)
    assert held_out(by_step) == held_out(loader.split(0.4, shuffle=True, groups=loader.targets()))
    with pytest.raises(ValueError, match="one value for each row"):
        loader.split(0.4, groups=patients[1:])


def test_subset_and_take_accept_what_where_returns(path):
    x = H5Array(path, "x")
    where = np.where(H5Array(path, "y") == 1)
    assert_same(x.take(where)[:], X[Y == 1])
    assert_matches_arrays(H5Sequence(x).subset(where), X[Y == 1])


MASKS = np.random.default_rng(0).choice(3, (20, 4, 5), p=[0.8, 0.15, 0.05])


def balanced(labels, weights=None):
    counts = np.bincount(np.ravel(labels), weights)
    return pytest.approx(dict(enumerate(counts.sum() / (len(counts) * counts))))


@pytest.mark.parametrize("masks", [MASKS, MASKS[..., None] * 1.0, np.eye(3)[MASKS]])
def test_class_weight_counts_pixels(masks):
    loader = H5Sequence(MASKS, masks)
    assert loader.class_weight() == balanced(MASKS)
    chances = np.arange(20.0)
    assert loader.resample(chances).class_weight() == balanced(MASKS, chances.repeat(20))


def test_class_weight_leaves_out_padding_and_refuses_what_is_no_mask(tmp_path):
    masks = [mask[: 1 + number % 4] for number, mask in enumerate(MASKS)]
    padded = H5Array(write_h5(tmp_path / "a.h5", {"y": masks})).pad()
    assert H5Sequence(padded, padded).class_weight() == balanced(np.concatenate(masks))
    with pytest.raises(ValueError, match="a class for each pixel"):
        H5Sequence(MASKS, MASKS / 7).class_weight()


class WithNegatives(H5Sequence):
    def preprocess(self, batch, rng, training):
        x, y = batch
        if training:
            return np.concatenate([x, x + 60]), np.concatenate([y, 0 * y])
        return x, y


@pytest.mark.keras
def test_preprocess_may_add_rows_in_training():
    rows = np.arange(60, dtype="f4")[:, None]
    loader = WithNegatives(rows, rows, batch_size=8)
    assert_loader_contract(loader)
    model = Recorder(120)
    model.record(loader, validation_data=loader.ordered(training=True))
    np.testing.assert_array_equal(model.epochs[0], np.ones(120))
    assert len(model.predict(loader, verbose=0)) == 60
    with pytest.raises(ValueError, match="would not line up"):
        model.predict(loader.ordered(training=True), verbose=0)


@pytest.mark.parametrize(
    ("grow", "is_training"),
    [(lambda x, y: (x.repeat(2, 0), y), True), (lambda x, y: (x.repeat(2, 0), y.repeat(2)), False)],
)
def test_rows_are_added_only_to_all_parts_and_only_in_training(grow, is_training):
    loader = H5Sequence(X, Y)
    loader.preprocess = lambda batch, rng, training: grow(*batch)
    with pytest.raises(ValueError, match="must keep the row count.*if training"):
        loader.ordered(training=is_training)[0]


@pytest.mark.keras
def test_predictions_keep_their_ids_and_labels(path, tmp_path):
    _, view = H5Sequence(path, "x", "y", batch_size=7).split(0.3, seed=1)
    rows = view.rows()
    model = classifier()
    keep = {"id": "id", "meta/label": H5Array(path, "y") + 1, "text": [f"t{n}" for n in range(60)]}
    predicted = predict_to_h5(model, view, tmp_path / "out.h5", keep=keep)
    expected = keras.ops.convert_to_numpy(model(X[rows]))
    np.testing.assert_allclose(predicted[:], expected, atol=1e-6)
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["id"].asstr()[:].tolist() == [f"é{row}" for row in rows]
        assert file["text"].asstr()[:].tolist() == [f"t{row}" for row in rows]
        assert_same(file["meta/label"][:], Y[rows] + 1)


@pytest.mark.keras
def test_what_cannot_be_kept_is_refused_before_anything_is_written(path, tmp_path):
    view = H5Sequence(X).subset(slice(10))
    out = tmp_path / "out.h5"
    for keep, message in [
        ({"id": IDS[:10]}, "same number of rows"),
        ({"predictions": IDS}, "name"),
    ]:
        with pytest.raises(ValueError, match=message):
            predict_to_h5(classifier(), view, out, keep=keep)
    assert not out.exists()
    with pytest.raises(ValueError, match="one of the sources"):
        predict_to_h5(classifier(), view, path, keep={"y": H5Array(path, "y")}, overwrite=True)
