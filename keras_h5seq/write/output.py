"""New HDF5 files: laid out to shuffle fast, and in place only once whole."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import h5py
import hdf5plugin
import numpy as np

from keras_h5seq.io import scratch
from keras_h5seq.io.archives.members import Member
from keras_h5seq.io.file import File
from keras_h5seq.io.local import LocalFile
from keras_h5seq.write.sink import Sink

COMPRESSIONS = ("gzip", "lzf", "zstd", "lz4", "blosc")
CHUNK_BYTES = 2**20
# Compressed on its own, a smaller row saves less than its entry in the chunk index takes.
_SMALLEST_COMPRESSED_ROW = 256
_MOST_ROWS_IN_CHUNK = 4096


def filter_options(compression: object) -> dict[str, Any]:
    """The options of `create_dataset` for the argument `compression`."""
    if compression is None:
        return {}
    if compression not in COMPRESSIONS:
        raise ValueError(
            f"`compression` must be None or one of {', '.join(COMPRESSIONS)}, but got "
            f"{compression!r}."
        )
    if compression == "blosc":  # which shuffles bytes itself
        return dict(hdf5plugin.Blosc())
    if compression == "zstd":
        return {"shuffle": True, **hdf5plugin.Zstd()}
    if compression == "lz4":
        return {"shuffle": True, **hdf5plugin.LZ4()}
    return {"shuffle": True, "compression": compression}


def chunk_height(row_bytes: int) -> int:
    """The rows in one chunk of a plain dataset that can grow."""
    return max(1, min(CHUNK_BYTES // row_bytes, _MOST_ROWS_IN_CHUNK))


def fast_layout(
    shape: tuple[int, ...], dtype: np.dtype[Any], filters: dict[str, Any], *, grows: bool = False
) -> dict[str, Any]:
    """`create_dataset` options with which reading a row decodes that row and no other."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    options: dict[str, Any] = {}
    if grows:
        options["maxshape"] = (None, *shape[1:])
    if not shape or not row_bytes or not (shape[0] or grows):
        return options
    if filters and _SMALLEST_COMPRESSED_ROW <= row_bytes < 2**30 and not dtype.hasobject:
        options["chunks"] = (1, *shape[1:])
        options |= filters
        options["shuffle"] = filters.get("shuffle", False) and dtype.base.itemsize > 1
    elif grows:
        options["chunks"] = (chunk_height(row_bytes), *shape[1:])
    return options


def require_not_a_source(path: str, sources: Iterable[File]) -> None:
    """Raise if writing `path` would replace one of the files that are being read."""
    if not os.path.exists(path):
        return
    for source in sources:
        while isinstance(source, Member):
            source = source.archive.file
        if isinstance(source, LocalFile) and os.path.samefile(path, source.path):
            raise ValueError(
                f"{path} is one of the sources, which are never changed. Name another."
            )


@contextlib.contextmanager
def new_file(
    path: str, overwrite: bool, remedy: str
) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """A file to fill, which appears at `path` if the block succeeds, and otherwise never.

    With it comes a check to call after each write, which raises if the disk has failed.

    Args:
        remedy: How the user allows an existing file to be replaced.
    """
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    if os.path.isdir(target):
        raise IsADirectoryError(f"{path} is a folder. Name the file to write.")
    exists = FileExistsError(f"{path} exists already. Choose another path, or pass {remedy}.")
    if os.path.lexists(target) and not overwrite:
        raise exists
    os.makedirs(folder, exist_ok=True)
    prefix = f".{name[:40]}.part-"
    scratch.remove_abandoned(folder, prefix)
    with scratch.draft(os.path.join(folder, prefix)) as draft:
        with io.FileIO(draft, "x+") as stream:
            sink = Sink(stream)
            check = functools.partial(_require_no_failure, sink, path)
            with h5py.File(sink, "w", rdcc_nbytes=CHUNK_BYTES) as file:
                yield file, check
            sink.sync()
            check()
        try:
            is_published = scratch.publish(draft, target, overwrite=overwrite)
        except PermissionError as error:
            raise PermissionError(
                f"{path} cannot be replaced ({error.strerror}), and is as it was. Windows "
                "refuses while a file is open or mapped: close() the loaders and arrays that "
                "read it, and other programs too, or choose another path."
            ) from error
        if not is_published:
            raise exists


def _require_no_failure(sink: Sink, path: str) -> None:
    if failure := sink.failure:
        raise OSError(
            failure.errno,
            f"{path} could not be written: {failure.strerror}. Nothing was left "
            "there. Make room, or choose another place",
        )
