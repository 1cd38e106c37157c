"""A batch takes the memory of an earlier one, but only once nothing points into it."""

import tracemalloc

import keras
import numpy as np
import pytest
from helpers import write
from models import assert_same_weights, classifier

from keras_h5seq import H5Array, H5Sequence, buffers

SHAPE = (64, 4096)
RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(1500, 4096), dtype="uint8")
LABELS = RNG.integers(3, size=len(IMAGES))


@pytest.fixture
def _pool():
    pool = buffers.shared_pool()
    yield
    del pool


def address_of_new_array():
    return buffers.empty(SHAPE, "float32").ctypes.data


@pytest.mark.usefixtures("_pool")
@pytest.mark.parametrize(
    "keep",
    [lambda a: a, lambda a: a[3:, ::2], lambda a: a.view("uint8").T, memoryview, np.from_dlpack],
    ids=["itself", "a slice", "another type", "a memoryview", "DLPack"],
)
def test_memory_is_reused_only_after_its_last_view_is_gone(keep):
    array = buffers.empty(SHAPE, "float32")
    address = array.ctypes.data
    kept = keep(array)
    del array
    assert address_of_new_array() != address

    del kept
    assert address_of_new_array() == address
    assert address % 64 == 0


@pytest.mark.keras
@pytest.mark.usefixtures("_pool")
def test_a_tensor_keeps_its_values_while_other_arrays_are_filled():
    tensors = []
    for number in range(20):
        array = buffers.empty(SHAPE, "float32")
        array.fill(number)
        tensors.append(keras.ops.convert_to_tensor(array))
    for number, tensor in enumerate(tensors):
        assert (keras.ops.convert_to_numpy(tensor) == number).all()


@pytest.mark.usefixtures("_pool")
def test_a_short_last_batch_takes_the_memory_of_a_full_one():
    address = address_of_new_array()
    assert buffers.empty((40, SHAPE[1]), "float32").ctypes.data == address


def test_free_memory_goes_with_the_pool():
    pool = buffers.shared_pool()
    tracemalloc.start()
    try:
        buffers.empty((2**24,), "uint8")
        assert tracemalloc.get_traced_memory()[0] > 2**24
        del pool
        assert tracemalloc.get_traced_memory()[0] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.keras
@pytest.mark.parametrize("options", [{}, {"chunks": (8, 4096)}], ids=["contiguous", "chunks"])
@pytest.mark.parametrize("workers", [1, 2])
def test_fit_on_large_batches_gives_the_weights_of_arrays(tmp_path, options, workers):
    path = write(tmp_path / "a.h5", options, x=IMAGES)
    loader = H5Sequence(x=H5Array(path) / 255, y=LABELS, batch_size=128, workers=workers)
    on_arrays = classifier(4096)
    for loader.epoch in range(2):
        rows = np.concatenate([loader.rows(index) for index in range(len(loader))])
        x = (IMAGES[rows] / 255).astype("float32")
        on_arrays.fit(x, LABELS[rows], batch_size=128, shuffle=False, verbose=0)

    loader.epoch = 0
    on_loader = classifier(4096)
    on_loader.fit(loader, epochs=2, verbose=0)

    assert_same_weights(on_loader, on_arrays)


@pytest.mark.keras
def test_batches_that_a_subclass_keeps_are_never_overwritten(tmp_path):
    kept = []

    class Keeping(H5Sequence):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            if index % 3 == 0:
                kept.append((x[1:], self.rows(index)[1:]))
            return x, y

    x = H5Array(write(tmp_path / "a.h5", x=IMAGES)) / 255
    classifier(4096).fit(Keeping(x=x, y=LABELS, batch_size=128), epochs=3, verbose=0)

    assert len(kept) >= 12
    for values, rows in kept:
        np.testing.assert_array_equal(values, (IMAGES[rows] / 255).astype("float32"))
