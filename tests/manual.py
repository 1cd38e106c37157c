"""Running the code in the README and the docs."""

import re

import numpy as np
from helpers import ROOT

RNG = np.random.default_rng(0)
X, Y = RNG.random((40, 4)), RNG.integers(2, size=40)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

MODEL = """
import keras

def build_model():
    layers = [keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4, 4, 3)), *layers])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model
"""


def blocks(text, language="python"):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def sections(page):
    """The code under each heading; that before the first is under ''."""
    pieces = re.split(r"^## (.*)$", (ROOT / "docs" / page).read_text("utf-8"), flags=re.MULTILINE)
    return dict(zip(["", *pieces[1::2]], map(blocks, pieces[::2]), strict=True))


def run_page(page):
    names = {}
    exec(MODEL + "model = build_model()\n" + blocks((ROOT / page).read_text("utf-8")), names)
    return names


def run_section(page, title, replacements=()):
    """Run one section after the page's introduction, with the guide's `build_model`."""
    guide, _ = sections("guide.md")["Train, validate, predict"].split("\nwith h5py.File")
    code = sections(page)[""] + sections(page)[title]
    for old, new in replacements:
        code = code.replace(old, new)
    names = {"__name__": "__main__"}
    exec(f"{guide}\n{code}", names)
    return names
