"""Sending a job to a process that lasts, without sending its large arrays in every epoch."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import pickle
from collections.abc import Hashable
from typing import Any

import cloudpickle
import numpy as np

# An array of this many bytes or more is a piece.
_LARGE = 2**20
_HASHED_AT_ONCE = 2**24

# In a worker, the pieces that it has been given.
received: dict[Hashable, Any] = {}


@dataclasses.dataclass(frozen=True)
class SerializedJob:
    """A pickle that refers to large arrays, its `pieces`, by key. A worker gets each only once."""

    body: bytes
    pieces: dict[Hashable, Any]


def pack(job: object) -> SerializedJob:
    """Pickle a job. Raises whatever pickling raises."""
    try:
        return _packed(job, _ByValue)
    except Exception:
        # cloudpickle copies the globals that a script's class uses, and one may be a lock or an
        # open file. By name, the class is found again when the worker imports the script.
        return _packed(job, _ByName)


class _ByName(pickle.Pickler):
    """A pickler that sets pieces aside, and refers to classes and functions by their names."""

    pieces: dict[Hashable, Any]

    def reducer_override(self, item: Any) -> Any:
        key = _key_of(item)
        if key is None:
            return getattr(super(), "reducer_override", lambda _: NotImplemented)(item)
        self.pieces[key] = item
        return _piece, (key,)


class _ByValue(_ByName, cloudpickle.Pickler):
    """The same, but it copies the classes and functions of a script or a notebook."""


def _packed(job: object, kind: type[_ByName]) -> SerializedJob:
    stream = io.BytesIO()
    pickler = kind(stream, protocol=5)
    pickler.pieces = {}
    pickler.dump(job)
    return SerializedJob(stream.getvalue(), pickler.pieces)


def _key_of(item: Any) -> Hashable | None:
    """The key of a piece; None for anything else."""
    if type(item) not in (np.ndarray, np.memmap) or item.nbytes < _LARGE or item.dtype.hasobject:
        return None
    if isinstance(item, np.memmap) and item.mode == "r":  # it cannot change, and may be huge
        return id(item), item.filename, item.ctypes.data, item.shape, item.strides
    digest = hashlib.sha256()
    step = max(1, _HASHED_AT_ONCE * len(item) // item.nbytes)
    for start in range(0, len(item), step):
        digest.update(np.ascontiguousarray(item[start : start + step]).view(np.uint8).data)
    return digest.digest(), item.shape, str(item.dtype)


def _piece(key: Hashable) -> Any:
    return received[key]
