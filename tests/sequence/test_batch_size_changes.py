"""In an endless chain of passes, no row loses its turn when the batch size changes."""

import json

import numpy as np
import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st

from keras_h5seq import H5Array, H5Sequence

IDS = np.arange(1000)


def chain(batch_size, view=lambda loader: loader, x=IDS):
    return view(H5Sequence(x=x, y=IDS, batch_size=batch_size, steps_per_epoch=10))


def rows_of(loader, epochs):
    return [row for batches in loader.epochs(epochs) for _, y in batches for row in y.tolist()]


def through_a_state(loader, resumed):
    resumed.set_state(json.loads(json.dumps(loader.get_state())))
    return resumed


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 2), st.booleans()), min_size=1))
def test_the_chain_goes_on_through_any_changes(changes):
    loader = chain(10)
    seen = []
    for size, epochs, by_state in changes[:5]:
        if by_state:
            loader = through_a_state(loader, chain(size))
        else:
            loader.batch_size = size
        seen += rows_of(loader, epochs)
    assert seen == rows_of(chain(30), 10)[: len(seen)]


def test_a_state_from_before_the_first_batch():
    resumed = through_a_state(chain(10), chain(20))
    assert rows_of(resumed, 2)[:200] == rows_of(chain(10), 2)


def test_setting_the_size_gives_the_rows_that_a_state_gives():
    loader = chain(20)
    rows_of(loader, 2)
    resumed = through_a_state(loader, chain(10))
    loader.batch_size = 10
    assert rows_of(loader, 2) == rows_of(resumed, 2) == rows_of(chain(20), 3)[400:]


@pytest.mark.parametrize("size", [5, 20])
def test_a_size_that_is_set_during_an_epoch_holds_from_its_end(size):
    loader = chain(10)
    seen = []
    for batches in loader.epochs(4):
        for _, y in batches:
            seen += y.tolist()
            if loader.epoch == 1:
                loader.batch_size = size
    assert seen == rows_of(chain(10), 6)[: 200 + 20 * size]


@pytest.fixture(params=["mix", "bucket"])
def uneven(request, tmp_path):
    """Makes chains whose batches depend on the batch size."""
    if request.param == "mix":
        return lambda size: chain(size, lambda loader: loader.mix(IDS % 4))
    offsets = np.append(0, np.cumsum(IDS % 4 + 1))
    flat = H5Array(write(tmp_path / "a.h5", x=np.zeros(offsets[-1])))
    return lambda size: chain(size, lambda loader: loader.bucket(4), flat.segments(offsets).pad())


@pytest.mark.parametrize("epochs", [0, 3])
@pytest.mark.parametrize("by_state", [False, True])
def test_no_row_of_a_mix_or_a_bucket_loses_its_turn(uneven, epochs, by_state):
    loader = uneven(10)
    seen = rows_of(loader, epochs)
    if by_state:
        loader = through_a_state(loader, uneven(25))
    else:
        loader.batch_size = 25
    seen += rows_of(loader, 4)
    assert set(seen) == set(IDS.tolist())


def test_a_mix_from_before_the_first_batch_under_more_processes():
    def shard(index, count):
        return chain(8, lambda loader: loader.mix(IDS % 4).shard(index, count))

    shards = [through_a_state(shard(0, 1), shard(index, 2)) for index in range(2)]
    seen = {row for loader in shards for row in rows_of(loader, 1)}
    assert seen == set(rows_of(shard(0, 1), 1))


def test_an_epoch_whose_batches_fit_had_reordered_starts_again_at_its_first_row():
    def unshuffled(size):
        return H5Sequence(x=IDS, y=IDS, batch_size=size, steps_per_epoch=10, shuffle=False)

    loader = unshuffled(10)
    rows_of(loader, 2)
    batches = iter(loader)
    next(batches)
    resumed = unshuffled(20)
    with pytest.warns(UserWarning, match="starts afresh"):
        resumed.set_state({**loader.get_state(), "permuted": 10})
    assert rows_of(resumed, 1) == list(range(200, 400))
