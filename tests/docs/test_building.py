"""The files that the page on building a dataset writes hold what their folders held."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from manual import RNG, sections
from PIL import Image
from scipy.io import wavfile

from keras_h5seq.testing import assert_matches_arrays

pytestmark = pytest.mark.slow

PICTURES = "From a folder of pictures and a CSV"


def run(*titles):
    code = sections("building.md")
    names = {}
    exec("".join(code[title] for title in ("", *titles)), names)
    return names


def save_photos(folder, species):
    Path(folder).mkdir()
    pixels = RNG.integers(256, size=(len(species), 32, 32, 3), dtype="u1")
    files = [f"{folder}_{number}.png" for number in range(len(species))]
    for file, picture in zip(files, pixels, strict=True):
        Image.fromarray(picture).save(Path(folder, file))
    pd.DataFrame({"file": files, "species": species}).to_csv(Path(folder, "labels.csv"))
    return pixels


def test_pictures():
    pixels = save_photos("photos", ["dog", "cat"] * 10)
    with run(PICTURES)["loader"] as loader:
        assert_matches_arrays(loader, pixels / 255, np.array([1, 0] * 10))


def test_sounds():
    Path("sounds").mkdir()
    expected = np.zeros((3, 20_000), "i2")
    for number, length in enumerate((900, 16_000, 20_000)):
        expected[number, :length] = RNG.integers(-9000, 9000, length)
        wavfile.write(f"sounds/{number}.wav", 16_000, expected[number, :length])
    table = pd.DataFrame({"file": ["0.wav", "1.wav", "2.wav"], "word": ["yes", "no", "yes"]})
    table.to_csv("sounds/labels.csv")
    loader = run("From a folder of sounds and a CSV")["loader"]
    assert_matches_arrays(loader, expected[:, :16_000] / 32768, np.array([1, 0, 1]))


def test_new_samples_move_no_row_and_renumber_no_class():
    save_photos("photos", ["dog", "cat"] * 20)
    save_photos("new_photos", ["ant", "dog"] * 20)
    names = run(PICTURES, "Adding samples later")
    labels = np.array([1, 0] * 20 + [2, 1] * 20)
    for side in ("train", "val"):
        rows = names[side].rows()
        assert rows[0] < 40 <= rows[-1]
        np.testing.assert_array_equal(rows[rows < 40], names[f"first_{side}"].rows())
        np.testing.assert_array_equal(names[side].targets(), labels[rows])
