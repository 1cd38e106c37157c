"""A bounded random sample of what a loader gives the model."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.diagnosis.damage import Damage
from keras_h5seq.order.members import pick, take
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, as_rows
from keras_h5seq.sequence import nests
from keras_h5seq.sequence.core import Loader, core_of, has_hooks, view_of

_MOST_ROWS = 20_000
_MOST_BYTES = 64 * 2**20
_MOST_SECONDS = 10
_MOST_BATCHES_TIMED = 200
# The size of a ragged row is not known beforehand, so few are read at a time.
_RAGGED_ROWS_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Sample:
    """Some rows of a loader, in the view's order.

    Attributes:
        positions: Their positions in the view.
        rows: Their numbers in the sources.
        arrays: Each numeric array of the batches by name, such as `x['image']`, after `preprocess`.
        stored: The numeric inputs as stored.
        is_real: For an array that is padded, which of its values are not padding. In `arrays`
            and `stored`, padding has been filled with the sample's own values.
        joined_samples: The arrays in which `preprocess` has joined ragged samples, so that their
            rows are not the loader's. They are not among `arrays`.
        batch: One batch as the loader gave it.
        locate: From an array's name and a row number to the file and the row there.
    """

    positions: Rows
    rows: Rows
    arrays: dict[str, Array]
    stored: dict[str, Array]
    is_real: dict[str, Array]
    joined_samples: dict[str, Array]
    batch: tuple[Any, ...]
    locate: Callable[[str, int], str]

    def part(self, letter: str) -> dict[str, Array]:
        """The arrays of "x", of "y", or with "s", of the sample weights."""
        return {name: values for name, values in self.arrays.items() if name[0] == letter}

    def first(self, name: str, mask: Array) -> str:
        """Where the first row that `mask` marks is stored."""
        return self.locate(name, int(self.rows[np.argmax(mask)]))


class _SampledBatch(NamedTuple):
    """The positions that could be read, and what the loader gave for them."""

    positions: Rows
    batch: tuple[Any, ...]
    arrays: dict[str, Array]
    stored: dict[str, Array]


def take_sample(loader: Loader, damage: Damage) -> Sample:
    """Sample the rows of `damage.members`. Unreadable ones are noted in `damage`, and left out."""
    positions = _random_positions(loader, len(damage.members))
    sampled = _sampled_batches(loader, positions, damage)
    if not sampled:
        raise OSError(f"No row that was sampled can be read. {next(iter(damage.causes.values()))}")
    positions = np.concatenate([batch.positions for batch in sampled])
    order = positions.argsort()
    rows = take(damage.members, positions[order])
    sources = core_of(loader).sources
    joined_samples = _pop_joined_samples(sampled) if sources.has_ragged else {}
    arrays = _joined([batch.arrays for batch in sampled], order)
    stored = _joined([batch.stored for batch in sampled], order)
    sizes = _real_sizes(loader)
    _fill_all_padding(stored, sizes, rows)
    is_real = _fill_all_padding(arrays, sizes, rows)
    batch = sampled[-1].batch
    return Sample(
        positions[order], rows, arrays, stored, is_real, joined_samples, batch, sources.locate
    )


def all_rows(loader: Loader, damage: Damage) -> Iterator[tuple[Rows, dict[str, Array]]]:
    """The positions and the arrays of all readable rows, in blocks, with their padding filled."""
    core = core_of(loader)
    block_rows = max(1, BLOCK_BYTES // max(1, core.sources.row_bytes))
    if has_hooks(loader):
        block_rows = core.row_order.batch_size
    elif core.sources.has_ragged:
        block_rows = _RAGGED_ROWS_AT_ONCE
    sizes = _real_sizes(loader)
    count = len(damage.members)
    with notify.progress("Reading every row", count) as advance:
        for positions, batch in _readable_batches(loader, range(count), block_rows, damage):
            arrays = numeric_arrays(batch)
            _fill_all_padding(arrays, sizes, take(damage.members, positions))
            yield positions, arrays
            advance(len(positions))


def _real_sizes(loader: Loader) -> dict[tuple[str, tuple[int, ...]], Rows]:
    """By the name and the sample shape of each padded source: the real size of every row."""
    return {
        (name, source.shape[1:]): unpadded.shapes()
        for name, source in core_of(loader).sources.named
        if isinstance(source, Lazy) and (unpadded := source.unpadded())
    }


def _fill_all_padding(
    arrays: dict[str, Array], sizes: dict[tuple[str, tuple[int, ...]], Rows], rows: Rows
) -> dict[str, Array]:
    """Fill the padding of the arrays that have kept their shape. Returns masks of real values."""
    is_real = {}
    for name, values in arrays.items():
        own_sizes = sizes.get((name, values.shape[1:]))
        if own_sizes is not None and len(values) == len(rows):
            is_real[name] = _fill_padding(values, own_sizes[rows])
    return is_real


def _pop_joined_samples(sampled: list[_SampledBatch]) -> dict[str, Array]:
    """Take the arrays without a row for each sample out of the batches. Returns their values."""
    joined = {}
    for name in list(sampled[0].arrays):
        if any(len(batch.arrays[name]) != len(batch.positions) for batch in sampled):
            joined[name] = np.concatenate([batch.arrays.pop(name).ravel() for batch in sampled])
    return joined


def _random_positions(loader: Loader, size: int) -> Rows:
    """Positions among the `size` rows of the loader's `ordered()`, drawn as training draws them."""
    core = core_of(loader)
    rows_that_fit = max(2, _MOST_BYTES // max(1, core.sources.row_bytes))
    count = min(size, _MOST_ROWS, rows_that_fit)
    rng = np.random.default_rng(0)
    chances = core.row_order.chances()
    if chances is not None:
        chances = chances[core.row_order.partition.start : core.row_order.partition.stop]
        if chances.any():
            return rng.choice(size, count, p=chances / chances.sum())
    positions = rng.choice(size, count, replace=False)
    if size - 1 not in positions:  # writing that stopped early shows at the end
        positions[0] = size - 1
    return positions


def _sampled_batches(loader: Loader, positions: Rows, damage: Damage) -> list[_SampledBatch]:
    """Batches of the rows at `positions`, until they have taken too much memory or time."""
    core = core_of(loader)
    sampled = []
    nbytes = 0
    deadline = None
    with notify.progress("Sampling", len(positions)) as advance:
        for picked, batch in _readable_batches(
            loader, positions, core.row_order.batch_size, damage
        ):
            deadline = deadline or time.monotonic() + _MOST_SECONDS  # the first may fill a cache
            stored_x = batch[0]
            if has_hooks(loader):
                stored_x = core.sources.read(take(damage.members, picked), part=0)
            arrays = numeric_arrays(batch)
            sampled.append(_SampledBatch(picked, batch, arrays, numeric_arrays((stored_x,))))
            nbytes += sum(values.nbytes for values in arrays.values())
            advance(len(picked))
            if nbytes > 2 * _MOST_BYTES or time.monotonic() > deadline:
                break
    return sampled


def _readable_batches(
    loader: Loader, positions: range | Rows, batch_size: int, damage: Damage
) -> Iterator[tuple[Rows, Any]]:
    """Batches of the rows at `positions`, less those that cannot be read, which `damage` notes."""
    row_order = core_of(loader).row_order.ordered().replace(batch_size=batch_size, shards=())

    def view_on(picked: range | Rows) -> Loader:
        """A view that reads these rows as the loader does in training, augmentation included."""
        return view_of(loader, row_order.replace(members=pick(damage.members, picked)))

    view = view_on(positions)
    for index, start in enumerate(range(0, len(positions), batch_size)):
        picked = as_rows(positions[start : start + batch_size])
        try:
            batch = view[index]
        except (OSError, ValueError):
            readable = damage.readable(picked)
            if len(readable) == len(picked):  # so the fault is not in the data
                raise
            if not len(readable):
                continue
            picked = readable
            batch = view_on(picked)[0]
        yield picked, batch


def _fill_padding(values: Array, sizes: Rows) -> Array:
    """Repeat each sample's real values over its padding, and return a mask of the real ones."""
    is_real = np.zeros(values.shape, bool)
    for sample, mask, size in zip(values, is_real, sizes.tolist(), strict=True):
        box = tuple(map(slice, size))
        mask[box] = True
        if all(size):
            widths = [(0, padding) for padding in np.subtract(sample.shape, size)]
            sample[...] = np.pad(sample[box], widths, "wrap")
    return is_real


def batches_per_second(loader: Loader) -> float:
    """The loader's speed on one thread, over about a second."""
    began = time.perf_counter()
    count = 0
    while count < _MOST_BATCHES_TIMED and time.perf_counter() < began + 1:
        with contextlib.suppress(OSError, ValueError):  # damage is reported elsewhere
            loader[count % len(loader)]
        count += 1
    return count / (time.perf_counter() - began)


def numeric_arrays(batch: tuple[Any, ...]) -> dict[str, Array]:
    """The arrays of real numbers in a batch, by name."""
    named = ((name, np.asarray(leaf)) for name, leaf in nests.batch_leaves(batch))
    return {name: leaf for name, leaf in named if leaf.dtype.kind in "biuf" and leaf.size}


def _joined(batches: list[dict[str, Array]], order: Rows) -> dict[str, Array]:
    """Each array of all batches, end to end, with its rows taken in that order."""
    joined = {}
    for name in batches[0]:
        pieces = [batch[name] for batch in batches]
        # Batches that are each padded to their own longest row are cut to what all have.
        shared = tuple(map(slice, np.min([piece.shape[1:] for piece in pieces], axis=0)))
        values = np.concatenate([piece[(slice(None), *shared)] for piece in pieces])
        if len(values) != len(order):
            raise ValueError(
                f"check() traces each row to its file, but the loader gave {len(values):,} rows of "
                f"`{name}` for {len(order):,}. Keep the row count in `__getitem__`."
            )
        joined[name] = values[order]
    return joined
