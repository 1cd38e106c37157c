"""A split keeps the copies of a sample on one side, and refuses to hold out sorted classes."""

import numpy as np
import pytest
from helpers import numbered, write

from keras_h5seq import H5Array, H5Sequence, concatenate

COUNT = 60
RNG = np.random.default_rng(0)
REPEATS = RNG.integers(COUNT, size=150)
TWICE = np.tile(np.arange(COUNT), 2)
CLASSES = np.arange(COUNT) % 3
SPLITS = {
    "plain": lambda loader, samples: [loader.split(0.2)],
    "shuffled": lambda loader, samples: [loader.split(0.2, shuffle=True)],
    "stratified": lambda loader, samples: [loader.split(0.2, stratify=True)],
    "groups": lambda loader, samples: [loader.split(0.2, groups=samples // 6)],
    "folds": lambda loader, samples: loader.folds(5),
    "shuffled folds": lambda loader, samples: loader.folds(5, shuffle=True, stratify=True),
}


@pytest.fixture
def path(tmp_path):
    return write(
        tmp_path / "a.h5", x=numbered(COUNT, 4), noise=RNG.random((COUNT, 4)), events=numbered(150)
    )


def flip(values):
    return values[:, ::-1]


def repeated(path, name):
    """Inputs with copies, and the sample that each row is a copy of."""
    x = H5Array(path, "x")
    link = path.with_name("link.h5")
    link.symlink_to(path)
    ragged = H5Array(path, "events").segments(np.arange(0, 2 * COUNT + 1, 2))
    inputs = {
        "flipped": lambda: (concatenate([x, x.map(flip)]), TWICE),
        "flipped by select": lambda: (
            concatenate([x, H5Array(path, "x", select=np.s_[::-1])]),
            TWICE,
        ),
        "with noise": lambda: (concatenate([H5Array(path, "noise") + x, x]), TWICE),
        "taken": lambda: (x.take(REPEATS), REPEATS),
        "two inputs": lambda: ((x.take(REPEATS), H5Array(path, "noise").take(REPEATS)), REPEATS),
        "beside NumPy": lambda: ((x.take(REPEATS), numbered(COUNT, 2)[REPEATS]), REPEATS),
        "listed twice": lambda: (H5Array([path, path], "x"), TWICE),
        "listed with a link": lambda: (H5Array([path, link], "x"), TWICE),
        "segments": lambda: (concatenate([ragged, ragged * 2]).pad(), TWICE),
        "in memory": lambda: (concatenate([values := numbered(COUNT, 4), values]), TWICE),
    }
    return inputs[name]()


def assert_samples_are_apart(loader, pairs, samples):
    for train, validation in pairs:
        assert not set(samples[train.rows()]) & set(samples[validation.rows()])
        assert sorted([*train.rows(), *validation.rows()]) == sorted(loader.rows())
        held_share = len(set(samples[validation.rows()])) / len(set(samples[loader.rows()]))
        assert held_share == pytest.approx(0.2, abs=0.06)


@pytest.mark.parametrize("how", SPLITS)
@pytest.mark.parametrize(
    "name",
    [
        *("flipped", "flipped by select", "with noise", "taken", "two inputs", "beside NumPy"),
        *("listed twice", "listed with a link", "segments", "in memory"),
    ],
)
def test_copies_stay_on_one_side(path, name, how):
    x, samples = repeated(path, name)
    loader = H5Sequence(x=x, y=CLASSES[samples])
    assert_samples_are_apart(loader, SPLITS[how](loader, samples), samples)


@pytest.mark.parametrize("how", SPLITS)
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_subset_with_repeats(path, how, is_stored):
    x = H5Array(path, "x") if is_stored else numbered(COUNT, 4)
    loader = H5Sequence(x=x, y=CLASSES).subset(REPEATS)
    assert_samples_are_apart(loader, SPLITS[how](loader, REPEATS), np.arange(COUNT))


def test_groups_that_share_a_sample_go_together(path):
    x = H5Array(path, "x")
    loader = H5Sequence(x=concatenate([x, x.map(flip)]))
    assert_samples_are_apart(loader, [loader.split(0.2, groups=np.arange(120) // 6)], TWICE)
    with pytest.raises(ValueError, match="all of them share repeated rows"):
        loader.split(0.2, groups=np.arange(120) // 60)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_table_beside_the_data_serves_both_sides(path, shuffle):
    users = H5Array(path, "x")
    events = H5Array(path, "events")
    histories = events.segments(np.arange(0, 2 * COUNT + 1, 2)).pad()
    pairs = RNG.permutation(COUNT * COUNT)[:150]
    expected = H5Sequence(x=numbered(150)).split(0.2, shuffle=shuffle)
    for x in [
        (users.take(REPEATS), events),
        (users.take(REPEATS), events[:]),
        (histories.take(REPEATS), events),
        (users.take(pairs // COUNT), H5Array(path, "noise").take(pairs % COUNT)),
        users.take(REPEATS).map(lambda user, event: user + event[:, None], events),
    ]:
        sides = H5Sequence(x=x).split(0.2, shuffle=shuffle)
        assert [side.rows().tolist() for side in sides] == [
            side.rows().tolist() for side in expected
        ]


SORTED = np.arange(1000) // 200
SORTED_LABELS = {
    "integers": SORTED,
    "from 1, as floats": SORTED[:, None] + 1.0,
    "descending": SORTED[::-1],
    "one-hot": np.eye(5, dtype="f4")[SORTED],
    "text": np.array([b"cat", b"dog", b"ant", b"bee", b"elk"])[SORTED],
    "a rare last class": np.append(np.arange(990) // 330, [3] * 10),
}


@pytest.mark.parametrize("name", SORTED_LABELS)
def test_sorted_classes_are_refused(tmp_path, name):
    path = write(tmp_path / "a.h5", x=numbered(1000), y=SORTED_LABELS[name])
    y = H5Array(path, "y")
    loader = H5Sequence(path, "x", y.encode() if name == "text" else y)
    refused = "'y' in .*a.h5, are sorted by class.*stratify=True"
    with pytest.raises(ValueError, match=refused):
        loader.split(0.2)
    with pytest.raises(ValueError, match=refused):
        loader.folds(5)
    for options in ({"stratify": True}, {"shuffle": True}):
        assert loader.split(0.2, **options)[1].num_samples == 200


def test_a_thousand_sorted_classes_among_a_million_rows():
    rows = np.arange(10**6)
    with pytest.raises(ValueError, match="classes 900, 901"):
        H5Sequence(x=rows, y={"class": rows // 1000, "size": rows / 7}).split(0.1)


@pytest.mark.parametrize(
    "labels",
    [
        np.arange(1000),
        np.arange(1000) // 10,
        np.cumsum(RNG.poisson(0.3, 1000)),
        np.sort(RNG.normal(size=1000)),
        2020 + SORTED,
        np.append(RNG.integers(3, size=999), 3),
        np.arange(1000) // 500,
        np.tile(np.arange(500) // 100, 2),
    ],
    ids=[
        *("a count", "a slow count", "a running total", "a sorted measure", "years"),
        *("a class of one row", "classes that training has too", "two sorted files"),
    ],
)
def test_other_labels_are_split_by_position(labels):
    _, validation = H5Sequence(x=numbered(1000), y=labels).split(0.2)
    assert validation.rows().tolist() == list(range(800, 1000))
