"""The code in the README and the docs runs, and their links lead somewhere."""

import re
import shlex
import unittest

import h5py
import keras
import pytest
from helpers import LOOPBACK, ROOT, run_python
from manual import MODEL, PAGES, X, Y, blocks, run_page, sections

from keras_h5seq.cli.main import main
from keras_h5seq.testing import assert_matches_arrays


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
