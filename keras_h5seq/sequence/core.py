"""What a loader is made of, apart from its subclass. Other modules reach it through `core_of`."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np

from keras_h5seq import arguments, machine
from keras_h5seq.array.views.pad import Padded, require_room
from keras_h5seq.names import counted
from keras_h5seq.order.members import Members
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.order.span import Bookmark, Position
from keras_h5seq.prefetch.prefetch import Prefetch, RowPrefetch
from keras_h5seq.properties import cached_property
from keras_h5seq.sequence.sources import Sources, read_order_of
from keras_h5seq.sequence.timings import Stopwatch
from keras_h5seq.workers.job import Workers
from keras_h5seq.workers.manager import WorkerManager

L = TypeVar("L", bound="Loader")
F = TypeVar("F", bound=Callable[..., Any])

# The methods of `H5Sequence` that `overrides` may be asked about, by their names.
_default_hooks: dict[str, object] = {}


class Origin(enum.Enum):
    """What has brought a loader to its position."""

    NEW = "it was made there"
    LOOP = "the end of the epoch before"
    PASS = "a plain loop, which has moved on as it began"
    USER = "the user has set the epoch"
    STATE = "the user has set a state"


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a loader has come.

    Attributes:
        position: Where the next `fit(steps_per_epoch=)` goes on from, or any loop after a state.
        bookmark: The same place, as it was counted by a state or by a `fit` whose batches are not
            the loader's own. A later `fit` with those batches goes on from it exactly.
        counter: Gives the place of the latest loop, as it goes.
        has_passed: Says whether this epoch's latest plain loop was more than a look at one batch.
    """

    position: Position
    origin: Origin = Origin.NEW
    bookmark: Bookmark | None = None
    counter: Callable[[], Bookmark] | None = None
    has_passed: Callable[[], bool] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        origin = Origin.LOOP if self.origin is Origin.PASS else self.origin
        return Progress, (self.position, origin, self.bookmark)

    @property
    def start(self) -> Position:
        """Where the next loop of the user's own starts."""
        if self.origin is Origin.STATE:
            return self.position
        return Position(self.position.epoch)


@dataclasses.dataclass(frozen=True)
class Core:
    """A loader's state. It is replaced whole at each change, so that copies stay independent.

    Attributes:
        is_shuffle_explicit: Whether the user has passed or set `shuffle`.
        first_drawn_seed: Under `seed=None`, the seed that was drawn as the loader was made.
        held_out: On the training side of a split by position, the rows of the other side.
        stopwatch: That of the latest training epoch, or else of the latest loop.
        prefetch: In a frozen view, what reads its rows ahead. Any other loader has none.
        read_seconds: In a frozen view, how long the rows of each batch took to read, by its index.
        rngs: In a frozen view, unused generators for the `preprocess` of coming batches, by index.
    """

    manager: WorkerManager  # first, and so dropped first: workers end before their files go
    sources: Sources
    row_order: RowOrder
    progress: Progress
    is_training: bool = True
    is_shuffle_explicit: bool = False
    first_drawn_seed: int | None = None
    held_out: Members | None = None
    stopwatch: Stopwatch | None = None
    prefetch: Prefetch | None = None
    read_seconds: dict[int, float] = dataclasses.field(default_factory=dict)
    rngs: dict[int, np.random.Generator] = dataclasses.field(default_factory=dict)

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
        rngs={},
        **changes,
    )
    return view


def frozen_view(loader: L, epoch: int, row_order: RowOrder, prefetch: Prefetch | None = None) -> L:
    """The loader, held in one epoch of one row order, whatever is set on it meanwhile.

    The attributes of a subclass are the loader's own, so a change on either side shows on both.
    """
    view: L = object.__new__(_without_finalizer(type(loader)))
    view.__dict__ = loader.__dict__
    view._frozen_core = dataclasses.replace(
        loader._core,
        row_order=row_order,
        progress=Progress(Position(epoch)),
        prefetch=prefetch or RowPrefetch(read_order_of(row_order)),
        read_seconds={},
        rngs={},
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


def floatx_on_reading(loader: Loader) -> str | None:
    """The type to which floats may be cast as they are read; None if more is done to them."""
    if overrides(loader, "preprocess") or loader._core.sources.has_computed_views:
        return None
    floatx: str = keras.config.floatx()
    return floatx if floatx.startswith("float") else None  # bfloat16 is none of NumPy's own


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
        f"rows make {row_order.num_batches:,}, so predict() and evaluate() would miss the last "
        f"{counted(left_out, 'row')}. Delete `__len__`. To train on full batches only, pass "
        "drop_remainder=True."
    )


def require_all_rows(ordered: Loader) -> None:
    if message := shortfall_of(ordered):
        raise ValueError(message)


def validate_order(row_order: RowOrder, sources: Sources) -> None:
    """Raise unless `row_order` has batches, and one of them fits in memory."""
    if not row_order.has_batches:
        raise ValueError(
            f"A loader needs at least one batch, but this one has {row_order.num_samples or 'no'} "
            f"rows of {sources.label('x')}, at batch_size={row_order.batch_size} with "
            f"drop_remainder={row_order.drop_remainder}. Pick more rows, or keep the short batch."
        )
    if row_order.mix and row_order.batch_size % row_order.mix.together:
        raise ValueError(
            f"Under mix(together={row_order.mix.together}), `batch_size` must be a multiple of "
            f"that, but is {row_order.batch_size}."
        )
    largest = row_order.batch_size
    if not row_order.chain_steps:
        largest = min(largest, row_order.num_samples)
    for _, source in sources.named:
        if isinstance(source, Padded):
            require_room(source, largest)
    machine.require_memory(
        largest * sources.row_bytes,
        f"A batch of {largest:,} rows of {sources.label('x')}",
        "Lower `batch_size`, or read part of each sample with `select` or patches().",
    )
