"""Tomorrow's temperature from three days of two variables, in monthly packed netCDF files."""

import tempfile
from pathlib import Path

import keras
import netCDF4
import numpy as np

from keras_h5seq import H5Array, H5Sequence

DAYS, GRID = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31], (8, 12)


def simulate(folder):
    """The weather drifts east, and wind cools it."""
    rng, t2m = np.random.default_rng(0), np.zeros(GRID)
    for month, days in enumerate(DAYS, 1):
        with netCDF4.Dataset(folder / f"2023-{month:02}.nc", "w") as file:
            axes = list(map(file.createDimension, ("time", "y", "x"), (days, *GRID)))
            for name in ("t2m", "u10"):
                file.createVariable(name, "i2", axes).scale_factor = 0.001 + month / 10_000
            for day, u10 in enumerate(rng.normal(size=(days, *GRID))):
                file["t2m"][day], file["u10"][day] = t2m, u10
                t2m = 0.8 * np.pad(t2m, [(0, 0), (1, 0)])[:, :-1] - 0.5 * u10
                t2m += rng.normal(0, 0.1, GRID)


def main(folder):
    simulate(folder)
    both = H5Array(folder, fields=["t2m", "u10"])  # (time, y, x, 2)
    past = both.windows(4, steps=slice(3), across=True)
    future = H5Array(folder, fields=["t2m"]).windows(4, steps=-1, across=True)
    train, validation = H5Sequence(x=past, y=future, batch_size=16).split(0.2)

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.layers.Permute((2, 3, 1, 4)),
            keras.layers.Reshape((*GRID, 6)),
            keras.layers.Conv2D(1, 3, padding="same"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "mse")
    model.fit(train, epochs=8, verbose=0)
    print(f"windows: {len(past)}")
    error = model.evaluate(validation, verbose=0)
    print(f"variance explained: {1 - error / validation.targets().var():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
