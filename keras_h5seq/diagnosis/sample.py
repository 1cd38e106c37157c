"""A bounded random sample of what a loader gives the model."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.diagnosis.damage import Damage
from keras_h5seq.order.members import pick, take
from keras_h5seq.rows import Array, Rows
from keras_h5seq.sequence import nests
from keras_h5seq.sequence.core import core_of, overrides, view_of

if TYPE_CHECKING:
    from keras_h5seq import H5Sequence

_MOST_ROWS = 20_000
_MOST_BYTES = 64 * 2**20
_MOST_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Sample:
    """Rows in the view's order.

    Attributes:
        rows: Their numbers in the sources.
        arrays: Each numeric array of the batches by name, such as `x['image']`, after `preprocess`.
        stored: The numeric inputs as stored.
        is_real: For an array that is padded, which of its values are not padding. In `arrays`
            and `stored`, those that are have been filled with the sample's own values.
        batch: One batch as the loader gave it.
        locate: From an array's name and a row number to the file and the row there.
    """

    rows: Rows
    arrays: dict[str, Array]
    stored: dict[str, Array]
    is_real: dict[str, Array]
    batch: tuple[Any, ...]
    locate: Callable[[str, int], str]

    def part(self, letter: str) -> dict[str, Array]:
        return {name: values for name, values in self.arrays.items() if name[0] == letter}

    def first(self, name: str, mask: Array) -> str:
        """Where the first row that `mask` marks is stored."""
        return self.locate(name, int(self.rows[np.argmax(mask)]))


def take_sample(loader: H5Sequence, damage: Damage) -> Sample:
    """Rows that cannot be read are noted in `damage`, and left out."""
    plan, sources, members = core_of(loader).plan, core_of(loader).sources, damage.members
    count = min(len(members), _MOST_ROWS, max(2, _MOST_BYTES // max(1, sources.row_bytes)))
    rng, chances = np.random.default_rng(0), plan.chances()
    chances = None if chances is None else chances[plan.partition.start : plan.partition.stop]
    if chances is not None and chances.any():  # as `resample` or `mix` draws them
        positions = rng.choice(len(members), count, p=chances / chances.sum())
    else:
        positions = rng.choice(len(members), count, replace=False)
        if len(members) - 1 not in positions:  # writing that stopped early shows at the end
            positions[0] = len(members) - 1
    is_changed = overrides(loader, "preprocess") or overrides(loader, "__getitem__")

    def view_on(picked: Rows) -> H5Sequence:
        """It reads the rows as the loader does in training, augmentation included."""
        return view_of(loader, plan.ordered().but(members=pick(members, picked), shards=()))

    view, batches, stored, used, nbytes = view_on(positions), [], [], [], 0
    deadline, starts = None, range(0, count, plan.batch_size)
    with notify.progress("Sampling", len(starts)) as advance:
        for index, start in enumerate(starts):
            picked = positions[start : start + plan.batch_size]
            try:
                batch = view[index]
            except (OSError, ValueError):
                if len(good := damage.readable(picked)) == len(picked):
                    raise
                if not len(good):
                    continue
                batch, picked = view_on(good)[0], good
            deadline = deadline or time.monotonic() + _MOST_SECONDS  # the first may fill a cache
            batches.append(_numeric(batch))
            stored.append(
                _numeric((sources.read(take(members, picked), 0) if is_changed else batch[0],))
            )
            used.append(picked)
            nbytes += sum(values.nbytes for values in batches[-1].values())
            advance(1)
            if nbytes > 2 * _MOST_BYTES or time.monotonic() > deadline:
                break
    if not used:
        raise OSError(f"No row that was sampled can be read. {next(iter(damage.causes.values()))}")
    positions = np.concatenate(used)
    order = positions.argsort()
    rows = take(members, positions[order])
    arrays = _joined(batches, order)
    stored_arrays = _joined(stored, order)
    is_real = dict[str, Array]()
    for name, source in sources.named:
        if isinstance(source, Lazy) and (unpadded := source.unpadded()):
            for each in (stored_arrays, arrays):
                if name in each and each[name].shape[1:] == source.shape[1:]:
                    mask = _fill_padding(each[name], unpadded.shapes()[rows])
                    is_real |= {name: mask} if each is arrays else {}
    return Sample(rows, arrays, stored_arrays, is_real, batch, sources.locate)


def _fill_padding(values: Array, sizes: Rows) -> Array:
    is_real = np.zeros(values.shape, bool)
    for sample, mask, size in zip(values, is_real, sizes.tolist(), strict=True):
        box = tuple(map(slice, size))
        mask[box] = True
        if all(size):
            sample[...] = np.pad(
                sample[box], [(0, n) for n in np.subtract(sample.shape, size)], "wrap"
            )
    return is_real


def batches_per_second(loader: H5Sequence) -> float:
    began, count = time.perf_counter(), 0
    while count < 200 and time.perf_counter() < began + 1:
        with contextlib.suppress(OSError, ValueError):  # damage is reported elsewhere
            loader[count % len(loader)]
        count += 1
    return count / (time.perf_counter() - began)


def _numeric(batch: tuple[Any, ...]) -> dict[str, Array]:
    named = ((name, np.asarray(leaf)) for name, leaf in nests.batch_leaves(batch))
    return {name: leaf for name, leaf in named if leaf.dtype.kind in "biuf" and leaf.size}


def _joined(batches: list[dict[str, Array]], order: Rows) -> dict[str, Array]:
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
