"""`seed=None`: a loader that takes its seeds from NumPy's global generator, as arrays do."""

from __future__ import annotations

import numpy as np

from keras_h5seq.order.row_order import RowOrder
from keras_h5seq.order.span import Position
from keras_h5seq.sequence.core import Core, Loader, Origin, Progress, change, core_of

# JSON readers keep integers exact only up to here, and a loader's state holds its seed.
_SEED_LIMIT = 2**53


def draw_seed() -> int:
    """A seed from the generator that `keras.utils.set_random_seed` sets."""
    return int(np.random.randint(_SEED_LIMIT, dtype=np.int64))


def with_fresh_seed(core: Core, row_order: RowOrder) -> RowOrder:
    """`row_order` with a new seed under `seed=None`, and otherwise as it is."""
    if core.draws_seeds:
        return row_order.replace(seed=draw_seed())
    return row_order


def seed_for_splits(core: Core) -> int:
    """The seed that decides the loader's splits, which no `fit` changes."""
    return core.row_order.seed if core.first_drawn_seed is None else core.first_drawn_seed


def begin_fit(loader: Loader) -> None:
    """Under `seed=None`, make a `fit` a fresh run, unless it resumes from a state."""
    core = core_of(loader)
    origin = core.progress.origin
    if core.draws_seeds and origin is not Origin.STATE:
        progress = Progress(Position(0))
        if origin is Origin.USER:
            progress = Progress(Position(core.epoch), origin)
        change(loader, row_order=with_fresh_seed(core, core.row_order), progress=progress)


def require_fixed_seed(core: Core, purpose: str) -> None:
    if core.draws_seeds:
        raise ValueError(
            f"{purpose} needs every process to shuffle alike, but with seed=None each draws a seed "
            "of its own. Pass the same integer as `seed` in all of them."
        )
