"""No stored value is on both sides of a split of windows or patches, however they are composed."""

import h5py
import numpy as np
import pytest
import scipy.ndimage
from helpers import numbered, write
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from keras_h5seq import H5Array, H5Sequence, concatenate
from keras_h5seq.array import regions

pytestmark = pytest.mark.filterwarnings(
    "ignore:Each shuffled row", "ignore:.* too short for a window"
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A file in which every value but those of `zeros` is different, and above 0."""
    return write(
        tmp_path_factory.mktemp("leaks") / "a.h5",
        a=numbered(60, 8, 8, start=1),
        b=numbered(24, 8, 8, start=10_000),
        one=numbered(1, 40, 40, start=20_000),
        zeros=np.zeros((51, 10, 8, 8), "f4"),
    )


def flip(values):
    return values[:, ::-1]


def smoothed(values):
    return scipy.ndimage.uniform_filter(values, (1, 3, 3))


def values_in(arrays, side):
    values = np.concatenate([array[side.rows()].ravel() for array in arrays])
    return np.unique(values[values > 0])  # 0 is padding


def shared_values(arrays, train, validation):
    return np.intersect1d(values_in(arrays, train), values_in(arrays, validation))


def composed(path, name):
    a = H5Array(path, "a")
    w = a.windows(10)
    p = a.patches((4, 4), stride=2)
    return {
        "second operand": lambda: H5Array(path, "zeros") + w,
        "second input of map": lambda: H5Array(path, "zeros").map(np.add, w),
        "windows twice": lambda: concatenate([w, w.map(flip)]),
        "opened twice": lambda: concatenate([w, H5Array(path, "/a").windows(10)]),
        "file listed twice": lambda: H5Array([path, path], "a").windows(10),
        "patches twice": lambda: concatenate([p, p.transpose(0, 2, 1)]),
        "patches of both": lambda: concatenate([a, a.map(flip)]).patches((4, 4)),
        "patches of repeated rows": lambda: a.take(np.arange(120) % 60).patches((4, 4)),
        "patches of windows": lambda: w.patches((10, 4, 4)),
        "pairs of windows": lambda: w.take(np.arange(50).reshape(25, 2)),
        "segments of windows": lambda: w.segments(np.arange(0, 51, 2)).pad(),
        "windows looked up": lambda: concatenate([np.arange(51)]).lookup(w, np.arange(51)),
        "windows stitched": lambda: H5Array(path, "zeros").patches(5).stitch(w.patches(5)),
    }[name]()


@pytest.mark.parametrize(
    ("name", "can_shuffle"),
    [
        ("second operand", False),
        ("second input of map", False),
        ("windows twice", False),
        ("opened twice", False),
        ("file listed twice", False),
        ("patches twice", True),
        ("patches of both", True),
        ("patches of repeated rows", True),
        ("patches of windows", False),
        ("pairs of windows", False),
        ("segments of windows", False),
        ("windows looked up", False),
        ("windows stitched", False),
    ],
)
def test_composed_pieces_are_kept_apart(path, name, can_shuffle):
    x = composed(path, name)
    loader = H5Sequence(x=x)
    for train, validation in [loader.split(0.2), *loader.folds(5)]:
        assert not shared_values([x], train, validation).size
        # Nothing is dropped but what shares a value with validation.
        held = values_in([x], validation)
        dropped = np.setdiff1d(np.arange(len(x)), np.append(train.rows(), validation.rows()))
        assert all(np.isin(x[row], held).any() for row in dropped)
    if can_shuffle:
        train, validation = loader.split(0.2, shuffle=True)
        assert not shared_values([x], train, validation).size
        assert train.num_samples + validation.num_samples == len(x)
    else:
        with pytest.raises(ValueError, match="would leak.*shuffle=False"):
            loader.split(0.2, shuffle=True)


def rows_of(array, data, shape):
    count = int(np.prod(shape))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    if data.draw(st.booleans()):
        return rng.integers(len(array), size=shape)
    start = data.draw(st.integers(0, len(array) - 1))
    return (start + np.arange(count)).reshape(shape) % len(array)


def windows_of(array, data):
    length = data.draw(st.integers(1, 4))
    return array.windows(
        length,
        stride=data.draw(st.integers(1, 5)),
        steps=data.draw(st.sampled_from([None, None, -1])),
        across=data.draw(st.booleans()),
        pad=data.draw(st.sampled_from([(0, 0), (2, 1)])),
    )


def patch_options(array, data):
    rank = data.draw(st.integers(1, min(3, array.ndim - 1)))
    size = [data.draw(st.integers((n + 3) // 4, n)) for n in array.shape[1 : 1 + rank]]
    stride = [data.draw(st.integers((n + 1) // 2, n + 1)) for n in size]
    return {"size": size, "stride": stride}


def patches_of(array, data):
    return array.patches(**patch_options(array, data))


def stitched(array, data):
    """The values of `array`, put together again on the patches of itself or of zeros."""
    options = patch_options(array, data)
    base = data.draw(st.sampled_from([array, concatenate([np.zeros(array.shape, "f4")])]))
    return base.patches(**options).stitch(array.patches(**options))


def changed(array, data):
    """The same values in each row, perhaps in other places."""
    axes = data.draw(st.permutations(range(1, array.ndim)))
    choices = [
        lambda: array * 1,
        lambda: array.map(flip),
        lambda: array.transpose(0, *axes),
        lambda: array.pad([n + 2 for n in array.shape[1:]]),
        lambda: array.reshape(len(array), *array.shape[:0:-1]),
        lambda: concatenate([np.zeros(array.shape, "f4")]) + array,
    ]
    return data.draw(st.sampled_from(choices))()


def doubled(array, data):
    return concatenate([array, changed(array, data)])


def taken(array, data):
    shape = data.draw(st.sampled_from([(len(array),), (len(array) // 2 + 1, 2)]))
    return array.take(rows_of(array, data, shape))


def segments_of(array, data):
    return array.segments(np.arange(0, len(array) + 1, data.draw(st.integers(1, 3)))).pad()


def chain_over(array, data):
    """A random chain of views, with windows or patches somewhere in it."""
    pieces = [windows_of, patches_of]
    others = [changed, doubled, taken, segments_of, stitched]
    steps = data.draw(st.lists(st.sampled_from(pieces + others), max_size=3))
    steps.insert(data.draw(st.integers(0, len(steps))), data.draw(st.sampled_from(pieces)))
    for step in steps:
        try:
            array = step(array, data)
        except ValueError:  # such as windows of windows, or parts of differing shapes
            assume(False)
        assume(np.prod(array.shape) < 10**6)
    assume(len(array) >= 4)
    return array


def pairs_unless_refused(loader, how):
    try:
        if how == "folds":
            return loader.folds(3)
        groups = np.arange(loader.num_samples) // 2 % 5 if how == "groups" else None
        return [loader.split(0.25, shuffle=how == "shuffled", groups=groups)]
    except ValueError as error:
        if "groups" not in str(error):  # which every refusal offers as a remedy
            raise
        return []


@settings(max_examples=400)
@given(
    keys=st.sampled_from(["b", ["b", "b"], ["a", "b"], "one"]),
    how=st.sampled_from(["plain", "shuffled", "groups", "folds"]),
    is_long=st.booleans(),
    data=st.data(),
)
def test_random_chains_are_kept_apart_or_refused(path, keys, how, is_long, data):
    x = chain_over(H5Array(path, keys), data)
    loader = H5Sequence(x=x)
    with pytest.MonkeyPatch.context() as patch:
        if is_long:
            patch.setattr(regions, "MOST_LISTED_ROWS", 0)
        pairs = pairs_unless_refused(loader, how)
    for train, validation in pairs:
        assert not shared_values([x], train, validation).size


def over_one_sample(array, data):
    """Patches of a single sample, perhaps with its values or its patches in other places."""
    side = array.shape[1]
    choices = [
        lambda: array,
        lambda: array.map(np.positive),
        lambda: array.reshape(1, side, side, 1),
        lambda: array.map(flip),
        lambda: array.map(lambda values: np.roll(values, 8, axis=1)),
        lambda: array.transpose(0, 2, 1),
        lambda: array.map(lambda values: values.swapaxes(1, 2)),
        lambda: array.map(lambda values: values.repeat(2, axis=1).repeat(2, axis=2)),
    ]
    base = data.draw(st.sampled_from(choices))()
    patches = base.patches((base.shape[1] // 5,) * 2)
    if data.draw(st.booleans()):
        return patches.take(rows_of(patches, data, (len(patches),)))
    return patches


@settings(max_examples=500)
@given(
    key=st.sampled_from(["b", "one", "one"]),
    count=st.integers(2, 3),
    how=st.sampled_from(["plain", "shuffled", "groups", "folds"]),
    data=st.data(),
)
def test_several_inputs_are_kept_apart_or_refused(path, key, count, how, data):
    make = chain_over
    if key == "one" and data.draw(st.booleans()):
        make = over_one_sample
    arrays = [make(H5Array(path, key), data) for _ in range(count)]
    length = min(map(len, arrays))
    arrays = [array if len(array) == length else array.take(range(length)) for array in arrays]
    try:
        loader = H5Sequence(x=tuple(arrays[1:]), y=arrays[0])
    except ValueError:  # such as patches that do not lie on one another
        assume(False)
    for train, validation in pairs_unless_refused(loader, how):
        assert not shared_values(arrays, train, validation).size


def test_a_target_that_lies_below_its_reshaped_input(tmp_path):
    image = H5Array(write(tmp_path / "a.h5", x=numbered(1, 64, 64, start=1)))
    x = image.reshape(1, 64, 64, 1).patches((8, 8))
    y = image.patches((8, 8)).take((np.arange(64) + 8) % 64)
    train, validation = H5Sequence(x=x, y=y).split(0.25)
    assert not shared_values([x, y], train, validation).size
    assert train.rows().tolist() == list(range(8, 40))


@pytest.mark.parametrize(
    "function",
    [np.log1p, lambda values: (values - values.mean((1, 2), keepdims=True)) / 100, smoothed],
)
def test_a_function_that_keeps_places_costs_no_patch(path, function):
    one = H5Array(path, "one")
    loader = H5Sequence(x=one.map(function).patches((4, 4)), y=one.patches((4, 4)))
    train, validation = loader.split(0.2)
    assert (train.num_samples, validation.num_samples) == (80, 20)


def test_overlapping_segments_count_as_windows(path):
    a = H5Array(path, "a")
    starts = np.arange(0, 51, 2)
    sliding = a.segments(starts, lengths=np.full(len(starts), 10)).pad()
    cut_twice = concatenate([a.segments(np.arange(first, 61, 6)) for first in (0, 3)]).pad()
    for x in (sliding, cut_twice):
        loader = H5Sequence(x=x)
        for train, validation in [loader.split(0.2), *loader.folds(3)]:
            assert not shared_values([x], train, validation).size
        with pytest.raises(ValueError, match="overlapping segments would leak"):
            loader.split(0.2, shuffle=True)


def test_segments_that_do_not_overlap_are_split_as_any_rows(path):
    starts = np.arange(54, -1, -6)
    x = H5Array(path, "a").segments(starts, lengths=np.full(10, 6)).pad()
    train, validation = H5Sequence(x=x, y=x).split(0.2, shuffle=True)
    assert (train.num_samples, validation.num_samples) == (8, 2)


def test_a_target_taken_from_the_series_is_kept_apart_too(path):
    a = H5Array(path, "a")
    x = a.windows(10).take(np.arange(45))
    y = a.take(np.arange(15, 60))
    train, validation = H5Sequence(x=x, y=y).split(0.2)
    assert not shared_values([x, y], train, validation).size
    assert train.rows().max() + 16 == validation.rows().min()


def test_patches_of_one_sample_are_compared_through_a_transpose(path):
    p = H5Array(path, "one").patches((4, 4))
    x = concatenate([p, H5Array(path, "one").transpose(0, 2, 1).patches((4, 4))])
    train, validation = H5Sequence(x=x).split(0.1)
    assert not shared_values([x], train, validation).size
    assert (train.num_samples, validation.num_samples) == (160, 20)


def test_patches_of_one_sample_that_a_function_may_have_moved_are_refused(path):
    one = H5Array(path, "one")
    x = concatenate([one.patches((4, 4)), one.map(flip).patches((4, 4))])
    train, validation = H5Sequence(x=x).split(0.1)
    assert train.rows().min() == 100  # no patch of the first part can be shown to be apart
    assert not shared_values([x], train, validation).size
    with pytest.raises(ValueError, match="Every training patch"):
        H5Sequence(x=x).split(0.5)


def test_an_input_and_its_target_over_one_sample_are_split_by_position(path):
    one = H5Array(path, "one")
    small = one.map(lambda values: values[:, ::2, ::2])
    train, validation = H5Sequence(x=small.patches((2, 2)), y=one.patches((4, 4))).split(0.2)
    assert (train.num_samples, validation.num_samples) == (80, 20)


@pytest.mark.parametrize("key", ["one", "b"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stitched_array_is_split_as_the_array_that_it_equals(path, key, shuffle):
    array = H5Array(path, key)
    patches = array.patches((5, 5), stride=2)

    def sides(x):
        loader = H5Sequence(x=x.patches((4, 4)))
        return [side.rows().tolist() for side in loader.split(0.3, shuffle=shuffle)]

    assert sides(patches.stitch(patches)) == sides(array)
    assert sides(patches.stitch(patches[:])) == sides(array)


def test_stitched_patches_still_go_with_their_sample(path):
    patches = H5Array(path, "b").patches((4, 4))
    parts = patches.patches((3, 3))
    train, validation = H5Sequence(x=parts.stitch(parts)).split(0.3, shuffle=True)
    assert not set(train.rows() // 4) & set(validation.rows() // 4)


def test_a_table_beside_a_series_may_serve_both_sides(path):
    a = H5Array(path, "a")
    seasons = H5Array(path, "b")
    season = np.arange(60) % 4
    expected = H5Sequence(x=a.windows(10)).split(0.2)[0].rows()
    for x in [
        (a - seasons.take(season)).windows(10),
        (a.windows(10), seasons.take(season).windows(10)),
        (a.windows(10), seasons.take(season[:51])),
        concatenate([season]).lookup(seasons, np.arange(24)).windows(10),
    ]:
        assert H5Sequence(x=x).split(0.2)[0].rows().tolist() == expected.tolist()


def test_other_columns_of_a_dataset_are_other_series(path):
    parts = [H5Array(path, "a", select=column).windows(10) for column in (0, 1)]
    train, validation = H5Sequence(x=concatenate(parts)).split(0.5)
    assert (train.num_samples, validation.num_samples) == (51, 51)


def test_billions_of_composed_windows_are_never_listed(tmp_path):
    count = 10**10
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (count + 9,), "u1", chunks=(2**24,))
    w = H5Array(tmp_path / "a.h5", cache=False).windows(10)
    loader = H5Sequence(x=concatenate([w, w * 2]), steps_per_epoch=1)
    train, validation = loader.split(0.1)
    assert validation.num_samples == count // 5
    assert train.num_samples == 2 * (count - count // 5 - 9)


def test_the_work_of_a_split_grows_in_step_with_its_parts(monkeypatch):
    traced = []
    moved = regions.Regions.moved

    def counted(self, *arguments, **options):
        traced.append(1 + len(self))
        return moved(self, *arguments, **options)

    monkeypatch.setattr(regions.Regions, "moved", counted)

    def work(count):
        parts = [concatenate([numbered(30)]).windows(5) for _ in range(count)]
        traced.clear()
        H5Sequence(x=concatenate(parts)).split(0.25)
        return sum(traced)

    assert work(301) < 12 * work(31)


def test_patches_of_one_window_may_be_on_both_sides_if_their_steps_differ(path):
    x = H5Array(path, "a").windows(10, stride=10).patches(5)
    train, validation = H5Sequence(x=x).split(0.5, groups=np.arange(12) % 2)
    assert (train.num_samples, validation.num_samples) == (6, 6)
