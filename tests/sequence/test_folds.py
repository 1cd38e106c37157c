import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_h5seq import H5Sequence

Y = np.repeat([0, 1, 2], [60, 30, 30])


def loader_of(y=Y, **options):
    return H5Sequence(x=np.arange(len(y)), y=y, **options)


@given(
    count=st.integers(2, 6),
    shuffle=st.booleans(),
    stratify=st.sampled_from([False, True, Y[::-1]]),
    groups=st.sampled_from([None, np.arange(120) % 20]),
)
def test_each_row_is_held_out_once(count, shuffle, stratify, groups):
    is_by_position = not shuffle and stratify is False and groups is None
    loader = H5Sequence(x=np.arange(120)) if is_by_position else loader_of()
    pairs = loader.folds(count, shuffle=shuffle, stratify=stratify, groups=groups)
    held = [val.rows() for _, val in pairs]
    assert len(pairs) == count
    assert sorted(np.concatenate(held)) == list(range(120))
    for (train, val), rows in zip(pairs, held, strict=True):
        assert sorted([*train.rows(), *rows]) == list(range(120))
        assert np.concatenate([batch[0] for batch in val]).tolist() == rows.tolist()
        if groups is not None:
            assert not set(groups[rows]) & set(groups[train.rows()])
        elif stratify is not False:
            labels = Y if stratify is True else stratify
            assert np.abs(np.bincount(labels[rows]) - np.bincount(Y) / count).max() < 1


def test_labels_with_spare_axes_are_a_column():
    loader = loader_of(Y.reshape(-1, 1, 1, 1))
    assert loader.class_weight() == pytest.approx({0: 2 / 3, 1: 4 / 3, 2: 4 / 3})
    assert np.bincount(Y[loader.split(0.1, stratify=True)[1].rows()]).tolist() == [6, 3, 3]


@pytest.mark.parametrize("index", [0, 1])
def test_a_shard_draws_classes_alike(index):
    view = loader_of(steps_per_epoch=200).shard(index, 2).resample("balanced")
    shares = np.bincount(np.concatenate([y for _, y in view])) / (200 * 32)
    np.testing.assert_allclose(shares, 1 / 3, atol=0.03)


def test_a_hundred_thousand_classes_in_groups():
    rows = np.arange(500_000)
    train, val = loader_of(rows % 100_000).split(0.2, stratify=True, groups=rows // 4)
    assert val.num_samples == pytest.approx(100_000, rel=0.02)
    assert not np.isin(val.rows() // 4, train.rows() // 4).any()


def test_absurd_arguments_get_clear_errors():
    with pytest.raises(ValueError, match="`batch_size` must be at most"):
        loader_of(batch_size=10**30)
    with pytest.raises(ValueError, match="`groups` needs a value for each row, but row 119"):
        loader_of().split(0.5, groups=["a"] * 119 + [None])
    with pytest.raises(ValueError, match="needs .* of memory"):
        H5Sequence(x=np.broadcast_to(0, 10**12)).split(0.5, shuffle=True)


def test_another_librarys_lazy_array_is_loaded_only_if_it_fits(limit):
    class Lazy:
        shape, dtype = (10**6, 300), np.dtype("u1")

        def __array__(self, dtype=None, copy=None):
            return np.broadcast_to(np.uint8(0), self.shape)

    limit(free_memory=4 * 10**8)
    assert len(H5Sequence(Lazy()).rows()) == 10**6
    limit(free_memory=10**8)
    with pytest.raises(ValueError, match="needs 300.0 MB of memory"):
        H5Sequence(x=Lazy())
