import itertools
import pickle

import h5py
import numpy as np
import pytest
from helpers import THROUGH_H5PY, assert_same, numbered, shuffled, write
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from keras_h5seq import H5Array, H5Sequence, write_h5

pytestmark = pytest.mark.filterwarnings("ignore:Each shuffled row")


def volumes(path, samples, options=None, **more):
    write(path, options, **{f"scan_{k}": each for k, each in enumerate(samples)})
    is_ragged = len({each.shape for each in samples}) > 1
    return H5Array(path, "scan_*", stack=True, ragged=is_ragged, **more)


def patches_of(sample, size, stride):
    rank = len(size)
    every = sliding_window_view(sample, size, range(rank))
    every = np.moveaxis(every, range(-rank, 0), range(rank, 2 * rank))
    starts = [sorted({*range(0, n, s), n - 1}) for n, s in zip(every.shape, stride, strict=False)]
    return [every[corner] for corner in itertools.product(*starts)]


@settings(max_examples=200)
@given(
    size=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    channels=st.sampled_from([(), (2,)]),
    options=st.sampled_from([{}, {}, {"chunks": True}, {"compression": 1}, THROUGH_H5PY]),
    cache=st.sampled_from(["auto", False]),
    data=st.data(),
)
def test_patches_cover_all_and_stitch_back(tmp_path_factory, size, channels, options, cache, data):
    stride = [data.draw(st.integers(1, each)) for each in size]
    extents = st.tuples(*(st.integers(each, 9) for each in size))
    shapes = data.draw(st.lists(extents, min_size=1, max_size=3))
    samples = [numbered(*shape, *channels, start=k) for k, shape in enumerate(shapes)]
    if "compression" in options:
        options = {**options, "chunks": (*(data.draw(st.integers(1, n)) for n in size), *channels)}
    folder = tmp_path_factory.mktemp("patches")
    patches = volumes(folder / "a.h5", samples, options, cache=cache).patches(size, stride=stride)
    listed = [patches_of(each, size, stride) for each in samples]
    expected = np.concatenate(listed)
    rows = shuffled(len(expected), 20)
    assert_same(patches[rows], expected[rows])
    assert_same(pickle.loads(pickle.dumps(patches))[:], expected)
    owners = np.repeat(np.arange(len(samples)), list(map(len, listed)))
    assert patches.names(r"scan_(\d)")[:].astype(int).tolist() == owners.tolist()
    for values in (patches, expected):
        for whole, sample in zip(patches.stitch(values), samples, strict=True):
            assert_same(whole, sample)
    masks = volumes(folder / "b.h5", [-each for each in samples]).patches(size, stride=stride)
    x, y = H5Sequence(x=patches, y=masks)[0]
    assert_same(x, -y)


def test_overlaps_are_averaged_in_other_channels_and_can_be_stored(tmp_path):
    patches = volumes(tmp_path / "a.h5", [numbered(5), numbered(3)]).patches(3, stride=2)
    values = np.multiply.outer([1, 3, 7], np.ones((3, 2), "f4"))
    stored = H5Array(write_h5(tmp_path / "b.h5", {"x": patches.stitch(values)}))
    assert stored[0].tolist() == [[n, n] for n in (1, 1, 2, 3, 3)]
    assert stored[1].tolist() == [[7, 7]] * 3
    with pytest.raises(ValueError, match=r"for each patch .* of shape \(3, 3\)"):
        patches.stitch(values[:2])


def test_positions_are_never_listed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (1000, 512, 512, 512), "u1", chunks=(1, 32, 32, 32))
        dataset[-1, -1, -1, -1] = 9
    patches = H5Array(tmp_path / "a.h5").patches((64, 64, 64), stride=1)
    assert len(patches) == 1000 * 449**3
    assert patches[-1].sum() == patches[-1][-1, -1, -1] == 9
    train, val = H5Sequence(x=patches, batch_size=2, steps_per_epoch=5).split(0.2)
    assert (train.num_samples, val.num_samples) == (800 * 449**3, 200 * 449**3)
    assert train[4][0].shape == (2, 64, 64, 64)


@settings(max_examples=60)
@given(
    count=st.sampled_from([1, 5]),
    stride=st.integers(1, 3),
    folds=st.booleans(),
    shuffle=st.booleans(),
)
def test_no_value_is_on_both_sides(tmp_path_factory, count, stride, folds, shuffle):
    samples = [numbered(20 + k, 7, start=1000 * k) for k in range(count)]
    patches = volumes(tmp_path_factory.mktemp("split") / "a.h5", samples)
    loader = H5Sequence(x=(patches := patches.patches((3, 3), stride=stride)))
    shuffle &= count > 1  # which, inside one sample, is refused
    pairs = loader.folds(3, shuffle=shuffle) if folds else [loader.split(0.3, shuffle=shuffle)]
    for train, val in pairs:
        seen, held = (np.unique(patches[side.rows()]) for side in (train, val))
        assert not np.intersect1d(seen, held).size
        assert count == 1 or not np.intersect1d(seen // 1000, held // 1000).size
        assert count == 1 or train.num_samples + val.num_samples == len(patches)


def test_refusals_name_the_sample(tmp_path):
    scans = volumes(tmp_path / "a.h5", [numbered(8, 8), numbered(7, 8)])
    masks = volumes(tmp_path / "b.h5", [numbered(8, 8), numbered(6, 8)])
    assert len(scans.patches((4, 4))) == len(masks.patches((4, 4)))
    with pytest.raises(ValueError, match=r"'scan_1' in .*a.h5 has size \(7, 8\)"):
        H5Sequence(x=scans.patches((4, 4)), y=masks.patches((4, 4)))
    with pytest.raises(ValueError, match=r"'scan_1' in .*a.h5 is smaller .* pad\(\)"):
        scans.patches((8, 8))
    assert_same(scans.pad().patches((8, 8))[1], np.pad(numbered(7, 8), [(0, 1), (0, 0)]))
