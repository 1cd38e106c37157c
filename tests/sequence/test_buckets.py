"""Padded and bucketed samples, and predictions into a file, with a real `fit`."""

import keras
import numpy as np
import pytest
from helpers import assert_same, numbered, write
from models import assert_same_weights, classifier, every_worker

from keras_h5seq import H5Array, H5Sequence, predict_to_h5, write_h5

RNG = np.random.default_rng(0)
LENGTHS = RNG.permutation([3] * 70 + [*range(4, 30)])
CLIPS = [RNG.normal(size=(length, 2)).astype("f4") for length in LENGTHS]
Y = np.arange(len(CLIPS)) % 3
PADDED = keras.utils.pad_sequences(CLIPS, dtype="float32", padding="post")


@pytest.fixture
def clips(tmp_path):
    return H5Array(write_h5(tmp_path / "a.h5", {"x": CLIPS})).pad()


def pooled():
    keras.utils.set_random_seed(1)
    layers = keras.layers
    steps = [layers.Masking(), layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((None, 2)), *steps])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def numbered_loader(clips, **options):
    return H5Sequence(x=(clips, clips.mask()), y=np.arange(len(CLIPS)), batch_size=8, **options)


def served(view):
    """The rows of each batch of the next epoch, whose values are checked on the way."""
    batches = []
    for epoch in view.epochs(1):
        for (x, mask), rows in epoch:
            assert_same(x, PADDED[rows, : x.shape[1]])
            assert mask.sum(axis=1).tolist() == LENGTHS[rows].tolist()
            batches.append(tuple(rows))
    return batches


@every_worker
def test_each_row_once_an_epoch_among_new_neighbours(clips, workers):
    with numbered_loader(clips, **workers).bucket(8) as view:
        first, second = served(view), served(view)
        widths = {x.shape[1] for (x, _), _ in view}
    assert sorted(sum(first, ())) == sorted(sum(second, ())) == list(range(len(CLIPS)))
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 3
    assert 1 < len(widths) <= 8


def test_buckets_compose_with_the_other_views(clips):
    loader = numbered_loader(clips)
    for train, val in (loader.bucket().split(0.25), [v.bucket() for v in loader.split(0.25)]):
        assert sorted(sum(served(train), ())) == list(range(72))
        assert sum(served(val), ()) == tuple(range(72, 96))
    assert sorted(sum(served(loader.bucket().subset([5, 1, 9])), ())) == [1, 5, 9]
    one, other = (served(loader.bucket(2).shard(index, 2)) for index in range(2))
    assert list(map(len, one)) == list(map(len, other))
    assert not set(sum(one, ())) & set(sum(other, ()))
    assert set(sum(served(loader.bucket().resample(Y == 0)), ())) <= set(range(0, 96, 3))
    chain, whole = numbered_loader(clips, steps_per_epoch=5).bucket(), served(loader.bucket())
    assert served(chain) + served(chain) == whole[:10]


def test_a_bucketed_loader_resumes(clips):
    view, resumed = numbered_loader(clips).bucket(), numbered_loader(clips).bucket()
    batches = iter(view)
    next(batches), next(batches)
    resumed.set_state(view.get_state())
    assert served(resumed) == [tuple(rows) for _, rows in batches]


@pytest.mark.keras
def test_padding_trains_as_padded_arrays_do(clips):
    ours, theirs = pooled(), pooled()
    loader = H5Sequence(x=clips, y=Y, batch_size=16, shuffle=False)
    ours.fit(loader, epochs=2, shuffle=False, verbose=0)
    theirs.fit(PADDED, Y, batch_size=16, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(ours, theirs)


@pytest.mark.keras
def test_buckets_train_though_the_first_batches_agree_and_predict_in_order(clips):
    views = (H5Sequence(x=clips, y=Y, batch_size=8, seed=seed).bucket(8) for seed in range(99))
    view, model = next(v for v in views if v[0][0].shape == v[1][0].shape), pooled()
    assert np.isfinite(model.fit(view, epochs=2, verbose=0).history["loss"]).all()
    expected = model.predict(PADDED, verbose=0)
    np.testing.assert_allclose(model.predict(view, verbose=0), expected, atol=1e-5)


@pytest.mark.keras
@every_worker
def test_predictions_are_those_of_predict(tmp_path, workers):
    x, model = numbered(70, 4) / 200, classifier()
    with H5Sequence(write(tmp_path / "a.h5", x=x), drop_remainder=True, **workers) as loader:
        stored = predict_to_h5(model, loader, tmp_path / "out.h5", compression="gzip")
        assert_same(stored[:], model.predict(loader, verbose=0))
        with pytest.raises(FileExistsError, match="overwrite=True"):
            predict_to_h5(model, loader, tmp_path / "out.h5")


@pytest.mark.keras
@pytest.mark.parametrize("nest", [list, lambda parts: dict(zip("ba", parts, strict=True))])
def test_several_outputs_keep_their_structure(tmp_path, nest):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, nest([keras.layers.Dense(n)(inputs) for n in (2, 5)]))
    loader = H5Sequence(x=numbered(50, 4))
    stored, expected = predict_to_h5(model, loader, tmp_path / "a.h5"), model.predict(loader, 32, 0)
    assert type(stored) is type(expected)
    for key in expected if isinstance(expected, dict) else range(2):
        assert_same(stored[key][:], expected[key])


@pytest.mark.keras
def test_a_failed_prediction_leaves_no_file(tmp_path):
    class Failing(H5Sequence):
        def preprocess(self, batch, rng, training):
            return batch if len(batch[0]) == 32 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        predict_to_h5(classifier(), Failing(x=numbered(70, 4)), tmp_path / "out.h5")
    assert not list(tmp_path.iterdir())


def after_padding(clips, name):
    """A view over padded clips, and what it does to one clip."""
    return {
        "map": (clips.map(np.tanh), np.tanh),
        "reshape": (clips.reshape(*clips.shape, 1), lambda clip: clip[..., None]),
        "norm": (clips.map(lambda batch: np.abs(batch).sum(-1)), lambda clip: np.abs(clip).sum(-1)),
        "scaled by row": (
            clips.map(lambda batch, by: batch * by[:, None, None], 0 * Y + 2),
            lambda clip: 2 * clip,
        ),
    }[name]


@pytest.mark.parametrize("name", ["map", "reshape", "norm", "scaled by row"])
def test_padding_is_followed_through_a_function(clips, name):
    view, of_clip = after_padding(clips, name)
    values = np.concatenate([of_clip(clip) for clip in CLIPS])
    stats = H5Sequence(x=view).stats(axis=None)
    assert (stats.mean, stats.variance) == pytest.approx((values.mean(), values.var()), 1e-4)
    assert_same(view.mask()[:], clips.mask()[:])
    for x, y in [(clips, view), (view, clips)]:
        loader = H5Sequence(x=x, y=y, batch_size=8).bucket(3)
        lengths = {(x.shape[1], y.shape[1]) for x, y in loader}
        assert len(lengths) > 1
        assert all(x_length == y_length for x_length, y_length in lengths)
    for row, sample in zip(loader.rows(0), loader[0][0], strict=True):
        np.testing.assert_allclose(sample[: LENGTHS[row]], of_clip(CLIPS[row]))


@pytest.mark.parametrize(
    "hide",
    [
        lambda clips: clips.map(lambda batch: batch[:, ::-1]),
        lambda clips: clips.reshape(len(clips), -1),
    ],
    ids=["flip", "flatten"],
)
def test_padding_that_cannot_be_followed_is_refused(clips, hide):
    hidden = hide(clips)
    with pytest.raises(ValueError, match="holds padding.*Call pad\\(\\) last"):
        H5Sequence(x=hidden).stats()
    with pytest.raises(ValueError, match="cannot follow that of `y`"):
        H5Sequence(x=clips, y=hidden).bucket()
    stats = H5Sequence(x=hidden).stats(axis=None, preprocessed=True)
    assert stats.mean == pytest.approx(PADDED.mean(), 1e-4)


def test_a_function_that_sums_the_padding_away_is_no_obstacle(clips):
    sums = clips.map(lambda batch: batch.sum(axis=1))
    np.testing.assert_allclose(H5Sequence(x=sums).stats().mean, PADDED.sum(1).mean(0), 1e-4)
    loader = H5Sequence(x=(clips, clips.mask()), y=sums).bucket(3)
    np.testing.assert_allclose(loader[0][1], PADDED[loader.rows(0)].sum(1), 1e-4)
