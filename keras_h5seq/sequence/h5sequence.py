"""The `keras.utils.PyDataset` that users hand to `fit`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_h5seq import arguments, notify
from keras_h5seq.array.views.indexes import require_index_in_order
from keras_h5seq.index.paths import Files
from keras_h5seq.names import counted
from keras_h5seq.opening.request import CacheOption
from keras_h5seq.order.members import Members, member_rows, pick
from keras_h5seq.order.row_order import Bucketing, RowOrder
from keras_h5seq.order.span import Position
from keras_h5seq.rows import Rows
from keras_h5seq.sequence import batches, loops, next_epoch, passes, seeds, statistics, wrappers
from keras_h5seq.sequence.batches import Batch
from keras_h5seq.sequence.core import (
    Core,
    Loader,
    Origin,
    Progress,
    change,
    core_of,
    default_hook,
    floatx_on_reading,
    is_initialised,
    overrides,
    validate_order,
    validate_workers,
    view_of,
    workers_of,
)
from keras_h5seq.sequence.keras import call as calls
from keras_h5seq.sequence.keras.backup import Backup
from keras_h5seq.sequence.keras.dataset import KerasDataset
from keras_h5seq.sequence.parts import open_parts, sort_arguments
from keras_h5seq.sequence.resuming.state import restore, set_epoch, set_row_order, state_of
from keras_h5seq.sequence.sources import Sources
from keras_h5seq.sequence.splits import weighting
from keras_h5seq.sequence.splits.splitting import fold_members, split_members
from keras_h5seq.sequence.splits.units import Rules, rules_of
from keras_h5seq.sequence.statistics import Axis, StatsOfInputs
from keras_h5seq.sequence.timings import Timings
from keras_h5seq.workers.manager import WorkerManager

Self = TypeVar("Self", bound="H5Sequence")

# With fewer runs of neighbouring rows in a batch than this, a model learns less from sorted data.
_FEWEST_RUNS = 8
# All folds are made at once, and each takes some kilobytes.
_MOST_FOLDS = 100_000


class _Default(int):
    """The default of an argument, which can be told from the same number passed by the user."""


_DEFAULT_BATCH_SIZE = _Default(32)
_DEFAULT_SEED = _Default(0)


class H5Sequence(Loader):
    """Batches of HDF5 rows that train a Keras model as NumPy arrays would.

    All rows are reshuffled in every epoch, and a batch is a pure function of (seed, epoch, index).
    Under `predict` and `evaluate` the loader acts as its `ordered()` view.

    Example:

    ```python
    class Scaled(H5Sequence):
        def preprocess(self, batch, rng, training):
            x, y = batch
            return x / 255, y

    train, val = Scaled("train.h5", "images", "labels", batch_size=128).split(0.1)
    model.fit(train, validation_data=val, epochs=10)
    ```

    Args:
        files: A path, URL, folder, glob or list, in which dataset names are looked up. With arrays
            in its place, the arguments are those of `fit`: `H5Sequence(x, y, sample_weight)`.
        x: The inputs: a dataset name, `H5Array`, `h5py.Dataset` or in-memory array, or a tuple,
            list or dict of those. It may be left out if the file holds one dataset.
        y: The targets, in the same forms.
        sample_weight: Weights for the loss, in the same forms.
        batch_size: Rows in a batch, unless `fit`, `evaluate` or `predict` is given a `batch_size`.
        shuffle: Whether to draw a new uniform permutation of all rows for each epoch. By default
            it does, except under `fit(shuffle=False)`.
        seed: Sets the row order and the `rng` of `preprocess`. With None, each `fit` draws a new
            seed from the generator that `keras.utils.set_random_seed` sets, as it does on arrays.
        drop_remainder: Whether training leaves out a short last batch.
        steps_per_epoch: Makes an epoch this many batches, cut from an endless chain of passes.
        block_size: Shuffles runs of this many neighbouring rows, for small rows on slow disks.
        stack: As for `H5Array`, for the arrays built from names.
        cache: As for `H5Array`, for the arrays built from names.
        locking: As for `H5Array`, for the arrays built from names.
        storage_options: As for `H5Array`, for the arrays built from names.
        on_bad_files: As for `H5Array`. A bad file is left out of all those arrays together.
        workers: How many threads or processes make batches, or "auto" to choose by timing.
        use_multiprocessing: Whether a given number of workers are processes.
        max_queue_size: How many batches they make ahead.
    """

    def __init__(
        self,
        files: Files | Any = None,
        x: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        batch_size: int = _DEFAULT_BATCH_SIZE,
        shuffle: bool | None = None,
        seed: int | None = _DEFAULT_SEED,
        drop_remainder: bool = False,
        steps_per_epoch: int | None = None,
        block_size: int = 1,
        stack: bool = False,
        cache: CacheOption = "auto",
        locking: bool | None = None,
        workers: int | Literal["auto"] = 1,
        use_multiprocessing: bool = False,
        max_queue_size: int = 10,
        storage_options: Mapping[str, Any] | None = None,
        on_bad_files: Literal["error", "warn"] = "error",
    ) -> None:
        use_multiprocessing = arguments.flag("use_multiprocessing", use_multiprocessing)
        validate_workers(workers, use_multiprocessing, max_queue_size)
        super().__init__(workers, use_multiprocessing, max_queue_size)
        if steps_per_epoch is not None:
            steps_per_epoch = arguments.integer("steps_per_epoch", steps_per_epoch, minimum=1)
        if isinstance(batch_size, _Default):
            batch_size = self._preset("batch_size", int(batch_size))
        if isinstance(seed, _Default):
            seed = self._preset("seed", int(seed))
        if shuffle is None:
            shuffle = self._preset("shuffle", None)
        drawn_seed = None
        if seed is None:
            seed = drawn_seed = seeds.draw_seed()
        # The arguments are checked before any file is opened, and the rows are filled in after.
        row_order = RowOrder(
            members=range(0),
            batch_size=arguments.integer("batch_size", batch_size, minimum=1),
            shuffle=shuffle is None or arguments.flag("shuffle", shuffle),
            seed=arguments.integer("seed", seed, minimum=0),
            drop_remainder=arguments.flag("drop_remainder", drop_remainder),
            steps=steps_per_epoch,
            block_size=arguments.integer("block_size", block_size, minimum=1),
        )
        parts, request = open_parts(
            *sort_arguments(files, x, y, sample_weight),
            stack=stack,
            cache=cache,
            locking=locking,
            storage_options=storage_options,
            on_bad_files=on_bad_files,
        )
        sources = Sources(parts, request)
        row_order = row_order.replace(members=range(sources.num_rows))
        validate_order(row_order, sources)
        self._core = Core(
            WorkerManager(),
            sources,
            row_order,
            Progress(Position(0)),
            is_shuffle_explicit=shuffle is not None,
            first_drawn_seed=drawn_seed,
        )
        if row_order.shuffle and block_size > 1 and batch_size < _FEWEST_RUNS * block_size:
            notify.warn(
                f"With block_size={block_size}, a batch of {batch_size} holds fewer than "
                f"{_FEWEST_RUNS} runs of rows, and on sorted data the model will learn less. Use "
                f"block_size={max(1, batch_size // _FEWEST_RUNS)} or a larger batch."
            )

    # One batch

    @default_hook
    def __getitem__(self, index: int) -> Batch:
        """Batch `index` of the present epoch: `(x,)`, `(x, y)` or `(x, y, sample_weight)`."""
        core = self._core
        if index == 0 and core.prefetch is None:
            calls.require_adoption(self)
            if (view := self._view_for_adapt()) is not self:
                return H5Sequence.__getitem__(view, index)
            wrappers.require_right_scoring(self)
        if type(index) is not int or not 0 <= index < core.row_order.num_batches:
            index = self._checked_index(index)
        began = time.perf_counter()
        floatx = floatx_on_reading(self)
        batch, rows = core.sources.batch(core.row_order, core.epoch, index, core.prefetch, floatx)
        if core.prefetch:
            core.read_seconds[index] = time.perf_counter() - began
        is_numeric = core.sources.is_numeric
        if overrides(self, "preprocess"):  # making the generator costs as much as a small batch
            rng = core.rngs.pop(index, None) or core.row_order.preprocess_rng(core.epoch, index)
            result = self.preprocess(batch, rng, self.training)
            num_rows = None if core.sources.has_ragged else len(rows)
            batch = batches.validate_batch(result, len(batch), num_rows, may_grow=core.is_training)
            is_numeric = False
        if not is_numeric and not overrides(self, "__getitem__"):  # which may yet decode strings
            batches.require_numbers(batch, core.sources.label)
        return batches.cast(batch, keras.config.floatx())

    @default_hook
    def preprocess(self, batch: Batch, rng: np.random.Generator, training: bool) -> Batch:
        """Override this to scale, decode or augment a batch. It runs in the worker.

        It may run concurrently, so it must not change `self`; derive schedules from `self.epoch`.

        Args:
            batch: `(x,)`, `(x, y)` or `(x, y, sample_weight)` as stored, yours to change in place.
            rng: The only source of randomness that keeps batches reproducible.
            training: False under `predict` and `evaluate`, and in an `ordered()` view, unless
                that view is `ordered(training=True)`.

        Returns:
            A batch of the same number of rows. In training, all its parts may grow alike. If a
            source is ragged, its samples may be joined instead, as graphs are into one graph.
        """
        return batch

    def rows(self, index: int | None = None) -> Rows:
        """The row numbers, in the sources, that make batch `index` in the current epoch.

        With no index, all the rows of this view, in the order of `ordered()`.
        """
        row_order = self._core.row_order
        if index is None:
            members = pick(row_order.members, row_order.partition)
            return member_rows(members, "rows()").copy()
        return row_order.rows(self.epoch, self._checked_index(index)).copy()

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        if self._core.prefetch is None:  # a frozen view is read by this package alone
            calls.require_sound_adapt(self)
            wrappers.require_right_scoring(self)
            wrappers.note_new_pass(self)
        return len(self._core.row_order)

    def __iter__(self) -> Iterator[Batch]:
        """The batches of an epoch. A loop that follows another gets the next epoch's shuffle."""
        view = self._view_for_adapt()
        if calls.is_read_whole_by_adapt(self):
            # `adapt` takes 0.4 ms over a batch of any size, so it gets long ones.
            return ((x,) for x in passes.inputs_of(view))
        return loops.one_pass(view)

    @property
    def num_samples(self) -> int:
        """The number of rows in this view."""
        return self._core.row_order.num_samples

    @num_samples.setter
    def num_samples(self, _: int) -> None:
        raise AttributeError(
            "`num_samples` cannot be set, because the loader counts the rows of each view itself. "
            "Delete that line, or use another name. For fewer rows, call subset()."
        )

    @property
    def training(self) -> bool:
        """Whether `preprocess` is told that it is training. False for an `ordered()` view."""
        return self._core.is_training

    @training.setter
    def training(self, _: bool) -> None:
        raise AttributeError(
            "`training` cannot be set, because the loader passes it to `preprocess` itself: True "
            "under fit(), and False under predict() and evaluate(). Delete that line, or use "
            "another name. To choose, call ordered() or ordered(training=True)."
        )

    @property
    def batch_size(self) -> int:
        """The rows in a batch. It may be set, and a new size holds from the next loop."""
        size: int = self._setting("batch_size")
        return size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        if is_initialised(self):
            self._change_setting("batch_size", arguments.integer("batch_size", size, minimum=1))
        else:
            self.__dict__["batch_size"] = size

    @property
    def shuffle(self) -> Any:
        """Whether rows are reshuffled in every epoch. A new value holds from the next loop."""
        return self._setting("shuffle")

    @shuffle.setter
    def shuffle(self, shuffle: bool | None) -> None:
        if not is_initialised(self):
            self.__dict__["shuffle"] = shuffle
        elif shuffle is not None:
            self._change_setting("shuffle", arguments.flag("shuffle", shuffle))
            change(self, is_shuffle_explicit=True)

    @property
    def seed(self) -> Any:
        """The seed in use, for the row order and `rng`. A new seed holds from the next loop."""
        return self._setting("seed")

    @seed.setter
    def seed(self, seed: int | None) -> None:
        if not is_initialised(self):
            self.__dict__["seed"] = seed
        elif seed is not None:
            self._change_setting("seed", arguments.integer("seed", seed, minimum=0))
            change(self, first_drawn_seed=None)
        elif not self._core.draws_seeds:
            self._change_setting("seed", seeds.draw_seed())
            change(self, first_drawn_seed=self.seed)

    # Epochs

    @property
    def epoch(self) -> int:
        """The number of training epochs that are finished. If you set it, that epoch comes next."""
        return self._core.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        set_epoch(self, arguments.integer("epoch", epoch, minimum=0), Origin.USER)

    def on_epoch_begin(self) -> None:
        """Called before each training epoch by `fit` and `epochs`. Override it as you need."""
        calls.require_adoption(self)

    def on_epoch_end(self) -> None:
        """Move on to the next epoch's shuffle. `fit` and loops over the loader do so themselves."""
        next_epoch.advance(self)

    def epochs(self, count: int) -> Iterator[Iterator[Batch]]:
        """The batches of each of the next `count` epochs, with the hooks fired as `fit` does.

        ```python
        for batches in loader.epochs(10):
            for x, y in batches:
                model.train_on_batch(x, y)
        ```
        """
        return loops.epochs(self, arguments.integer("count", count, minimum=0))

    @property
    def timings(self) -> Timings | None:
        """Where the time of the latest training epoch went, or else that of the latest loop.

        It has `total`, `waiting`, `reading` and `preprocessing`, in seconds. Print it to see
        whether the data held training up. It is None before any loop.
        """
        stopwatch = self._core.stopwatch
        return stopwatch.timings() if stopwatch else None

    @timings.setter
    def timings(self, _: object) -> None:
        raise AttributeError(
            "`timings` cannot be set, because the loader times its loops itself. Use another name."
        )

    def get_state(self) -> dict[str, Any]:
        """The epoch, and how many of its batches the consumer has had, as a JSON-ready dict."""
        return state_of(self._core)

    def set_state(self, state: dict[str, Any], *, strict: bool = True) -> None:
        """Have the next loop or `fit` serve the rest of the epoch that `get_state` saw.

        The state may be from another batch size or number of processes.

        Args:
            strict: Whether a state from other rows or data raises. Else its epoch starts afresh.
        """
        restore(self, state, arguments.flag("strict", strict))

    def backup(
        self, backup_dir: str | os.PathLike[str], *, strict: bool = True, **options: Any
    ) -> Backup:
        """A `keras.callbacks.BackupAndRestore` that resumes this loader too, even in mid-epoch.

        Args:
            backup_dir: A local or mounted folder.
            strict: As for `set_state`.
            options: Passed to `BackupAndRestore`, such as `save_freq`.
        """
        return Backup(self, backup_dir, arguments.flag("strict", strict), **options)

    @property
    def workers(self) -> Any:
        """How many threads or processes make batches, or "auto". It may be set."""
        # Reading this is the first thing that Keras does with a dataset. It is told 0, so that it
        # starts no workers of its own.
        if call := calls.current_call(self):
            KerasDataset(self, call).install()
        if calls.is_read_by_keras(self):
            return 0
        return self._workers

    @workers.setter
    def workers(self, count: int | Literal["auto"]) -> None:
        self._workers = count

    # Views

    def ordered(self: Self, *, drop_remainder: bool = False, training: bool = False) -> Self:
        """A view with each row once, in order.

        Args:
            drop_remainder: Whether to leave out a short last batch.
            training: What `preprocess` is told. With True it augments, and each whole pass of
                `predict` or `evaluate` moves the view on to the next epoch's draws.
        """
        row_order = self._core.row_order.ordered(arguments.flag("drop_remainder", drop_remainder))
        is_training = arguments.flag("training", training)
        return self._view(row_order, is_training=is_training)

    def subset(self: Self, indices: slice | ArrayLike) -> Self:
        """A view of the rows at a slice, index list or mask of positions in this view."""
        self._require_fixed_rows("subset")
        indices = arguments.out_of_tuple(indices)
        if getattr(indices, "dtype", None) == np.bool_:
            self._require_index_in_order(indices=indices)
        positions = arguments.row_numbers(indices, self.num_samples)
        if isinstance(positions, np.ndarray):
            if positions.ndim != 1:
                raise IndexError(f"`indices` must be 1-D, but has shape {positions.shape}.")
            positions = positions.copy()  # the caller may reuse the array
        return self._view_of_rows(pick(self._core.row_order.members, positions))

    def split(
        self: Self,
        validation_split: float,
        *,
        shuffle: bool | None = None,
        seed: int | None = None,
        stable: bool = False,
        stratify: bool | ArrayLike = False,
        groups: ArrayLike | Literal["file", "dataset"] | None = None,
    ) -> tuple[Self, Self]:
        """`(train, validation)` views; by default, the rows Keras's `validation_split` picks.

        The second is `ordered()`. All patches of a sample stay on one side, and training windows
        that overlap validation windows are dropped.

        Args:
            validation_split: The fraction of rows to hold out.
            shuffle: Whether to hold out random rows in place of the last. It is implied by `seed`.
            seed: The seed of this split alone. By default it is the loader's.
            stable: Whether each group's side follows from a hash of its value and of `seed`, or 0.
                It then stays there when rows are added, removed or reordered.
            stratify: Whether to hold out that fraction of each class of `y`; or a label for each
                row, to go by in its place.
            groups: Keeps groups whole: one value for each row or, under windows, for each time
                step; or `"file"` or `"dataset"`.
        """
        self._require_fixed_rows("split")
        self._require_index_in_order(stratify=stratify, groups=groups)
        rules = rules_of(self, shuffle, seed, stable, stratify, groups)
        members = self._core.row_order.members
        train, validation = split_members(self._sources, members, validation_split, rules)
        return self._pair_of_views(train, validation, rules)

    def folds(
        self: Self,
        count: int,
        *,
        shuffle: bool | None = None,
        seed: int | None = None,
        stable: bool = False,
        stratify: bool | ArrayLike = False,
        groups: ArrayLike | Literal["file", "dataset"] | None = None,
    ) -> list[tuple[Self, Self]]:
        """`count` pairs of `(train, validation)` views, for cross-validation.

        Each row is in exactly one validation view. The options are those of `split`.
        """
        self._require_fixed_rows("folds")
        count = arguments.integer("count", count, minimum=2, maximum=_MOST_FOLDS)
        self._require_index_in_order(stratify=stratify, groups=groups)
        rules = rules_of(self, shuffle, seed, stable, stratify, groups)
        pairs = fold_members(self._sources, self._core.row_order.members, count, rules)
        return [self._pair_of_views(train, validation, rules) for train, validation in pairs]

    def bucket(self: Self, count: int = 8) -> Self:
        """A view whose training batches hold rows of like size, padded only as those need.

        Sizes are those of the first padded source of `x`. The model meets at most `count` paddings.
        """
        sizes = self._sources.sizes_to_bucket()
        bucketing = Bucketing(sizes, arguments.integer("count", count, minimum=1))
        row_order = self._core.row_order
        if row_order.mix:
            raise ValueError(
                "mix() and bucket() each decide what a batch holds. Use one of the two."
            )
        if row_order.is_ordered:  # predictions must stay in row order
            return self._view(row_order)
        return self._view(row_order.replace(bucketing=bucketing))

    def resample(self: Self, weights: ArrayLike | Literal["balanced"]) -> Self:
        """A view that trains on rows that are drawn with replacement.

        Args:
            weights: One for each row, or "balanced" to draw each class equally often.
        """
        self._require_index_in_order(weights=weights)
        row_order = weighting.resampled(self, weights)
        return self._view(seeds.with_fresh_seed(self._core, row_order))

    def mix(
        self: Self,
        by: ArrayLike | Literal["file", "dataset"],
        shares: Mapping[Any, float] | Literal["balanced"] = "balanced",
        *,
        together: int = 1,
    ) -> Self:
        """A view whose training batches are all full, and hold each label in its share.

        No row repeats until all the rows with its label are used up.

        Args:
            by: A label for each row, or "file" or "dataset".
            shares: From each label to its share of a batch, which is met to within `together` rows.
            together: Rows come in runs of so many of one label, as for P x K batches.
        """
        together = arguments.integer("together", together, minimum=1)
        self._require_index_in_order(by=by)
        row_order = weighting.mixed(self, by, shares, together)
        return self._view(seeds.with_fresh_seed(self._core, row_order))

    def shard(self: Self, index: int, count: int) -> Self:
        """A view with share `index` of `count` of each epoch's shuffle, all of the same length.

        Its `ordered()` is a fixed partition that loses no row.
        """
        index = arguments.integer("index", index, minimum=0)
        count = arguments.integer("count", count, minimum=1)
        if index >= count:
            raise ValueError(f"`index` must be less than count={count}, but got {index}.")
        seeds.require_fixed_seed(self._core, "shard()")
        row_order = self._core.row_order
        shards = (*row_order.shards, (index, count))
        return self._view(row_order.replace(shards=shards))

    # Whole passes

    def targets(self) -> Any:
        """`y` as the model gets it, after `preprocess`, in `ordered()` order."""
        return statistics.targets_of(self)

    def class_weight(self) -> dict[int, float]:
        """The weights that give each class the same total, as `fit(class_weight=)` takes them."""
        return weighting.class_weight(self)

    def stats(
        self, axis: Axis = -1, *, preprocessed: bool | None = None, skipna: bool = False
    ) -> StatsOfInputs:
        """The `mean`, `variance`, `std`, `min` and `max` of `x`, in one pass over this view.

        After `shard`, it describes the rows of all shards. With several inputs, the result has the
        structure of `x`.

        Args:
            axis: The axes that hold separate features, as in `keras.layers.Normalization`.
            preprocessed: True describes what `preprocess` returns with `training=False`, and False
                the values before that. It must be given if your `preprocess` changes `x`.
            skipna: Whether to leave NaN out, as pandas does.
        """
        preprocessed = arguments.optional_flag("preprocessed", preprocessed)
        return statistics.stats_of(self, axis, preprocessed, arguments.flag("skipna", skipna))

    # Resources

    def close(self) -> None:
        """End the workers, and free handles and temporary copies. The loader can still be used."""
        self._core.manager.close()
        self._sources.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return describe(self)

    # Inside

    @property
    def _sources(self) -> Sources:
        return self._core.sources

    def _preset(self, name: str, default: Any) -> Any:
        """What a subclass has set before it called `__init__`, on itself or on its class."""
        preset = vars(self).get(name, getattr(type(self), name))
        return default if isinstance(preset, property) or callable(preset) else preset

    def _setting(self, name: str) -> Any:
        if not is_initialised(self) and name in vars(self):
            return vars(self)[name]
        return getattr(self._core.row_order, name)

    def _change_setting(self, name: str, value: Any) -> None:
        if value != self._setting(name):
            row_order = self._core.row_order
            is_ordered = row_order.is_ordered and name != "shuffle"
            row_order = row_order.replace(**{name: value}, is_ordered=is_ordered)
            validate_order(row_order, self._sources)
            set_row_order(self, row_order)

    def _view_for_adapt(self: Self) -> Self:
        """The ordered view if a layer's `adapt` is reading this loader, and else the loader."""
        calls.require_sound_adapt(self)
        if calls.is_read_by_adapt(self) and not self._core.row_order.is_ordered:
            return self.ordered()
        return self

    def _checked_index(self, index: int) -> int:
        count = len(self._core.row_order)
        if type(index) is not int:
            index = arguments.integer("index", index)
        if not -count <= index < count:
            raise IndexError(f"Batch {index} is out of range for a loader of {count:,} batches.")
        return index % count

    def _view(self: Self, row_order: RowOrder, **changes: Any) -> Self:
        validate_order(row_order, self._sources)
        return view_of(self, row_order, **changes)

    def _view_of_rows(self: Self, members: Members, held_out: Members | None = None) -> Self:
        return self._view(self._core.row_order.replace(members=members), held_out=held_out)

    def _pair_of_views(
        self: Self, train: Members, validation: Members, rules: Rules
    ) -> tuple[Self, Self]:
        held_out = validation if rules.is_by_position else None
        return self._view_of_rows(train, held_out), self.ordered()._view_of_rows(validation)

    def _require_index_in_order(self, **values_by_argument: Any) -> None:
        for name, values in values_by_argument.items():
            if hasattr(values, "iloc"):
                rows = member_rows(self._core.row_order.members, f"`{name}`")
                require_index_in_order(name, values, self._sources.catalogs, rows)

    def _require_fixed_rows(self, method: str) -> None:
        row_order = self._core.row_order
        if row_order.shards or row_order.draw or row_order.mix:
            raise ValueError(
                f"`{method}` cannot follow `resample` or `shard`, nor `mix`, whose rows change "
                f"with each epoch. Call `{method}` first."
            )


def describe(loader: Loader) -> str:
    core = core_of(loader)
    facts = [
        counted(loader.num_samples, "sample"),
        f"{counted(len(loader), 'batch', 'batches')} of {loader.batch_size:,}",
        *_kinds_of_view(core),
        f"epoch {core.epoch:,}",
        str(workers_of(loader)),
    ]
    stored = [f"{name}: {source.shape[1:]} {source.dtype}" for name, source in core.sources.named]
    return f"<{type(loader).__name__}: {', '.join(facts)}; stored {', '.join(stored)}>"


def _kinds_of_view(core: Core) -> list[str]:
    row_order = core.row_order
    if row_order.draw:
        kinds = ["resampled"]
    elif row_order.mix:
        kinds = ["mixed"]
    elif row_order.shuffle:
        kinds = ["shuffled"]
    else:
        kinds = ["in order"]
    if row_order.is_ordered:
        kinds.append("with training=True" if core.is_training else "for scoring")
    if row_order.bucketing:
        kinds.append("bucketed")
    if len(row_order.members) != core.sources.num_rows:
        kinds.append(f"a subset of {core.sources.num_rows:,} rows")
    kinds += [f"shard {index} of {count}" for index, count in row_order.shards]
    return kinds
