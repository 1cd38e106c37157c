"""Opening a dataset with h5py in order to read its rows, and keeping it open where that is safe."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator

import h5py

from keras_h5seq.index.dataset import Dataset
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import open_apart, open_hdf5
from keras_h5seq.names import encoded
from keras_h5seq.readers.resolved_vds import needs_resolving, open_resolved

_DATASETS_KEPT_OPEN = 64


@contextlib.contextmanager
def open_dataset(dataset: Dataset, files: tuple[File, ...]) -> Iterator[h5py.Dataset]:
    """The dataset in h5py. `files` are all those that its values depend on."""
    writer = max(file.writer for file in files)
    if writer:  # no handle is kept on such a file: a fork would write to it on letting go
        with contextlib.ExitStack() as stack:
            yield _open_beside_writer(dataset, files, writer, stack)
        return
    kept: dict[object, h5py.Dataset] = dataset.origin.handle("datasets", dict)
    name = (dataset.key, files)
    handle = kept.get(name)
    if handle is None:
        if len(kept) >= _DATASETS_KEPT_OPEN:
            kept.clear()
        handle = kept.setdefault(name, _open(dataset, files))
    yield handle


def _open(dataset: Dataset, files: tuple[File, ...]) -> h5py.Dataset:
    origin = dataset.origin
    if needs_resolving(dataset):
        open_path = functools.partial(open_hdf5, locking=origin.locking)
        return open_resolved(dataset, _despite_writers, open_path)
    if len(files) == 1:
        root = origin.handle("hdf5 for rows", origin.hdf5_for_rows)
    else:
        root = origin.handle("hdf5", lambda: _despite_writers(origin))
    return root[encoded(dataset.key)]


def _open_beside_writer(
    dataset: Dataset, files: tuple[File, ...], writer: int, stack: contextlib.ExitStack
) -> h5py.Dataset:
    """Open a dataset of a file that process `writer` has open for writing. `stack` closes it."""
    is_self_contained = len(files) == 1 and not needs_resolving(dataset)

    def open_path(path: str) -> h5py.File:
        if writer == os.getpid():
            return stack.enter_context(open_hdf5(path, dataset.origin.locking))
        return stack.enter_context(open_apart(path, is_self_contained=is_self_contained))

    if needs_resolving(dataset):
        return open_resolved(dataset, lambda file: open_path(file.path), open_path)
    return open_path(dataset.origin.path)[encoded(dataset.key)]


def _despite_writers(file: File) -> h5py.File:
    """Open a file even if it is locked. Its fingerprint tells whether it has changed."""
    return file.hdf5(despite_writers=True)
