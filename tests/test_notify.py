import io
import sys

import numpy as np
import pytest

from keras_h5seq import notify


class Stream(io.StringIO):
    is_terminal = False

    def isatty(self):
        return self.is_terminal


@pytest.mark.parametrize("place", ["terminal", "notebook", "log"])
def test_long_work_shows_progress_only_where_someone_watches(h5_loader, monkeypatch, place):
    stream = Stream()
    stream.is_terminal = place == "terminal"
    monkeypatch.setattr(notify, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stdout" if place == "notebook" else "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    loader = h5_loader(np.ones((9, 2)), np.ones(9))
    loader.stats()
    loader.targets()
    titles = ["Writing x", "Scanning files", "Reading all rows", "Reading targets", "100%"]
    assert [title in stream.getvalue() for title in titles] == [place != "log"] * 5


def test_short_work_shows_nothing(monkeypatch):
    stream = Stream()
    stream.is_terminal = True
    monkeypatch.setattr(notify, "QUIET_SECONDS", 1e9)
    monkeypatch.setattr(sys, "stderr", stream)
    with notify.progress("Working", 2) as advance:
        advance(2)
    assert stream.getvalue() == ""
