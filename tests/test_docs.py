"""The code in the README and the docs runs, and each layout's recipe trains on the right rows."""

import io
import re
import shlex
import unittest
import zipfile

import anndata
import h5py
import hdf5plugin
import keras
import matplotlib.image
import netCDF4
import numpy as np
import pandas as pd
import pytest
from helpers import LOOPBACK, ROOT, run_python, write
from PIL import Image
from scipy import sparse

from keras_h5seq import H5Sequence, write_h5
from keras_h5seq.cli.main import main
from keras_h5seq.testing import assert_matches_arrays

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


@pytest.fixture(autouse=True)
def train_h5(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.arange(300) % 3
    images = RNG.integers(256, size=(300, 4, 4, 3), dtype="u1")
    write("train.h5", images=images, labels=labels, table=RNG.random((300, 2)))
    np.savetxt("labels.csv", labels, "%d")


def run_page(page):
    names = {}
    exec(MODEL + "model = build_model()\n" + blocks((ROOT / page).read_text("utf-8")), names)
    return names


@pytest.mark.keras
@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_pages_that_train(page):
    assert int(run_page(page)["model"].optimizer.iterations.numpy()) > 0


@pytest.mark.slow
def test_migrating():
    import tensorflow as tf

    with tf.io.TFRecordWriter("train.tfrecord") as writer:
        for x, y in zip(X, Y, strict=True):
            example = tf.train.Example()
            example.features.feature["x"].float_list.value.extend(x)
            example.features.feature["y"].int64_list.value.append(y)
            writer.write(example.SerializeToString())
    assert_matches_arrays(run_page("docs/migrating.md")["loader"], X, Y)


@pytest.mark.slow
def test_testing(h5_loader, h5_file):
    names = run_page("docs/testing.md")
    names["test_noisy"](h5_loader)
    names["test_a_file"](h5_file)
    assert names["NoisyTest"]("test_contract").run(unittest.TestResult()).wasSuccessful()


@pytest.mark.slow
def test_troubleshooting():
    assert "unscaled" in run_page("docs/troubleshooting.md")["report"].problems[0]


@pytest.mark.parametrize("page", ["README.md", "docs/troubleshooting.md", "docs/performance.md"])
def test_commands(page):
    lines = re.findall(
        r"^keras-h5seq (.*)", blocks((ROOT / page).read_text("utf-8"), "sh"), re.MULTILINE
    )
    assert lines
    for line in lines:  # `check` finds the images unscaled
        assert main(shlex.split(line, comments=True)) == line.startswith("check")


@pytest.mark.keras
def test_distributed(tmp_path):
    backend = keras.config.backend()
    (code,) = (
        c for title, c in sections("distributed.md").items() if title.lower().startswith(backend)
    )
    code = f"{MODEL}{code}\nprint(int(model.optimizer.iterations.numpy()) > 0)"
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}
    assert run_python(tmp_path, code, env={**env, **LOOPBACK}).endswith("True\n")


def test_remote():
    """Its bucket is one in fsspec's memory, so that no request leaves the process."""
    import fsspec

    fsspec.filesystem("memory").put("train.h5", "/bucket/shards/1.h5")
    names = {}
    exec(blocks((ROOT / "docs/remote.md").read_text("utf-8")).replace("s3://", "memory://"), names)
    with h5py.File("train.h5") as file:
        assert_matches_arrays(names["loader"], file["images"][:], file["labels"][:])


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


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(
        r"^python3 .*/tox$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE
    )
    assert command in (ROOT / ".ci" / "run").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link, _, anchor in re.findall(r"\]\(([^)#:]*)(#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / link if link else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]


# Each of these writes the files of one recipe, and returns the `x` and `y` it should give.


def separate_files(folder):
    write("X_learn.hdf5", data=X)
    write("Y_learn.hdf5", data=Y)
    return X, Y


def shards(folder):
    (folder / "shards").mkdir()
    write("shards/2.h5", data=X[:7], label=Y[:7].astype("f4"))
    write("shards/3.h5", data=X[:0], label=Y[:0])
    write("shards/10.h5", {"compression": "gzip"}, data=X[7:], label=Y[7:].astype("u1"))
    return X, Y


def file_for_each_sample(folder):
    (folder / "runs").mkdir()
    for number in range(40):
        write(f"runs/{number}.h5", epsilon=X[number], energy=Y[number])
    return X, Y


def group_for_each_sample(folder):
    write("scans.h5", **{f"p{number}/image": X[number] for number in range(40)})
    pd.DataFrame({"name": [f"p{n}" for n in range(40)], "label": Y})[::-1].to_csv("labels.csv")
    return X, Y


def labelled(folder):
    kinds = np.arange(40) // 20
    with h5py.File("sounds.h5", "w") as file:
        for number, kind in enumerate(kinds):
            dataset = file.create_dataset(f"{('bell', 'horn')[kind]}/{number}", data=X[number])
            dataset.attrs["speaker"] = number % 5
    return X, kinds


def clips(folder):
    """Most are of the full length, so that they share a bucket and a plain model can take them."""
    with h5py.File("speech.h5", "w") as file:
        for number, row in enumerate(X):
            file[f"clips/{number}"] = row[: 4 if number else 2]
            file[f"clips/{number}"].attrs["speaker"] = "ab"[Y[number]]
    return np.vstack([X[0] * [1, 1, 0, 0], X[1:]]), Y


def pictures(folder):
    images, files = RNG.integers(40, size=(40, 8, 8, 3), dtype="u1"), {}
    for number, image in enumerate(images):
        Image.fromarray(image).save(stream := io.BytesIO(), "PNG")
        files[f"{('cat', 'dog')[number // 20]}/{number}"] = np.void(stream.getvalue())
    write("pets.h5", **files)
    return images / 255, np.arange(40) // 20


def cells(folder):
    table = anndata.AnnData(sparse.csr_matrix(X * (X > 0.5)))
    table.obs["cell_type"] = np.array(["B", "T"])[Y]
    table.write_h5ad("pbmc.h5ad")
    return X * (X > 0.5), Y


def volumes(folder):
    (folder / "ct").mkdir()
    patches = []
    for number in range(2):
        image = RNG.random((4 + number, 5, 4))
        write(f"ct/{number}.h5", image=image, mask=image > 0.5)
        patches += [
            *np.lib.stride_tricks.sliding_window_view(image, (2, 2, 2)).reshape(-1, 2, 2, 2)
        ]
    return np.array(patches), np.array(patches) > 0.5


def episodes(folder):
    parts = {"obs/object": X, "actions": Y}
    write(
        "robot.h5",
        **{
            f"data/demo_{k}/{n}": v[10 * k : 10 * k + 10]
            for k in range(4)
            for n, v in parts.items()
        },
    )
    starts = np.flatnonzero(np.arange(40) % 10 <= 5)
    return np.stack([X[start : start + 5] for start in starts]), Y[starts + 4]


def frames(folder):
    (folder / "frames").mkdir()
    frame = pd.DataFrame({"price": Y, "height": X[:, 1], "width": X[:, 0]})
    frame[:9].to_hdf("frames/1.h5", key="df")
    frame[9:].to_hdf("frames/2.h5", key="df", format="table")
    return X[:, :2], Y


def records(folder):
    events = np.empty(40, [("kind", "i1"), ("mass", "f8"), ("momentum", "f8", 3)])
    events["kind"], events["mass"], events["momentum"] = Y, X[:, 3], X[:, :3]
    write("events.h5", events=events)
    return X, Y


def matlab(folder):
    with h5py.File("data.mat", "w", userblock_size=512) as file:
        file.create_dataset("X", data=X.T, compression="gzip")
        file["y"] = Y[None] * 1.0
    return X, Y


def packed(folder):
    with netCDF4.Dataset("clouds.nc", "w") as file:
        axes = file.createDimension("time", 40), file.createDimension("place", 4)
        height = file.createVariable("height", "i2", axes, zlib=True, fill_value=-1)
        height.scale_factor = 0.001
        height[:] = np.ma.masked_less(X, 0.1)
        heights = height[:].filled(0)
    return heights[:-1], heights[1:]


def indirect(folder):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for start in (0, 20):
        write(f"part{start}.h5", x=X[start : start + 20], y=Y)
        layout[start : start + 20] = h5py.VirtualSource(f"part{start}.h5", "x", (20, 4))
    with h5py.File("index.h5", "w") as file:
        file.create_virtual_dataset("virtual_images", layout)
        file["linked_labels"] = h5py.ExternalLink("part0.h5", "y")
    return X, Y


def archived(folder):
    with zipfile.ZipFile("shards.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(write("1.h5", x=X, y=Y))
    return X, Y


def damaged(folder):
    shards(folder)
    (folder / "shards" / "5.h5").write_bytes(b"cut short")
    return X, Y


def compressed(folder):
    (folder / "compressed").mkdir()
    plugins = [getattr(hdf5plugin, n)() for n in ("Blosc", "Blosc2", "Zstd", "LZ4", "Bitshuffle")]
    built_in = [{"compression": n} for n in ("gzip", "lzf", "szip") if n in h5py.filters.encode]
    for number, options in enumerate(plugins + built_in):
        write(f"compressed/{number}.h5", options, x=X, y=Y)
    return np.tile(X, (number + 1, 1)), np.tile(Y, number + 1)


def ragged(folder):
    tokens = np.array([np.ones(n % 9, "i4") for n in range(40)], h5py.vlen_dtype("i4"))
    write("reviews.h5", tokens=tokens, mood=np.array([b"bad", b"good"])[Y])
    return np.arange(6) < (np.arange(40) % 9)[:, None], Y


def new_file(folder):
    return np.repeat(np.arange(40)[:, None] / 40, 4, axis=1), np.arange(40) % 2


RECIPES = {
    "Inputs and labels in separate files": separate_files,
    "Shards": shards,
    "One file for each sample": file_for_each_sample,
    "One dataset or group for each sample": group_for_each_sample,
    "Labels in attributes and names": labelled,
    "Samples of differing shape": clips,
    "Encoded pictures": pictures,
    "Sparse matrices and groups of columns": cells,
    "Patches of large samples": volumes,
    "Episodes and windows": episodes,
    "pandas frames": frames,
    "Compound records": records,
    "MATLAB 7.3, and samples along another axis": matlab,
    "Packed netCDF4": packed,
    "Virtual datasets and external links": indirect,
    "Compression": compressed,
    "Archives": archived,
    "Damaged files": damaged,
    "Strings and variable-length rows": ragged,
    "Writing new files": new_file,
}


def assert_trains_on(loader, x, y):
    assert_matches_arrays(loader, x, y)
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Flatten(), keras.layers.Dense(y[0].size)]
    model = keras.Sequential(layers + [keras.layers.Reshape(y.shape[1:])] * (y.ndim > 2))
    model.compile(keras.optimizers.SGD(0.02), "mse")
    first, *_, last = model.fit(loader, epochs=3, verbose=0).history["loss"]
    assert last < first


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:1 of 4 files cannot be used")
@pytest.mark.parametrize("title", list(sections("layouts.md"))[1:])
def test_each_layouts_recipe(tmp_path, title):
    x, y = RECIPES[title](tmp_path)
    code, names = sections("layouts.md"), {}
    exec(code[""] + code[title], names)
    assert_trains_on(names["loader"], x, y)


@pytest.mark.slow
def test_encoded_images_are_decoded_in_preprocess():
    def encoded(image):
        stream = io.BytesIO()
        matplotlib.image.imsave(stream, image, format="png")
        return stream.getvalue()

    class Decoded(H5Sequence):
        def preprocess(self, batch, rng, training):
            files, y = batch
            return np.stack([matplotlib.image.imread(io.BytesIO(png))[..., :3] for png in files]), y

    images = RNG.integers(256, size=(40, 2, 2, 3), dtype="u1")
    path = write_h5("png.h5", {"png": [encoded(image) for image in images], "y": Y})
    assert_trains_on(Decoded(path, "png", "y"), images / 255, Y)
    with pytest.raises(Exception, match="Keras cannot take `x`, from 'png' in .*png.h5"):
        keras.Sequential([keras.layers.Dense(1)]).predict(H5Sequence(path, "png"), verbose=0)


@pytest.mark.once
def test_a_hundred_thousand_groups():
    x = RNG.random((100_000, 2))
    write("scans.h5", **{f"p{number}/image": row for number, row in enumerate(x)})
    pd.DataFrame({"label": x[:, 0] > 0.5}).astype(int).to_csv("labels.csv")
    y = pd.read_csv("labels.csv")["label"]
    assert_trains_on(
        H5Sequence("scans.h5", "p*/image", y, stack=True, batch_size=5000), x, y.to_numpy()
    )
