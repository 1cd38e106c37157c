"""Keeping workers from repeating random draws.

A worker process has a copy of each generator, so two workers would make the same draws, and again
in each epoch. The global generators are seeded anew. Any other that outlives a batch is watched,
and its first use sends the work to threads, which share the original.
"""

from __future__ import annotations

import gc
import itertools
import pickle
import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from keras_h5seq import notify
from keras_h5seq.workers.job import NeedsThreads

_BACKENDS = ("jax", "jaxlib", "tensorflow", "torch")
# `spawn` leaves the state of a NumPy generator as it is, and counts in its `SeedSequence`.
_GENERATORS = (np.random.BitGenerator, np.random.SeedSequence, random.Random)
_ADVICE = "Draw from the `rng` argument of `preprocess` to keep the processes."


class GeneratorWatch:
    """In a worker process, watches the generators that were inherited, imported or unpickled.

    It holds each with its state: those found with the first job for good, and later ones by job.
    """

    def __init__(self) -> None:
        self._lasting: list[tuple[Any, bytes]] | None = None
        self._by_job: dict[int, list[tuple[Any, bytes]]] = {}

    def add(self, job: int) -> None:
        """Look for generators once a job has been loaded. Importing it may have set seeds."""
        _seed_globals()
        global_generators = (np.random.get_bit_generator(), random.random.__self__)  # type: ignore[attr-defined]
        tracked = gc.get_objects()
        generators = _torch_generators(tracked)
        for item in tracked:
            kind = type(item)
            if _is_keras_generator(kind):
                item.next = _refuse_keras_draw
            elif _is_tensorflow_generator(kind):
                item.skip = _refuse_tensorflow_draw  # which every draw calls
            elif _has_state(kind) and item not in global_generators:
                generators.append(item)
        found = [(generator, _state_of(generator)) for generator in generators]
        if self._lasting is None:
            self._lasting = found
        else:
            self._by_job[job] = found

    def drop(self, job: int) -> None:
        self._by_job.pop(job, None)

    def check(self, job: int) -> None:
        """Raise `NeedsThreads` if the latest batch drew from a watched generator."""
        for generator, state in (*(self._lasting or ()), *self._by_job.get(job, ())):
            if _state_of(generator) != state:
                raise _kept_generator(_name_of(generator))


class CallTrace:
    """Makes one batch with a profiler on, to see what it calls.

    Attributes:
        backend: The first of JAX, TensorFlow and torch that ran, if any did.
        has_keras_draw: Whether it drew from a Keras seed generator that existed before.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        self.backend = ""
        self.has_keras_draw = False
        self._new_generators: set[int] = set()
        before = sys.getprofile()
        if before is None:  # else the user is profiling, and that profiler could not be put back
            sys.setprofile(self._note)
        try:
            self.batch = make()
        finally:
            if before is None:
                sys.setprofile(None)

    def _note(self, frame: FrameType, event: str, _: Any) -> None:
        if event != "call":
            return
        package = notify.package_of(frame)
        if not self.backend and package in _BACKENDS:
            self.backend = package
        function = frame.f_code.co_name
        if package != "keras" or function not in ("__init__", "next"):
            return
        owner = frame.f_locals.get("self")
        if not _is_keras_generator(type(owner)):
            return
        if function == "__init__":
            self._new_generators.add(id(owner))
        elif id(owner) not in self._new_generators:
            self.has_keras_draw = True


def _seed_globals() -> None:
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    eager = sys.modules.get("tensorflow.python.eager.context")
    if eager and (context := eager.context_safe()):
        # Not `tf.random.set_seed`: that also clears the runtime's caches, which can crash a fork.
        context._seed = random.getrandbits(31)
        context._rng = random.Random()


def _has_state(kind: type) -> bool:
    """Whether this is a generator of NumPy's or Python's whose copies would draw alike."""
    return issubclass(kind, _GENERATORS) and kind is not random.SystemRandom


def _is_keras_generator(kind: type) -> bool:
    return kind.__name__ == "SeedGenerator" and kind.__module__.startswith("keras")


def _is_tensorflow_generator(kind: type) -> bool:
    return kind.__name__ == "Generator" and kind.__module__.startswith("tensorflow")


def _torch_generators(tracked: list[Any]) -> list[Any]:
    """torch's generators, but for the global one.

    The garbage collector does not track them, nor a dict or a tuple that holds only such objects.
    So they are sought among what the tracked objects refer to.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    found = {}
    holders = tracked
    while holders:
        untracked = list(itertools.filterfalse(gc.is_tracked, gc.get_referents(*holders)))
        found.update({id(item): item for item in untracked if type(item) is torch.Generator})
        holders = [item for item in untracked if type(item) in (dict, tuple)]
    found.pop(id(torch.default_generator), None)
    return list(found.values())


def _kept_generator(name: str) -> NeedsThreads:
    return NeedsThreads(
        f"The loader draws from a {name} that it keeps between batches, and each worker process "
        f"would repeat the same draws. {_ADVICE}"
    )


def _refuse_tensorflow_draw(*_: Any, **__: Any) -> None:
    raise _kept_generator("tf.random.Generator")


def _refuse_keras_draw(*_: Any, **__: Any) -> None:
    raise NeedsThreads(
        "The loader calls a random Keras layer or keras.random, and each worker process would "
        f"repeat the same draws. {_ADVICE} Or pass use_multiprocessing=False to start on threads."
    )


def first_refusal(error: BaseException) -> BaseException:
    """The `NeedsThreads` that led to `error`, or else `error` itself.

    A Keras layer raises a new exception for any that passes through it, with a text of its own.
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, NeedsThreads):
            error = cause
        cause = cause.__context__
    return error


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.SeedSequence):
        return pickle.dumps(generator.n_children_spawned)
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps(generator.state)
    return bytes(generator.get_state().numpy())


def _name_of(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return "random.Random"
    if isinstance(generator, np.random.BitGenerator | np.random.SeedSequence):
        return "NumPy generator"
    return "torch.Generator"
