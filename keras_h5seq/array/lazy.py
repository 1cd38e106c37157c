"""What an `H5Array` holds: a source that also knows where its rows come from."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq import buffers
from keras_h5seq.array.regions import Regions
from keras_h5seq.cache.config import CacheConfig
from keras_h5seq.io.file import File
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.opening.meaning import Meaning
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows

# Regions of the arrays that a view is made from.
RegionsBeneath = Iterable[tuple["Lazy", Regions]]


class Padding(enum.IntEnum):
    """What an array has of the padding that `pad` added beneath it."""

    NONE = 0
    AXES = 1  # as a mask has: its shape is the padded one, but all its values are real
    VALUES = 2


class Lazy(Source):
    """A stored array or a view of one. Reading checks that the files beneath it are unchanged.

    Its dense values are in native byte order.

    Attributes:
        catalog: Where each row is stored; None for data that is in memory.
        cache_config: Where copies of this array may go.
        classes: What the values stand for, if they came from `encode`.
        picks: The rows of its input that this very view takes, if it comes from `take`.
        has_own_values: Whether this very array brings values in, from a file or a table, and does
            not just compute them from its inputs. A sample of those identifies a loader's data.
        runs_user_code: Whether this very view calls a function of the user's.
        depends_on_batch: Whether this very view must get the very batches that the model gets,
            since its result or its effects may differ for several batches at once.
        is_from_same_rows: Whether `from_inputs` makes its rows of the same rows of its inputs.
        made_from: The arrays whose values this view's rest on. A split follows them down.
        has_pieces: Whether this very view cuts windows, patches or overlapping segments.
        slides: Whether it cuts them at a stride that is shorter than they are.
        keeps_row_numbers: Whether each row is made of the same row of each array in `made_from`.
        traces_boxes: Whether `regions_beneath` knows where the values in a part of a sample were.
    """

    catalog: Catalog | None
    cache_config: CacheConfig
    classes: Array | None = None
    picks: Rows | None = None
    has_own_values = False
    runs_user_code = False
    depends_on_batch = False
    is_from_same_rows = False
    made_from: Sequence[Lazy] = ()
    has_pieces = False
    slides = False
    keeps_row_numbers = True
    traces_boxes = False

    @cached_property
    def depth(self) -> int:
        """The views in the longest chain from this array down to stored or in-memory data."""
        return max((1 + source.depth for source in self._arrays_beneath), default=0)

    @cached_property
    def reads_for_a_row(self) -> int:
        """How many reads of stored or in-memory data one row takes, at most."""
        reads = [source.reads_for_a_row for source in self._arrays_beneath]
        if self.keeps_row_numbers:
            return max(1, sum(reads))
        return max(reads)

    @cached_property
    def has_user_code(self) -> bool:
        """Whether this view or any beneath it calls a function of the user's."""
        return any(view.runs_user_code for view in self.views_beneath())

    @cached_property
    def working_bytes(self) -> int:
        """The most memory that a row takes at one time, on its way up from the stored arrays."""
        inputs = [source for source in self.inputs if isinstance(source, Lazy)]
        if self.is_from_same_rows:
            return max(self.row_bytes, sum(source.working_bytes for source in inputs))
        growth = [source.working_bytes / max(1, source.row_bytes) for source in inputs]
        return int(self.row_bytes * max([1, *growth]))

    def views_beneath(self) -> Iterator[Lazy]:
        """This array and those that it is read from, but for stored and in-memory ones."""
        inputs = [source for source in self.inputs if isinstance(source, Lazy)]
        if inputs:
            yield self
        for source in inputs:
            yield from source.views_beneath()

    @property
    def _arrays_beneath(self) -> list[Lazy]:
        inputs = [source for source in self.inputs if isinstance(source, Lazy)]
        return inputs or list(self.made_from)

    @property
    def label(self) -> str:
        """The array, as messages name it."""
        if self.catalog:
            return self.catalog.label
        return "the array in memory"

    def locate(self, row: int) -> str:
        """Where a row is stored, as messages name it."""
        if self.catalog:
            return self.catalog.locate(row)
        return f"row {row:,} of {self.label}"

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        """As `Source.read`. A view passes the context of a loader's batch on to its inputs."""
        values = self.read_rows(selection.rows, context)
        return selection.crop(values, is_ragged=self.is_ragged)

    def read_as(
        self, floats: np.dtype[Any], selection: Selection, context: BatchContext | None
    ) -> Array:
        """`read(...).astype(floats)`, for a dense array of another type of floats."""
        return buffers.converted(self.read(selection, context), floats)

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        raise NotImplementedError

    def from_inputs(self, batches: list[Array], rows: Rows) -> Array:
        """These rows of a dense view, given the same whole rows of each of its inputs."""
        raise NotImplementedError

    def blocks(self, nbytes: int = BLOCK_BYTES) -> Iterator[range]:
        """As `Source.blocks`, where `nbytes` is for the largest form that the rows take."""
        working_bytes = max(8, self.working_bytes)
        if self.is_from_same_rows:  # its input knows where the chunks end
            widest = max(self.made_from, key=lambda source: source.working_bytes)
            return widest.blocks(nbytes * max(8, widest.working_bytes) // working_bytes)
        return super().blocks(nbytes * max(8, self.row_bytes) // working_bytes)

    def verify(self, selection: Selection, context: BatchContext | None) -> None:
        """Raise if a file under the selection has changed. It is for rows served from a copy."""
        for source, asked in self.translate(selection):
            if isinstance(source, Lazy):
                source.verify(asked, context)

    def present_files(self) -> tuple[File, ...]:
        """The backing files. A rescan makes new ones, so callers compare them to drop copies."""
        return ()

    def cuts(self) -> Rows:
        """The bounds of each run of rows from one dataset."""
        if self.catalog:
            return self.catalog.cuts()
        return np.array([0, self.shape[0]])

    def regions_beneath(self, regions: Regions) -> RegionsBeneath:
        """The regions of other arrays that these rest on; by default, the same of `made_from`."""
        return [(source, regions) for source in self.made_from]

    def boxes_in_place(self, regions: Regions) -> RegionsBeneath | None:
        """For a view that does not trace boxes: the boxes beneath, if it leaves values in place."""
        return None

    def keeps_samples_of(self, source: Lazy) -> bool:
        """Whether each row is made of one whole row of `source`, which `regions_beneath` names."""
        return self.keeps_row_numbers

    def dataset_names(self, *, with_select: bool) -> list[Hashable]:
        """For an array that is made from no other, a name for each run between its `cuts`.

        Runs with the same name hold the same stored values, in whichever array they are. Without
        `with_select`, they hold the same stored rows, but perhaps other parts of each.
        """
        raise NotImplementedError

    @property
    def columns(self) -> list[Hashable] | None:
        """The labels that `with_fields` takes, if this is a frame, some fields or records."""
        return None

    def with_fields(self, fields: Any) -> Lazy:
        """What the argument `fields` would have given, for one of `columns` or a list of them."""
        raise NotImplementedError

    def meaning(self) -> Meaning:
        """The units of the values and the names of the axes, as far as they are still known."""
        return Meaning()

    @property
    def padding(self) -> Padding:
        beneath = [source.padding for source in self.inputs if isinstance(source, Lazy)]
        return max(beneath, default=Padding.NONE)

    def unpadded(self) -> Lazy | None:
        """For a padded array, its rows as they were before, but cut to the padded shape."""
        return None

    def narrowed(self, rows: Rows) -> Lazy:
        """The same array with no more padding than these rows need."""
        return self

    def mask(self) -> Lazy:
        """For a padded array, booleans that are True on its real values."""
        raise ValueError(f"{self.label} is not padded, so it has no mask. Call pad() first.")


class View(Lazy):
    """A transformation of `base`. By default it reads the same rows of `base`, whole.

    Args:
        step: All that decides how the view's values differ from those of `base`.
    """

    def __init__(self, base: Lazy, *step: object) -> None:
        self.base = base
        self.inputs = (base,)
        self.made_from = (base,)
        self.catalog = base.catalog
        self.shape = base.shape
        self.dtype = base.dtype
        self.cache_config = base.cache_config.then(type(self).__name__, *step)

    def translate(self, selection: Selection) -> SourceReads:
        return super().translate(selection.limited(0))

    def present_files(self) -> tuple[File, ...]:
        return self.base.present_files()

    def meaning(self) -> Meaning:
        """A view that traces boxes only picks values or adds axes in front, unless it says more."""
        return self.base.meaning() if self.traces_boxes else Meaning()
