"""Each recipe gives the rows that it promises."""

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
from helpers import write
from manual import RNG, X, Y, sections

from keras_h5seq import write_h5
from keras_h5seq.testing import assert_matches_arrays


def recipe(title):
    code, names = sections("recipes.md"), {}
    exec(code[""] + code[title], names)
    return names["train"], names.get("val")


def stacked(view, part=0):
    return np.concatenate([batch[part] for batch in next(view.epochs(1))])


def test_captions_keep_their_image_on_one_side():
    index = np.arange(60) // 3
    tokens = [np.full(1 + k % 4, k // 3) for k in range(60)]
    write_h5("captions.h5", {"images": np.arange(20), "image_index": index, "tokens": tokens})
    train, val = recipe("Captions that share an image")
    assert (stacked(train.ordered()) == train.targets()[:, 0]).all()
    assert not set(stacked(train)) & set(stacked(val))


def test_triplets_stay_in_their_split():
    write("faces.h5", images=np.arange(64), person=np.arange(64) // 4)
    train, val = map(stacked, recipe("Triplets inside one split"))
    assert not np.intersect1d(train, val).size
    assert (train[:, 0] // 4 == train[:, 1] // 4).all()
    assert (train[:, 0] // 4 != train[:, 2] // 4).all()


def test_labels_come_by_name():
    write("waves.h5", **{f"data/t{n}": np.full(3, n) for n in range(12)})
    pd.DataFrame({"trace_name": ["t10", "t2"], "magnitude": [10, 2]}).to_csv("traces.csv")
    train, _ = recipe("Labels in a CSV that lacks some names")
    assert_matches_arrays(train, np.repeat([[2], [10]], 3, axis=1), np.array([2, 10]))


def test_a_catalogue(tmp_path):
    (tmp_path / "storms").mkdir()
    write("storms/a.h5", vil=X[:10])
    write("storms/b.h5", vil=X[10:])
    table = {"file": ["b.h5", "a.h5", "b.h5"], "row": [1, 1, 0], "severity": Y[:3]}
    pd.DataFrame(table).to_csv("catalogue.csv")
    assert_matches_arrays(recipe("A catalogue of files and rows")[0], X[[11, 1, 10]], Y[:3])


def test_channels_first():
    images = RNG.integers(256, size=(2, 3, 16, 8), dtype="u1")
    write("tiles.h5", images=images, masks=images[:, 0] % 3)
    x = images.transpose(0, 2, 3, 1).reshape(4, 8, 8, 3)
    train, _ = recipe("Channels-first images, with masks and patches")
    assert_matches_arrays(train, x / 255, x[..., 0] % 3 > 0)


def test_crops():
    write("picks.h5", traces=(traces := RNG.random((3, 100, 2))), arrival=[50, 3, 99])
    expected = np.stack([traces[0, 40:70], traces[1, :30], traces[2, 70:]])
    assert_matches_arrays(recipe("A crop around an event")[0], expected)


def test_a_value_for_each_group():
    write("runs.h5", **{"a/frames": X[:3], "a/pressure": 5, "b/frames": X[3:], "b/pressure": 7})
    assert_matches_arrays(recipe("One value for each group")[0], X, np.repeat([5, 7], [3, 37]))


def test_two_corpora_mix_at_their_ratio():
    write("real.h5", x=np.ones(9), y=np.ones(9))
    write("simulated.h5", x=np.zeros(500), y=np.zeros(500))
    assert {x.sum() for x, _ in recipe("Two corpora at 80/20")[0]} == {32}


def test_p_by_k():
    write("faces.h5", images=np.arange(96), person=np.arange(96) // 6)
    for _, people in recipe("P\N{MULTIPLICATION SIGN}K batches")[0]:
        assert np.unique(people, return_counts=True)[1].tolist() == [4] * 8


def test_bags():
    write("slides.h5", features=X[:5], offsets=[0, 2, 5], label=Y[:2])
    ((bags, mask), labels) = recipe("Bags of instances")[0].ordered()[0]
    np.testing.assert_allclose(bags[mask], X[:5], 1e-6)
    assert (mask.sum(axis=1).tolist(), labels.tolist()) == ([2, 3], Y[:2].tolist())


def test_packed_tokens(tmp_path):
    (tmp_path / "text").mkdir()
    write("text/1.h5", tokens=np.arange(20))
    write("text/2.h5", tokens=np.arange(20, 50))
    x = np.arange(48).reshape(3, 16)
    assert_matches_arrays(recipe("Packing tokens")[0], x, x + 1)


def test_foreground_is_drawn_more_often():
    masks = np.zeros((2, 32, 32, 32), "u1")
    masks[:, 4:14, 4:14, 4:14] = 1
    write("ct.h5", images=masks * 1.0, masks=masks)
    assert stacked(recipe("Patches by their share of foreground")[0], 1).mean() > 5 * masks.mean()


@pytest.mark.keras
def test_starts_and_lengths():
    index = np.array(
        [(0, 2, 0), (2, 3, 1), (5, 1, 0)], [("start", "u4"), ("length", "u4"), ("speaker", "i4")]
    )
    write("corpus.h5", frames=X[:6], index=index)
    expected = np.zeros((3, 3, 4))
    expected[0, :2], expected[1], expected[2, :1] = X[:2], X[2:5], X[5:6]
    train, _ = recipe("A table of starts and lengths")
    assert_matches_arrays(train, expected, index["speaker"])
    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    first, last = model.fit(train, epochs=2, verbose=0).history["loss"]
    assert last < first


class EdgeSums(keras.Model):
    """For each graph, a weight times the sum of the nodes that its edges point to."""

    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")

    def call(self, x):
        ops = keras.ops
        targets = ops.cast(x["edges"][:, 1], "int32")
        ends = ops.cast(ops.cumsum(x["sizes"]), "int32")[:, None]
        starts = ends - ops.cast(x["sizes"], "int32")[:, None]
        is_inside = ops.logical_and(starts <= targets, targets < ends)
        messages = self.dense(ops.take(x["nodes"], targets, axis=0))
        return ops.matmul(ops.cast(is_inside, "float32"), messages)


@pytest.mark.keras
def test_graphs():
    energies = []
    with h5py.File("molecules.h5", "w") as file:
        for number in range(40):
            size = 2 + number % 2
            nodes = X[number, :size, None]
            file[f"m{number}/nodes"] = nodes
            file[f"m{number}/edges"] = [(0, other) for other in range(1, size)]
            energies.append(nodes[1:].sum())
            file[f"m{number}"].attrs["energy"] = energies[-1]
    train, _ = recipe("Graphs")
    model = EdgeSums()
    model.compile(keras.optimizers.SGD(0.5), "mse")
    model.fit(train, epochs=4, verbose=0)
    np.testing.assert_allclose(model.predict(train, verbose=0)[:, 0], energies, atol=0.05)
