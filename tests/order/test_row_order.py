import pickle

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from keras_h5seq.order.members import pick
from keras_h5seq.order.resuming import recut
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.order.span import Position, Share, Span


def epoch_of(row_order, epoch=0):
    return np.concatenate([row_order.rows(epoch, index) for index in range(len(row_order))])


@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 5), st.integers(0, 3))
def test_an_epoch_holds_each_row_once(size, batch_size, block_size, epoch):
    rows = epoch_of(RowOrder(range(size), batch_size, block_size=block_size), epoch)
    assert sorted(rows) == list(range(size))


def test_unshuffled_batches_are_slices():
    row_order = RowOrder(range(10), 4, shuffle=False)
    assert [row_order.rows(3, index).tolist() for index in range(3)] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [8, 9],
    ]
    assert len(row_order.replace(drop_remainder=True)) == 2


def test_seed_and_epoch_are_mixed_not_added():
    orders = {
        tuple(epoch_of(RowOrder(range(50), 8, seed=s), e)) for s in range(4) for e in range(4)
    }
    assert len(orders) == 16


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 9))
def test_in_a_chain_no_row_returns_before_all_were_seen(size, batch_size, steps):
    row_order = RowOrder(range(size), batch_size, steps=steps)
    chain = np.concatenate([epoch_of(row_order, epoch) for epoch in range(8)])
    assert len(chain) == 8 * steps * batch_size
    for start in range(0, len(chain), size):
        one_pass = chain[start : start + size]
        assert len(set(one_pass)) == len(one_pass)


@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 5), st.none() | st.integers(1, 9))
def test_shards_step_as_one_loader_with_a_larger_batch(size, batch_size, count, steps):
    assume(size >= count)
    whole = RowOrder(range(size), batch_size * count, steps=steps)
    shards = [whole.replace(batch_size=batch_size, shards=((k, count),)) for k in range(count)]
    assert len({(len(shard), shard.num_samples) for shard in shards}) == 1
    together = [shard.rows(2, index) for index in range(len(shards[0])) for shard in shards]
    kept = None if steps else size - size % count
    assert np.array_equal(np.concatenate(together), epoch_of(whole, 2)[:kept])
    assert np.concatenate([epoch_of(s.ordered()) for s in shards]).tolist() == list(range(size))


@given(
    size=st.integers(6, 200),
    batch_size=st.integers(1, 9),
    shards=st.sampled_from([(), ((1, 2),), ((1, 2), (2, 3))]),
    steps=st.none() | st.integers(1, 60),
    shuffle=st.booleans(),
    first=st.integers(0, 3),
)
def test_batches_found_together_are_those_found_singly(
    size, batch_size, shards, steps, shuffle, first
):
    training = RowOrder(range(size), batch_size, shuffle=shuffle, steps=steps, shards=shards)
    for row_order in (training, training.ordered()):
        indices = range(min(first, len(row_order) - 1), len(row_order))
        together = [rows.tolist() for rows in row_order.rows_of_batches(2, indices)]
        assert together == [row_order.rows(2, index).tolist() for index in indices]


def test_a_shard_of_a_shard_stays_inside_it():
    parent = RowOrder(range(103), 4, shards=((1, 2),))
    children = [epoch_of(parent.replace(shards=((1, 2), (k, 3)))) for k in range(3)]
    assert sorted(np.concatenate(children)) == sorted(epoch_of(parent))


def test_draws_follow_the_weights():
    row_order = RowOrder(range(10, 14), 1000, steps=40).resampled(np.array([0.0, 1, 3, 0]))
    counts = np.bincount(epoch_of(row_order), minlength=14)[10:] / 40_000
    np.testing.assert_allclose(counts, [0, 0.25, 0.75, 0], rtol=0.03)


@given(st.slices(20), st.slices(20), st.booleans())
def test_picking_composes_as_slices_do(first, second, as_array):
    members = np.arange(20)[first] if as_array else range(20)[first]
    assert list(pick(members, range(len(members))[second])) == list(range(20))[first][second]


def test_a_used_row_order_pickles_without_its_permutation():
    row_order = RowOrder(range(10**6), 32)
    rows = row_order.rows(0, 5)
    assert len(pickle.dumps(row_order)) < 1000
    assert np.array_equal(pickle.loads(pickle.dumps(row_order)).rows(0, 5), rows)


@pytest.mark.parametrize(("count", "devices"), [(2, 1), (4, 1), (1, 2)])
def test_the_rest_of_an_epoch_is_cut_anew_for_the_processes_of_fit(count, devices):
    row_order = RowOrder(range(100), batch_size=6)
    order, per_epoch = (
        np.concatenate([row_order.rows(0, n) for n in range(len(row_order))]),
        16 // count,
    )
    shares = [Share(index, count, devices) for index in range(count)]
    row_order, start = recut(row_order, Position(0), 21, 0, shares[0], per_epoch)
    spans = [
        Span(row_order, start, per_epoch - start.batches // count, per_epoch, s) for s in shares
    ]
    batches = [row_order.rows(*span.place(n)) for n in range(spans[0].length) for span in spans]
    assert {len(each) for each in batches} == {6}
    assert (
        np.concatenate(batches).tolist() == order[21 : 21 + 79 // (6 * count) * 6 * count].tolist()
    )
