"""Real processes on loopback, and several devices in one."""

import json
import socket

import keras
import numpy as np
import pytest
from helpers import LOOPBACK, finish, run_python, start_python, write
from models import KERAS

pytestmark = pytest.mark.keras

ROWS = 53  # 7 batches of 8, the last one short
BACKEND = keras.config.backend()


@pytest.fixture(autouse=True)
def data(tmp_path):
    x = np.arange(ROWS, dtype="f4")[:, None]
    write(tmp_path / "data.h5", x=x, y=x + np.sin(x))


def two_processes(folder, code, env):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    jobs = [start_python(folder, code, rank, port, env=env) for rank in (0, 1)]
    try:
        return [json.loads(finish(job).splitlines()[-1]) for job in jobs]
    finally:
        for job in jobs:
            job.kill()


JAX = """
    import json, sys, warnings
    import jax
    rank, address = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    import keras, numpy as np
    from keras_h5seq import H5Sequence
    from models import Recorder

    keras.distribution.set_distribution(keras.distribution.DataParallel())
    runs = {}
    for name in ("plain", "threads", "sharded", "steps"):
        keras.utils.set_random_seed(0)
        model = Recorder(53)
        loader = H5Sequence("data.h5", "x", "y", batch_size=8, workers=1 + (name != "plain"))
        loader = loader.shard(rank, 2) if name == "sharded" else loader
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            steps = {"steps_per_epoch": 2, "epochs": 3} if name == "steps" else {"epochs": 2}
            history = model.record(loader, validation_data=loader, **steps).history
        runs[name] = {
            "visits": np.array(model.epochs).tolist(),
            "steps": int(model.optimizer.iterations.numpy()),
            "weights": [w.numpy().tolist() for w in model.trainable_weights],
            "loss": history["val_loss"][-1],
            "said": any("leaves out the last 1" in str(w.message) for w in said),
        }
    try:
        model.record(H5Sequence("data.h5", "x", "y", seed=None))
    except ValueError as error:
        runs["unseeded"] = str(error)

    loader = H5Sequence("data.h5", "x", "y", batch_size=8)
    try:
        model.predict(loader, verbose=0)
    except ValueError as error:
        runs["advice"] = str(error)
    weights = model.get_weights()
    keras.distribution.set_distribution(None)
    local = Recorder(53)
    local(np.zeros((1, 1), "f4"))
    local.set_weights(weights)
    runs["predicted"] = local.predict(loader, verbose=0).ravel().tolist()
    runs["predicted in a shard"] = len(local.predict(loader.shard(0, 2), verbose=0))
    print(json.dumps(runs))
"""


@pytest.mark.skipif(BACKEND != "jax", reason="keras.distribution runs on JAX")
@pytest.mark.skipif(KERAS < (3, 16), reason="older ones refuse a PyDataset across processes")
def test_data_parallel_over_two_jax_processes(tmp_path):
    first, second = two_processes(tmp_path, JAX, {})
    assert first == second
    # `visits` sums over both processes, so a maximum of 1 means that their rows are disjoint.
    for name, steps, rows in [("plain", 6, 48), ("threads", 6, 48), ("sharded", 8, 52)]:
        run = first[name]
        assert (run["steps"], np.max(run["visits"]), run["said"]) == (steps, 1, True)
        assert np.sum(run["visits"], axis=1).tolist() == [rows, rows]
        assert run["visits"][0] != run["visits"][1]
        residuals = np.sin(np.arange(ROWS - 1)) - run["weights"][1][0]
        assert run["loss"] == pytest.approx(np.mean(residuals**2), rel=1e-4)
    assert first["plain"] == first["threads"]
    assert "Pass the same integer as `seed`" in first["unseeded"]
    assert "set_distribution(None)" in first["advice"]
    assert first["predicted"] == pytest.approx(np.arange(ROWS) + first["steps"]["weights"][1][0])
    assert first["predicted in a shard"] == 26
    assert np.array_equal(np.sum(first["steps"]["visits"], 0), np.sum(first["plain"]["visits"], 0))


DEVICES = """
    import keras, numpy as np
    from keras_h5seq import H5Sequence
    from models import Recorder

    keras.distribution.set_distribution(keras.distribution.DataParallel())
    for rows in (53, 52):
        model = Recorder(53)
        model.record(H5Sequence("data.h5", "x", "y", batch_size=8).subset(slice(rows)))
        print(model.epochs[0].sum())
"""


@pytest.mark.skipif(BACKEND != "jax", reason="keras.distribution runs on JAX")
def test_a_short_batch_is_kept_if_it_divides_among_devices(tmp_path):
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    assert run_python(tmp_path, DEVICES, env=env).split() == ["48", "52"]


TORCH = """
    import gc, json, os, sys
    import keras, torch
    from keras_h5seq import H5Sequence

    rank = int(sys.argv[1])
    address = f"file://{os.getcwd()}/rendezvous"
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    keras.utils.set_random_seed(rank)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=1e-4)
    loader, epochs = H5Sequence("data.h5", "x", "y", batch_size=8).shard(rank, 2), []
    for epoch in range(2):
        epochs.append([])
        for x, y in loader:
            optimizer.zero_grad()
            ((parallel(torch.from_numpy(x)) - torch.from_numpy(y)) ** 2).mean().backward()
            optimizer.step()
            epochs[-1] += x[:, 0].tolist()
        loader.on_epoch_end()
    by_hand = [w.tolist() for w in model.get_weights()]
    del parallel

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    model.fit(loader, epochs=2, verbose=0)
    print(json.dumps([epochs, by_hand, [w.tolist() for w in model.get_weights()]]))
    # While a model holds the group, gloo's threads outlive it, and may abort the process at exit.
    del model, optimizer
    gc.collect()
    torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(BACKEND != "torch", reason="DistributedDataParallel is torch's")
def test_shards_under_two_torch_processes(tmp_path):
    first, second = two_processes(tmp_path, TORCH, LOOPBACK)
    assert first[1:] == second[1:]
    for ours, theirs in zip(first[0], second[0], strict=True):
        assert (len(ours), len(theirs), len({*ours, *theirs})) == (26, 26, 52)
    assert set(first[0][0]) != set(first[0][1])


TORCH_WITHOUT_SHARDS = """
    import gc, json, os, sys
    import keras, torch
    from keras_h5seq import H5Sequence

    rank = int(sys.argv[1])
    address = f"file://{os.getcwd()}/rendezvous"
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)

    class Noting(keras.Sequential):
        def train_step(self, data):
            rows.extend(data[0][:, 0].tolist())
            return super().train_step(data)

    def interrupt(batch, logs):
        if len(rows) == 42:
            raise InterruptedError

    def data(**options):
        return H5Sequence("data.h5", "x", "y", batch_size=8, **options)

    def train(loader, *callbacks):
        model = Noting([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(1e-4), "mse")
        model.fit(loader, epochs=2, callbacks=list(callbacks), verbose=0)

    keras.utils.set_random_seed(rank)
    loaders = {
        "same": data(),
        "unseeded": data(seed=None),
        "halves": data().subset(slice(rank, 52, 2)),
        "own seeds": data(seed=rank),
    }
    runs = {}
    for name, loader in loaders.items():
        rows = runs[name] = []
        train(loader)

    rows = runs["resumed"] = []
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    for callbacks in ([stop], []):
        loader = data()
        try:
            train(loader, loader.backup(f"backup{rank}", save_freq=1), *callbacks)
        except InterruptedError:
            pass
    print(json.dumps(runs))
    gc.collect()
    torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(BACKEND != "torch", reason="DistributedDataParallel is torch's")
@pytest.mark.skipif(KERAS < (3, 16), reason="older ones do not join the models of the ranks")
def test_ranks_divide_the_rows_only_if_they_hold_the_same(tmp_path):
    first, second = two_processes(tmp_path, TORCH_WITHOUT_SHARDS, LOOPBACK)
    for name in ("same", "unseeded", "halves"):
        epochs = np.hstack([np.reshape(run[name], (2, 26)) for run in (first, second)])
        assert [len(set(rows)) for rows in epochs] == [52, 52]
    for run in (first, second):
        assert sorted(run["own seeds"]) == np.repeat(np.arange(ROWS), 2).tolist()
        assert run["resumed"] == run["same"]


MIRRORED = """
    import keras, numpy as np, tensorflow as tf
    from keras_h5seq import H5Array, H5Sequence

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def compiled():
        with strategy.scope():
            dense = keras.layers.Dense(1, kernel_initializer="ones")
            model = keras.Sequential([keras.Input((1,)), dense])
            model.compile(keras.optimizers.SGD(1e-4), "mse")
        return model

    x, y = (H5Array("data.h5", key)[:] for key in "xy")
    arrays, loader = compiled(), H5Sequence("data.h5", "x", "y", batch_size=8)
    for loader.epoch in range(2):
        rows = np.concatenate([loader.rows(index) for index in range(len(loader))])
        arrays.fit(x[rows], y[rows], batch_size=8, shuffle=False, verbose=0)
    for workers in (1, 2):
        model, loader = compiled(), H5Sequence("data.h5", "x", "y", batch_size=8, workers=workers)
        loader.on_epoch_begin = lambda: print("begin")
        model.fit(loader, validation_data=loader, epochs=2, verbose=0)
        print(all(map(np.array_equal, model.get_weights(), arrays.get_weights())), loader.epoch)
        print(np.array_equal(model.predict(loader, verbose=0), arrays.predict(x, 8, verbose=0)))
"""


@pytest.mark.skipif(BACKEND != "tensorflow", reason="MirroredStrategy is TensorFlow's")
def test_mirrored_strategy_on_two_logical_devices(tmp_path):
    assert run_python(tmp_path, MIRRORED).split() == ["begin", "begin", "True", "2", "True"] * 2
