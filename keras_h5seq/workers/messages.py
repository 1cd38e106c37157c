"""What a worker process and its parent say to each other.

The worker says `Ready` once, and then answers each `Make`, in turn, with a `Reply`.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from keras_h5seq.workers.failures import WorkerFailure
from keras_h5seq.workers.slots import PackedBatch


class AddJob(NamedTuple):
    """A pickled job, the pickled pieces that the worker lacks, and the keys of those to keep."""

    job: int
    body: bytes
    new_pieces: bytes
    kept_pieces: set[Hashable]


class DropJob(NamedTuple):
    job: int


class AddSlot(NamedTuple):
    """A new slot. Its descriptor travels on a socket of its own."""

    slot: int


class Make(NamedTuple):
    job: int
    number: int
    slot: int | None


class Ready(NamedTuple):
    pass


class Skipped(NamedTuple):
    """The batch's job was dropped before its turn."""


WorkerRequest = AddJob | DropJob | AddSlot | Make
Reply = PackedBatch | WorkerFailure | Skipped
