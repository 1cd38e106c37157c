"""The rules that a subclass must keep for training to be right with any workers."""

from __future__ import annotations

import dataclasses
import io
import pickle
import random
from typing import Any

import keras
import numpy as np

from keras_h5seq import H5Array, H5Sequence
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.rows import Array, Rows
from keras_h5seq.sequence import nests
from keras_h5seq.sequence.core import Core, change, core_of, is_initialised, shortfall_of

_BATCHES_TRIED = 24
_EPOCHS_TRIED = 2


def assert_loader_contract(loader: H5Sequence) -> None:
    """Assert that a loader, usually of your own subclass, trains the same under any workers.

    It reads up to 24 batches, twice each, in two epochs and in the `ordered()` view, on a copy.
    It fails for global randomness, state changed by reading, attributes that cannot be pickled,
    inputs and targets of unequal length, shapes or dtypes that drift, random draws in evaluation,
    a `__len__` that leaves rows out, and a forgotten `super()`.
    """
    __tracebackhide__ = True
    name = type(loader).__name__
    _require(is_initialised(loader), f"{name}.__init__ must call super().__init__(...).")
    twin = _as_a_worker_gets_it(loader)
    if shortfall := shortfall_of(twin.ordered()):
        raise AssertionError(shortfall)
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        forms: dict[str, tuple[Any, ...]] = {}
        for _ in range(_EPOCHS_TRIED):
            epoch = twin.epoch
            twin.on_epoch_begin()
            _check_epoch(twin, forms)
            twin.on_epoch_end()
            _require(
                twin.epoch == epoch + 1,
                f"{name}.on_epoch_end must call super().on_epoch_end() once, which reshuffles the "
                f"rows, but the epoch went from {epoch} to {twin.epoch}.",
            )
        _check_epoch(twin.ordered(), {})
        _check_evaluation(twin.ordered())
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _require(condition: bool, message: str) -> None:
    __tracebackhide__ = True
    if not condition:
        raise AssertionError(message)


def _pickled(value: Any, kept: list[Any], *, by_variables: bool = False) -> bytes:
    """Pickle `value`. Lazy arrays and loader classes are not pickled, but added to `kept`.

    A test may define its loader class locally, where pickle would not find it.

    Args:
        by_variables: Whether a Keras layer stands for the values of its variables alone. Its own
            pickle is an archive that holds the time, and the shapes that it has been called on.
    """

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | list[bytes] | None:
            if by_variables and isinstance(item, keras.layers.Layer):
                return [variable.numpy().tobytes() for variable in item.variables]
            is_loader_class = isinstance(item, type) and H5Sequence in item.__mro__
            if not is_loader_class and not isinstance(item, H5Array | Lazy):
                return None
            kept.append(item)
            return len(kept) - 1

    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()


def _as_a_worker_gets_it(loader: H5Sequence) -> H5Sequence:
    """A copy of the loader that has been through pickle."""
    __tracebackhide__ = True
    kept: list[Any] = []

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return kept[number]

    try:
        twin: H5Sequence = Unpickler(io.BytesIO(_pickled(loader, kept))).load()
    except Exception as error:  # pickling raises whatever the object at fault chooses
        culprits = [f"self.{name}" for name, state in _attributes(loader).items() if state is None]
        raise AssertionError(
            f"Worker processes need to pickle the loader, but {', '.join(culprits) or 'it'} cannot "
            f"be pickled: {error}. Keep paths, H5Arrays and module-level functions in attributes, "
            "not open files, locks or lambdas."
        ) from error
    return twin


def _attributes(loader: H5Sequence) -> dict[str, Any]:
    """Each attribute that pickling would send, as bytes; None for one that cannot be sent."""
    state = loader.__getstate__() if hasattr(loader, "__getstate__") else None
    if not isinstance(state, dict):
        state = vars(loader)
    found: dict[str, Any] = {}
    for name, value in state.items():
        if isinstance(value, Core):  # which is too large to pickle at each batch
            found[name] = (id(value.sources), value.epoch, value.row_order.batch_size)
            continue
        try:
            found[name] = _pickled(value, kept=[], by_variables=True)
        except Exception:
            found[name] = None
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class _WatchedOrder(RowOrder):
    """Notes which batches are asked for. With `is_redrawn`, `preprocess` gets another `rng`."""

    asked: list[int] = dataclasses.field(default_factory=list)
    is_redrawn: bool = False

    def preprocess_rng(self, epoch: int, index: int) -> np.random.Generator:
        if self.is_redrawn:
            epoch += 1
        return super().preprocess_rng(epoch, index)

    def rows(self, epoch: int, index: int) -> Rows:
        self.asked.append(index)
        return super().rows(epoch, index)


def _indices_to_try(loader: H5Sequence) -> list[int]:
    spread = np.linspace(0, len(loader) - 1, _BATCHES_TRIED).astype(int)
    return sorted(set(spread.tolist()))


def _check_epoch(loader: H5Sequence, forms: dict[str, tuple[Any, ...]]) -> None:
    """`forms` holds each array's shape and dtype, as the first batch of all has them."""
    __tracebackhide__ = True
    indices = _indices_to_try(loader)
    first = {index: _read(loader, index) for index in indices}
    for index in reversed(indices):
        again = _read(loader, index)
        _require(
            again.keys() == first[index].keys()
            and all(_is_same(leaf, first[index][name]) for name, leaf in again.items()),
            f"Batch {index} differs when read again, so it is not deterministic. Take all "
            "randomness from the `rng` argument of `preprocess`, and keep no state.",
        )
    for index, batch in first.items():
        lengths = {name: len(leaf) if leaf.ndim else None for name, leaf in batch.items()}
        _require(
            len(set(lengths.values())) == 1 or core_of(loader).sources.has_ragged,
            f"Inputs and targets must be of equal length, but in batch {index} they have {lengths} "
            "rows.",
        )
        is_bucketed = core_of(loader).row_order.buckets is not None  # whose sizes Keras is told of
        form = {
            name: (leaf.ndim if is_bucketed else leaf.shape[1:], str(leaf.dtype))
            for name, leaf in batch.items()
        }
        if not forms:
            forms.update(form)
        _require(
            form == forms,
            f"Shapes and dtypes must not drift between batches, since Keras fixes them from the "
            f"first, but batch {index} of epoch {loader.epoch} has {form}, not {forms}.",
        )


def _check_evaluation(view: H5Sequence) -> None:
    __tracebackhide__ = True
    for index in _indices_to_try(view):
        one = _read(view, index)
        other = _read(view, index, is_redrawn=True)
        _require(
            all(_is_same(leaf, other[name]) for name, leaf in one.items()),
            "`preprocess` draws from `rng` in evaluation, so one model would score differently "
            "from epoch to epoch. Augment only `if training`, and where evaluation should augment "
            "too, pass it loader.ordered(training=True).",
        )


def _read(loader: H5Sequence, index: int, is_redrawn: bool = False) -> dict[str, Any]:
    """One batch's arrays by name, checking that reading them changed nothing."""
    __tracebackhide__ = True
    before = _attributes(loader)
    random_state = _global_random_state()
    row_order = core_of(loader).row_order
    fields = {field.name: getattr(row_order, field.name) for field in dataclasses.fields(RowOrder)}
    watched = _WatchedOrder(**fields, is_redrawn=is_redrawn)
    change(loader, row_order=watched)
    try:
        batch = loader[index]
    except Exception as error:
        raise AssertionError(f"Reading batch {index} failed: {error}") from error
    _require(
        bool(watched.asked),
        f"{type(loader).__name__}.__getitem__ must call super().__getitem__(index), or take its "
        "rows from self.rows(index): nothing else is shuffled.",
    )
    _require(
        _global_random_state() == random_state,
        "Reading a batch used global randomness (np.random or random), which forked workers repeat "
        "and no seed of the loader controls. Use the `rng` argument of `preprocess`.",
    )
    after = _attributes(loader)
    changed = [
        f"self.{name}" for name in {**before, **after} if before.get(name) != after.get(name)
    ]
    _require(
        not changed,
        f"Reading a batch changed state: {', '.join(changed)}. Workers read copies of the loader, "
        "in any order, so it must not change `self`. Derive schedules from self.epoch.",
    )
    if not isinstance(batch, tuple | list) or not 1 <= len(batch) <= 3:
        raise AssertionError(
            f"A batch must be (x,), (x, y) or (x, y, sample_weight), but got {batch!r:.80}."
        )
    return {name: np.array(leaf) for name, leaf in nests.batch_leaves(batch)}


def _global_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _is_same(one: Array, other: Array) -> bool:
    if one.dtype == object:
        return one.shape == other.shape and all(map(np.array_equal, one.flat, other.flat))
    return (one.shape, one.tobytes()) == (other.shape, other.tobytes())
