"""What a loader is made of, apart from its subclass. Other modules reach it through `core_of`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from keras_h5seq import arguments, notify
from keras_h5seq.names import counted
from keras_h5seq.order.members import Members
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.order.span import Position
from keras_h5seq.prefetch.prefetch import Prefetch
from keras_h5seq.properties import cached_property
from keras_h5seq.sequence.sources import Sources
from keras_h5seq.sequence.timings import Stopwatch
from keras_h5seq.workers.job import Workers
from keras_h5seq.workers.manager import WorkerManager

L = TypeVar("L", bound="Loader")
F = TypeVar("F", bound=Callable[..., Any])

# The methods of `H5Sequence` that `overrides` may be asked about, by their names.
_default_hooks: dict[str, object] = {}


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a loader has come.

    Attributes:
        position: Where the next `fit(steps_per_epoch=)` goes on from.
        is_resumed: Whether any other loop starts there too, and not at the top of the epoch.
        counter: Gives the row order and the position of the latest loop, as it goes.
        passes: Plain loops that have gone through all of this epoch.
    """

    position: Position
    is_resumed: bool = False
    counter: Callable[[], tuple[RowOrder, Position]] | None = None
    passes: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, (self.position, self.is_resumed)

    @property
    def start(self) -> Position:
        """Where the next loop starts, unless it is that of a `fit(steps_per_epoch=)`."""
        if self.is_resumed:
            return self.position
        return Position(self.position.epoch)


@dataclasses.dataclass(frozen=True)
class Core:
    """A loader's state. It is replaced whole at each change, so that copies stay independent.

    Attributes:
        first_drawn_seed: Under `seed=None`, the seed that was drawn as the loader was made.
        held_out: On the training side of a split by position, the rows of the other side.
        stopwatch: That of the latest training epoch, or else of the latest loop.
        prefetch: In a frozen view, what reads its rows ahead. Any other loader has none.
        read_seconds: In a frozen view, how long the rows of each batch took to read, by its index.
    """

    manager: WorkerManager  # first, and so dropped first: workers end before their files go
    sources: Sources
    row_order: RowOrder
    progress: Progress
    is_training: bool = True
    first_drawn_seed: int | None = None
    held_out: Members | None = None
    stopwatch: Stopwatch | None = None
    prefetch: Prefetch | None = None
    read_seconds: dict[int, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.row_order.require_reachable(self.epoch)

    @property
    def draws_seeds(self) -> bool:
        """Whether the loader was made with `seed=None`."""
        return self.first_drawn_seed is not None

    @cached_property
    def epoch(self) -> int:
        return self.progress.position.epoch


class Loader(keras.utils.PyDataset):
    """The base of `H5Sequence`. The modules that it imports know a loader by this type."""

    # A frozen view shares the `__dict__` of its loader, and keeps its own state in this slot.
    __slots__ = ("_frozen_core",)
    _frozen_core: Core

    @property
    def _core(self) -> Core:
        core: Core | None = getattr(self, "_frozen_core", None) or self.__dict__.get("_core")
        if core is None:
            raise TypeError(
                f"{type(self).__name__}.__init__ must call super().__init__(...) first."
            )
        return core

    @_core.setter
    def _core(self, core: Core) -> None:
        self.__dict__["_core"] = core


def is_initialised(loader: Loader) -> bool:
    return "_core" in vars(loader)


def core_of(loader: Loader) -> Core:
    return loader._core


def change(loader: Loader, **changes: Any) -> None:
    """Replace some fields of the loader's `Core`. Through a frozen view, it changes the loader."""
    loader._core = dataclasses.replace(vars(loader)["_core"], **changes)


def note_progress(loader: Loader, **changes: Any) -> None:
    """Replace some fields of the loader's `Progress`."""
    change(loader, progress=dataclasses.replace(loader._core.progress, **changes))


def note_stopwatch(loader: Loader, stopwatch: Stopwatch) -> None:
    """Have `loader.timings` follow a new loop, unless that would hide a training epoch."""
    latest = loader._core.stopwatch
    if stopwatch.is_training or latest is None or not latest.is_training:
        change(loader, stopwatch=stopwatch)


def view_of(loader: L, row_order: RowOrder, epoch: int | None = None, **changes: Any) -> L:
    """A loader with another row order, at the top of an epoch. It shares all else with this one."""
    # Not `copy.copy`, which would lose whatever a subclass's `__getstate__` leaves out.
    view = object.__new__(type(loader))
    view.__dict__.update(vars(loader))
    if epoch is None:
        epoch = loader._core.epoch
    view._core = dataclasses.replace(
        loader._core,
        row_order=row_order,
        progress=Progress(Position(epoch)),
        stopwatch=None,
        prefetch=None,
        **changes,
    )
    return view


def frozen_view(loader: L, epoch: int, row_order: RowOrder, prefetch: Prefetch) -> L:
    """The loader, held in one epoch of one row order, whatever is set on it meanwhile.

    The attributes of a subclass are the loader's own, so a change on either side shows on both.
    """
    view: L = object.__new__(_without_finalizer(type(loader)))
    view.__dict__ = loader.__dict__
    view._frozen_core = dataclasses.replace(
        loader._core,
        row_order=row_order,
        progress=Progress(Position(epoch)),
        prefetch=prefetch,
        read_seconds={},
    )
    return view


def _without_finalizer(kind: type) -> type:
    """`kind`, or a subclass whose `__del__` leaves alone the files that the loader still needs."""
    if not hasattr(kind, "__del__"):
        return kind
    return type(kind.__name__, (kind,), {"__del__": lambda self: None})


def unsharded(loader: L) -> L:
    """The view with the rows of all shards."""
    row_order = loader._core.row_order
    if not row_order.shards:
        return loader
    return view_of(loader, row_order.replace(shards=()))


def default_hook(method: F) -> F:
    """Marks a method of `H5Sequence` as the one that a user's own replaces."""
    _default_hooks[method.__name__] = method
    return method


def overrides(loader: Loader, method: str) -> bool:
    """Whether a subclass, or the instance, has its own version of a method of `H5Sequence`."""
    return getattr(type(loader), method) is not _default_hooks[method] or method in loader.__dict__


def has_hooks(loader: Loader) -> bool:
    """Whether code of the user's makes or changes the loader's batches."""
    return overrides(loader, "preprocess") or overrides(loader, "__getitem__")


def validate_workers(count: Any, use_multiprocessing: Any, max_queue_size: Any) -> Workers:
    if not isinstance(count, str):
        count = arguments.integer("workers", count, minimum=0)
    elif count != "auto":
        raise ValueError(f"`workers` must be a number or 'auto', but got {count!r}.")
    depth = arguments.integer("max_queue_size", max_queue_size, minimum=1)
    return Workers(count, bool(use_multiprocessing), depth)


def workers_of(loader: Loader) -> Workers:
    """The workers that the loader asks for now. Users may set them at any time."""
    return validate_workers(loader._workers, loader.use_multiprocessing, loader.max_queue_size)


def shortfall_of(ordered: Loader) -> str | None:
    """A message if a subclass's `__len__` stops short of an ordered view's last rows."""
    row_order = ordered._core.row_order
    count = ordered.num_batches
    if count >= row_order.num_batches:
        return None
    left_out = row_order.num_samples - count * row_order.batch_size
    return (
        f"{type(ordered).__name__}.__len__ gives {count:,} batches, but {row_order.num_samples:,} "
        f"rows make {row_order.num_batches:,}, so predict() and evaluate() leave out the last "
        f"{counted(left_out, 'row')}. Delete `__len__`. To train on full batches only, pass "
        "drop_remainder=True."
    )


def warn_of_shortfall(ordered: Loader) -> None:
    if message := shortfall_of(ordered):
        notify.warn(message)
