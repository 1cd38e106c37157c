"""Segmenting volumes of differing size: train on random patches, predict on tiles, and stitch."""

import tempfile
from pathlib import Path

import keras
import numpy as np

from keras_h5seq import H5Array, H5Sequence, predict_to_h5, write_h5

PATCH = (12, 12, 12)


def scan(path, rng):
    """A bright ball in noise."""
    shape = rng.integers(28, 40, 3)
    offsets = np.moveaxis(np.indices(shape), 0, -1) - rng.uniform(10, shape - 10)
    mask = (np.linalg.norm(offsets, axis=-1, keepdims=True) < 10).astype("u1")
    write_h5(path, {"image": rng.normal(mask, 0.6).astype("f4"), "mask": mask})


def volumes(folder):
    return (H5Array(folder, key, stack=True, ragged=True) for key in ("image", "mask"))


def main(folder):
    rng = np.random.default_rng(0)
    for number in range(8):
        scan(folder / ("train" if number < 6 else "test") / f"{number}.h5", rng)

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.layers.Conv3D(4, 3, padding="same", activation="relu"),
            keras.layers.Conv3D(1, 3, padding="same", activation="sigmoid"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    x, y = (each.patches(PATCH, stride=1) for each in volumes(folder / "train"))
    model.fit(H5Sequence(x=x, y=y, batch_size=8, steps_per_epoch=50), epochs=4, verbose=0)

    scans, masks = volumes(folder / "test")
    tiles = scans.patches(PATCH, stride=8)
    predicted = predict_to_h5(model, H5Sequence(x=tiles), folder / "tiles.h5")
    stitched = H5Array(write_h5(folder / "whole.h5", {"chance": tiles.stitch(predicted)}))
    scores = [
        2 * ((chance > 0.5) & mask).sum() / ((chance > 0.5).sum() + mask.sum())
        for chance, mask in zip(stitched, masks, strict=True)
    ]
    print(f"dice score: {np.mean(scores):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
