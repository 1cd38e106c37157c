"""`mix`, and what describes the rows that are drawn."""

import numpy as np
import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st

from keras_h5seq import H5Sequence, check

BY = np.repeat([0, 1], [30, 170])


def mixed(shares=None, **options):
    loader = H5Sequence(x=np.arange(200), y=BY, batch_size=20, **options)
    return loader.mix(BY, shares or {0: 0.8, 1: 0.2})


def drawn(view, epochs=1):
    return [batch[0].tolist() for batches in view.epochs(epochs) for batch in batches]


@given(
    sizes=st.lists(st.integers(1, 40), min_size=2, max_size=6),
    runs=st.integers(1, 9),
    together=st.integers(1, 3),
    data=st.data(),
)
def test_batches_hold_each_share_and_rows_take_turns(sizes, runs, together, data):
    by = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    shares = np.array([data.draw(st.sampled_from([1, 2, 7, 0.37])) for _ in sizes])
    loader = H5Sequence(x=np.arange(len(by)), batch_size=runs * together)
    view = loader.mix(by, dict(enumerate(shares)), together=together)
    batches = np.array(drawn(view, 3))
    assert len(batches) == 3 * len(loader)
    for batch in by[batches]:
        wanted = len(batch) * shares / shares.sum()
        assert (abs(np.bincount(batch, minlength=len(sizes)) - wanted) <= together).all()
        assert not np.ptp(batch.reshape(-1, together), axis=1).any()
    for label, size in enumerate(sizes):
        rows = batches[by[batches] == label]
        for start in range(0, len(rows), size):
            assert len(set(turn := rows[start : start + size])) == len(turn)


def test_p_by_k_batches_have_other_classes_each_time():
    classes = np.arange(400) % 50
    batches = classes[drawn(H5Sequence(x=np.arange(400)).mix(classes, together=4), 2)]
    assert all(np.unique(b, return_counts=True)[1].tolist() == [4] * 8 for b in batches)
    assert len({frozenset(batch) for batch in batches}) == len(batches)


@pytest.mark.parametrize("use_multiprocessing", [False, True])
def test_workers_give_the_same_batches(use_multiprocessing):
    with mixed(workers=2, use_multiprocessing=use_multiprocessing) as view:
        assert drawn(view, 2) == drawn(mixed(), 2)


def test_shards_draw_other_rows_in_the_same_shares():
    one, other = (np.array(drawn(mixed().shard(n, 2))) for n in range(2))
    assert one.shape == other.shape == (5, 20)
    assert (BY[one].sum(axis=1) == 4).all()
    assert not set(one[one >= 30]) & set(other[other >= 30])


def test_resuming():
    view, resumed = mixed(), mixed()
    for batches in view.epochs(1):
        for _ in range(3):
            next(batches)
        resumed.set_state(view.get_state())
        break
    assert drawn(resumed, 2) == drawn(mixed(), 2)[3:]
    with pytest.raises(ValueError, match="strict=False"):
        mixed("balanced").set_state(resumed.get_state())


@pytest.mark.keras
def test_fit_is_mixed_and_predict_gets_each_row_once():
    import keras

    model = keras.Sequential([keras.Input(()), keras.layers.Identity()])
    model.compile("sgd", lambda y, _: keras.ops.cast(y, "float32"))
    assert model.predict(mixed(), verbose=0).tolist() == list(range(200))
    assert model.evaluate(mixed(), verbose=0) == pytest.approx(0.85)


def test_mixing_by_file(tmp_path):
    write(tmp_path / "real.h5", x=np.ones(9))
    write(tmp_path / "simulated.h5", x=np.zeros(91))
    view = H5Sequence(tmp_path, "x", batch_size=10).mix("file", {"real.h5": 3, "simulated.h5": 7})
    assert np.sum(drawn(view), axis=1).tolist() == [3] * 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.mix(BY, {0: 1}), "It lacks 1"),
        (lambda a: a.mix(BY, {0: -1, 1: 1}), "not negative"),
        (lambda a: a.mix(BY[1:]), "200"),
        (lambda a: a.mix(BY, together=3), "together"),
        (lambda a: a.mix(BY).split(0.5), "cannot follow"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(H5Sequence(x=np.arange(200), batch_size=20))


@pytest.mark.parametrize("balance", [lambda a, y: a.resample("balanced"), lambda a, y: a.mix(y)])
def test_class_weight_and_check_describe_what_is_drawn(balance):
    y = np.repeat([0, 1], [950, 50])
    loader = H5Sequence(x=np.random.default_rng(0).normal(size=(1000, 3)), y=y)
    assert balance(loader, y).class_weight() == pytest.approx({0: 1, 1: 1})
    assert check(loader).problems
    assert not check(balance(loader, y)).problems
    assert mixed().class_weight() == pytest.approx({0: 0.5 / 0.8, 1: 0.5 / 0.2})
