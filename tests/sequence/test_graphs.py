"""Ragged samples may be joined in `preprocess`, as graphs are into one graph."""

import keras
import numpy as np
import pytest
from helpers import write
from keras import ops
from models import every_worker

from keras_h5seq import H5Array, H5Sequence, check, predict_to_h5
from keras_h5seq.testing import assert_loader_contract

RNG = np.random.default_rng(0)
NODES = [RNG.normal(size=(2 + number % 2, 3)).astype("f4") for number in range(12)]
SUMS = np.array([[nodes.sum()] for nodes in NODES])


class Graphs(H5Sequence):
    def preprocess(self, batch, rng, training):
        graphs, y = batch
        sizes = np.array([len(nodes) for nodes in graphs])
        owners = np.repeat(np.arange(len(graphs)), sizes)
        return {"nodes": np.concatenate(graphs), "owners": owners, "sizes": sizes}, y


class NodeLabels(H5Sequence):
    def preprocess(self, batch, rng, training):
        nodes = np.concatenate(batch[0])
        return nodes, nodes[:, 0]


class Pooling(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, use_bias=False)

    def call(self, x):
        graphs = ops.cumsum(ops.ones_like(x["sizes"])) - 1
        belongs = ops.cast(graphs[:, None] == x["owners"][None], "float32")
        return ops.matmul(belongs, self.dense(x["nodes"]))


def stored(folder, graphs=NODES):
    path = write(folder / "graphs.h5", **{f"g{n}/nodes": nodes for n, nodes in enumerate(graphs)})
    return H5Array(path, "*/nodes", stack=True, ragged=True)


@pytest.mark.keras
@every_worker
def test_joined_graphs_train_and_predict(tmp_path, workers):
    model = Pooling()
    model.compile(keras.optimizers.SGD(0.05), "mse")
    with Graphs(x=stored(tmp_path), y=SUMS, batch_size=5, **workers) as loader:
        model.fit(loader, epochs=30, verbose=0)
        np.testing.assert_allclose(model.predict(loader, verbose=0), SUMS, atol=0.05)
        written = predict_to_h5(model, loader, tmp_path / "out.h5")
        np.testing.assert_allclose(written[:], SUMS, atol=0.05)
        assert not check(loader, model).problems


def test_the_other_tools_accept_joined_samples(tmp_path):
    assert_loader_contract(Graphs(x=stored(tmp_path), y=SUMS, batch_size=5))
    nodes = np.concatenate(NODES)
    np.testing.assert_array_equal(
        NodeLabels(x=stored(tmp_path), batch_size=5).targets(), nodes[:, 0]
    )


def test_check_finds_nan_in_joined_samples(tmp_path):
    graphs = stored(tmp_path, [*NODES[:-1], np.full((2, 3), np.nan, "f4")])
    (problem,) = check(Graphs(x=graphs, y=SUMS, batch_size=5)).problems
    assert "`x['nodes']` holds NaN" in problem


def test_dense_rows_must_keep_their_count(tmp_path):
    with pytest.raises(ValueError, match="must keep the row count"):
        NodeLabels(x=stored(tmp_path).pad()).ordered()[0]
