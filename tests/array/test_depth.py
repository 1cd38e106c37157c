"""Long chains of methods work up to a stated depth, and are refused beyond it."""

import pickle

import cloudpickle
import numpy as np
import pytest
from helpers import assert_same, numbered, write

from keras_h5seq import H5Array, H5Sequence, concatenate

VALUES = numbered(20, 3)
MOST_STEPS = 200
STEPS = {
    "operator": lambda array: array * 1,
    "map": lambda array: array.map(np.positive),
    "take": lambda array: array.take(np.arange(len(array))),
    "concatenate": lambda array: concatenate([array]),
    "transpose": lambda array: array.transpose(0, 1),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_the_longest_chain_works_and_one_step_more_is_refused(tmp_path, step):
    array = H5Array(write(tmp_path / "a.h5", x=VALUES))
    for _ in range(MOST_STEPS - 1):
        array = step(array)
    longest = array.windows(1, steps=0)
    assert_same(pickle.loads(cloudpickle.dumps(longest))[:], VALUES)
    in_process = step is STEPS["concatenate"]  # whose pickle is the deepest
    with H5Sequence(x=longest, shuffle=False, use_multiprocessing=in_process) as loader:
        train, _ = loader.split(0.25)
        assert_same(next(iter(train))[0], VALUES[:15])
        train.get_state()
    with pytest.raises(ValueError, match=f"a.h5.* more than {MOST_STEPS} .* map"):
        step(longest)


def test_an_array_that_is_used_twice_at_every_step_is_refused_early(tmp_path):
    def double_often(array):
        for _ in range(60):
            array = array + array

    with pytest.raises(ValueError, match="a.h5.* would take more than 10,000 reads.* map"):
        double_often(H5Array(write(tmp_path / "a.h5", x=VALUES)))
