"""The code in the README and the docs runs, and their links lead somewhere."""

import json
import re
import shlex
import unittest

import h5py
import keras
import numpy as np
import pytest
from helpers import LOOPBACK, ROOT, run_python
from manual import MODEL, PAGES, X, Y, blocks, run_page, run_section, sections

from keras_h5seq import H5Array, check
from keras_h5seq.cli.main import main
from keras_h5seq.testing import assert_loader_contract, assert_matches_arrays

NEW_MODEL = ("model.fit", "build_model().fit")


@pytest.mark.keras
def test_the_readmes_example_is_whole_passes_check_and_learns():
    names = {}
    exec(blocks((ROOT / "README.md").read_text("utf-8")), names)
    assert not check(names["train"]).problems
    assert not check(names["train"], names["model"]).problems
    assert np.mean(names["predictions"].argmax(axis=-1) == names["val"].targets()) > 0.9


@pytest.mark.keras
def test_the_guide_is_whole():
    names = {}
    exec(blocks((ROOT / "docs/guide.md").read_text("utf-8")), names)
    assert names["data"].get_state() == json.loads(names["saved"])
    assert names["train"].timings.total > 0
    assert isinstance(names["standardised"], H5Array)
    with h5py.File("train.h5") as file:
        images = file["images"][:]
    np.testing.assert_allclose(names["channel_means"], images.mean(axis=(0, 1, 2)))
    assert names["reader"].history.history["val_loss"][0] > 0
    rows = H5Array("embeddings.h5", "row")[:]
    np.testing.assert_allclose(names["embeddings"], images[rows].reshape(-1, 48) / 255, 1e-6)
    answers = keras.saving.load_model("served.keras").predict(images, verbose=0)
    np.testing.assert_allclose(answers, names["served"].predict(names["data"], verbose=0), 1e-4)


@pytest.mark.keras
def test_a_hand_written_sequence_and_its_successor_agree():
    names = run_section("migrating.md", "From a hand-written Sequence", [NEW_MODEL])
    old = names["Old"]("train.h5", training=False)
    x, y = (np.concatenate([old[index][part] for index in range(len(old))]) for part in (0, 1))
    assert_matches_arrays(names["new"].subset(slice(len(x))), x, y)
    assert_loader_contract(names["new"])


@pytest.mark.keras
@pytest.mark.parametrize(
    ("title", "folder"),
    [("Colab and Google Drive", "/content/drive/MyDrive"), ("Clusters", "/shared/project")],
)
def test_hosts(tmp_path, monkeypatch, title, folder):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    here = tmp_path.as_posix()
    names = run_section("hosts.md", title, [(folder, here), ("/local/scratch", here)])
    assert names["train"].epoch == 3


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
    names["test_digits"](h5_file)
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
