"""Everything that no direct reader can prove it understands goes through h5py."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

from keras_h5seq.index.dataset import Dataset, axis_first
from keras_h5seq.io.bitfields import has_bitfields, read_box
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import (
    HDF5_ERRORS,
    damaged,
    was_raised_by_h5py,
)
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.bands import bands_of, cuts_of, shifted
from keras_h5seq.readers.filters import compresses
from keras_h5seq.readers.h5py_handles import open_dataset
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import BLOCK_BYTES, Array, Box, Rows, is_run, spanned

# A call to h5py costs about as much as copying this many bytes.
_CALL_BYTES = 32 * 1024
# HDF5 says this of a chunk that it has read but cannot decode.
_DECODING_FAILED = "filter returned failure"


def element_of(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """The dtype of each row of a variable-length dataset; None for text, and for any other."""
    element = h5py.check_vlen_dtype(dtype)
    is_text = element is str or element is bytes  # not `in`: float64 equals None, for one
    if element is None or is_text:
        return None
    native: np.dtype[Any] = np.dtype(element).newbyteorder("=")
    return native


class Fallback(Source):
    """Reads a dataset through h5py: by slices, as index lists are slow, and each chunk only once.

    Args:
        sources: The other files that hold the dataset's values.
        cost: That of a virtual dataset's sources, since it has no chunks of its own.
    """

    def __init__(
        self, dataset: Dataset, axis: int, sources: tuple[File, ...] = (), cost: float = 0
    ) -> None:
        self.files = tuple(dict.fromkeys([dataset.origin, dataset.file, *sources]))
        self.shape = axis_first(dataset.shape, axis)
        self.dtype = dataset.dtype
        if len(self.shape) == 1:
            self.element = element_of(self.dtype)
        self.cost = cost or dataset.cost(axis)
        self.is_encoded = any(map(compresses, dataset.filters))
        self._dataset = dataset
        self._axis = axis
        # What HDF5 said of each chunk that it failed to decode, by its band and its part of a row.
        self._damage: dict[tuple[int, str], str] = {}
        if dataset.chunks and (dataset.filters or not self.dtype.hasobject):
            self.chunk = axis_first(dataset.chunk, axis)
        elif not self.dtype.hasobject:
            rows_worth_a_call = max(1, _CALL_BYTES // max(1, self.row_bytes))
            self.chunk = (rows_worth_a_call, *self.shape[1:])
        has_special_type = self.dtype.hasobject or has_bitfields(h5py.h5t.decode(dataset.datatype))
        is_plain = axis == 0 and dataset.rank > 0 and not has_special_type
        # Rows that share no chunk are read with one plain index each, h5py's quickest way.
        self._reads_row_by_row = is_plain and self.band == 1 and self.row_bytes <= BLOCK_BYTES

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_exiting():  # Python may have cleared the modules' names by now, `sys` among them
            return
        # The file may live on for other readers, and an h5py handle stops it being rewritten.
        self._dataset.origin.drop_handles()

    def read(self, selection: Selection) -> Array:
        least_reliable = max(self.files, key=lambda file: file.is_remote)
        return least_reliable.retried(lambda: self._read(selection))

    def _read(self, selection: Selection) -> Array:
        if self.is_ragged and selection.size:
            return selection.crop(self.read(selection.limited(0)), is_ragged=True)
        values = np.empty(selection.shape_from(self.shape), self.dtype)
        if values.size == 0:
            return values
        row = int(selection.starts[0])  # the one being read, for the message
        try:
            with open_dataset(self._dataset, self.files) as dataset:
                if self._reads_row_by_row and not selection.size:
                    for position, row in enumerate(selection.rows.tolist()):
                        values[position] = dataset[row]
                    return values
                for first, rows, box in selection.by_box(self.shape):
                    tiles = self._tiles(box)
                    for span, in_result, in_span in self._spans(rows, first):
                        row = span.start
                        for in_sample, in_box in tiles:
                            slab = self._slab_unless_damaged(dataset, span, in_sample)
                            values[(in_result, *in_box)] = slab[in_span]
        except HDF5_ERRORS as error:
            if not was_raised_by_h5py(error):
                raise
            raise damaged(f"Row {row:,} of {self._dataset.label}", error) from error
        return values

    def ranges(self, selection: Selection | None = None) -> Ranges:
        index = self._dataset.index
        if index is None:
            return
        if selection is None:
            yield self._dataset.file, index.offsets, index.sizes
        elif not self._axis and not selection.size:
            chunks_in_band = math.prod(index.grid[1:])
            bands = np.unique(selection.rows // self._dataset.chunk[0])
            starts = index.numbers.searchsorted(bands * chunks_in_band)
            stops = index.numbers.searchsorted((bands + 1) * chunks_in_band)
            places = spanned(starts, stops - starts)
            yield self._dataset.file, index.offsets[places], index.sizes[places]

    def _spans(
        self, rows: range | Rows, first: int
    ) -> Iterator[tuple[slice, slice | Rows, slice | Rows]]:
        """Slices of rows to read, where their rows go, and which of their rows are wanted."""
        height = self.band
        if is_run(rows):  # one call can then take several bands
            height *= max(1, BLOCK_BYTES // (self.row_bytes * self.band))
        for number, in_result, in_band in bands_of(rows, height, first):
            base = number * height
            if isinstance(in_band, slice):
                yield slice(base + in_band.start, base + in_band.stop), in_result, slice(None)
            else:
                start = int(in_band[0])
                stop = int(in_band[-1]) + 1
                yield slice(base + start, base + stop), in_result, in_band - start

    def _tiles(self, box: Box) -> list[tuple[Box, Box]]:
        """Parts of `box` that fit in memory: where each lies in a sample, and where in the box."""
        tile_shape = self.shape
        if self.chunk and self.band > 1 and self.row_bytes * self.band > BLOCK_BYTES:
            rank = self._dataset.rank  # the axes of an array type cannot be read in part
            tile_shape = (*self.chunk[:rank], *self.shape[rank:])
        tiles: list[tuple[Box, Box]] = [((), ())]
        for wanted, length in zip(box, tile_shape[1:], strict=True):
            parts = [cut.in_result for cut in cuts_of(wanted, length)]
            tiles = [
                ((*in_sample, shifted(part, wanted.start)), (*in_box, part))
                for in_sample, in_box in tiles
                for part in parts
            ]
        return tiles

    def _slab_unless_damaged(self, dataset: h5py.Dataset, span: slice, box: Box) -> Array:
        """As `_slab`, but a chunk that has failed to decode is not tried again for each row."""
        if self._damage:
            self._refuse_known_damage(span, box)
        try:
            return self._slab(dataset, span, box)
        except OSError as error:
            if _DECODING_FAILED not in str(error):
                raise
            self._note_damage(dataset, span, box)
            self._refuse_known_damage(span, box)
            raise

    def _note_damage(self, dataset: h5py.Dataset, span: slice, box: Box) -> None:
        """Try each band of rows on its own, since HDF5 does not say which chunk has failed."""
        for cut in cuts_of(span, self.band):
            try:
                self._slab(dataset, shifted(cut.in_result, span.start), box)
            except OSError as error:
                if _DECODING_FAILED not in str(error):
                    raise
                self._damage[cut.number, str(box)] = str(error)

    def _refuse_known_damage(self, span: slice, box: Box) -> None:
        for cut in cuts_of(span, self.band):
            if cause := self._damage.get((cut.number, str(box))):
                row = span.start + cut.in_result.start
                raise damaged(f"Row {row:,} of {self._dataset.label}", cause) from None

    def _slab(self, dataset: h5py.Dataset, span: slice, box: Box) -> Array:
        """`box` of the rows in `span`, with the rows first."""
        rank = self._dataset.rank
        if rank == 0:
            scalar = np.empty(self.shape, self.dtype)
            scalar[0] = read_box(dataset)
            return scalar[(span, *box)]
        index = (*box[: self._axis], span, *box[self._axis :])
        slab: Array = read_box(dataset, index[:rank])[(..., *index[rank:])]
        if self._axis:
            return np.moveaxis(slab, self._axis, 0)
        return slab
