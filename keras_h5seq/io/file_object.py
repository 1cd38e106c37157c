"""A source of bytes as a Python file, for h5py and for the readers of archives."""

from __future__ import annotations

import io
import os
from typing import Any

import h5py
import numpy as np

from keras_h5seq import collector
from keras_h5seq.io.file import ByteSource, File
from keras_h5seq.io.h5py_files import HDF5_ERRORS, explain


class FileObject(io.RawIOBase):
    def __init__(self, file: ByteSource) -> None:
        self._file = file
        self._position = 0

    def __repr__(self) -> str:
        return "a remote or archived file"  # h5py takes this for its name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError(22, "Invalid argument")
        self._position = position
        return position

    def readinto(self, target: Any) -> int:
        target = memoryview(target).cast("B")
        size = max(0, min(len(target), self._file.size - self._position))
        if size:
            # h5py holds its one lock meanwhile. The thread that fetches the bytes would wait for
            # that lock if it collected an h5py object.
            with collector.paused():
                (piece,) = self._file.pieces(np.array([self._position]), np.array([size]))
            target[:size] = piece
        target[size:] = bytes(len(target) - size)  # HDF5 expects zeros past the end
        self._position += size
        return size


def open_as_hdf5(file: File, stream: FileObject) -> h5py.File:
    """Open `stream`, which reads `file`, or raise an `OSError` that gives the cause."""
    try:
        return h5py.File(stream, "r", rdcc_nbytes=0)
    except HDF5_ERRORS as error:
        holder, _ = file.location()
        if holder.path in str(error):  # reading failed, and the message is already ours
            raise
        head = FileObject(file).read(512) or b""
        raise explain(file.path, error, head, file.size) from error
