"""The fixtures that pytest finds on install.

Every test run in the environment loads this module, so it imports nothing until a fixture is used.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from keras_h5seq import H5Sequence


@pytest.fixture
def h5_file(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """`h5_file(**arrays)` writes a new HDF5 file with those datasets and returns its path."""
    from keras_h5seq import write_h5

    folder = tmp_path_factory.mktemp("h5_file")
    numbers = itertools.count()

    def make(**arrays: Any) -> Path:
        return write_h5(folder / f"data{next(numbers)}.h5", arrays)

    return make


@pytest.fixture
def h5_loader(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., H5Sequence]]:
    """`h5_loader(x, y=None, *, cls=H5Sequence, **options)` gives a loader on a real file."""
    from keras_h5seq.sequence.core import is_initialised
    from keras_h5seq.testing import make_loader

    folder = tmp_path_factory.mktemp("h5_loader")
    loaders = []

    def make(x: Any, y: Any = None, **options: Any) -> H5Sequence:
        loader: H5Sequence = make_loader(folder, x, y, **options)
        loaders.append(loader)
        return loader

    yield make
    for loader in loaders:
        if is_initialised(loader):  # a broken subclass under test may never have opened any
            loader.close()
