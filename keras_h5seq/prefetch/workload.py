"""What a loop asks of one stored array, estimated from a few of its batches."""

from __future__ import annotations

import dataclasses
import itertools
import mmap

import numpy as np

from keras_h5seq.cache.policy import is_costly
from keras_h5seq.io.range_reader import FileRanges
from keras_h5seq.prefetch.arrays import Selections
from keras_h5seq.prefetch.order import ReadOrder
from keras_h5seq.readers.source import Source


@dataclasses.dataclass(frozen=True)
class Workload:
    """The figures from which the policy chooses.

    Attributes:
        stored_bytes: The size of the array in its files, or in its copy.
        request_bytes: What the array's disk or server streams in the time of one more request.
        batch_rows: The array's rows in a batch.
        batch_requests: The places that a batch reads, neighbours counted as one.
        batches: How many batches it takes to go through the loader's rows once.
        batch_decoding: The bytes that a batch decodes, if chunks hold many rows.
        spread: The fraction of the array between the first and the last row in use.
        is_in_order: Whether each batch lies further on in the array than the one before.
        can_hold: Whether the array's rows are dense and read whole, as the window needs them.
    """

    num_rows: int
    row_bytes: int
    stored_bytes: int
    request_bytes: int
    batch_rows: int
    batch_requests: int
    batches: int
    batch_decoding: float = 0
    spread: float = 1
    is_remote: bool = False
    is_in_order: bool = False
    can_hold: bool = True

    @property
    def share(self) -> float:
        """The fraction of the array's rows that a pass of the loader reads."""
        return min(1, self.batch_rows * self.batches / self.num_rows)

    @property
    def batch_bytes(self) -> float:
        """The stored bytes under one batch, in whole pages."""
        stored_row_bytes = self.stored_bytes / self.num_rows
        return self.batch_rows * stored_row_bytes + self.batch_requests * mmap.PAGESIZE

    @property
    def touched_bytes(self) -> float:
        """The stored bytes under all batches."""
        return min(self.spread * self.stored_bytes, self.batch_bytes * self.batches)

    def pass_cost(self, batches: int) -> float:
        """The bytes that are streamed or decoded to read so many batches in file order."""
        whole = self.stored_bytes
        if self.batch_decoding:
            whole = self.num_rows * self.row_bytes
        cost = whole * self.spread
        if self.is_in_order:
            cost *= min(1, batches / self.batches)
        return cost


def workload_of(
    stored: Source, order: ReadOrder, samples: list[Selections], ranges: list[FileRanges]
) -> Workload:
    """The workload of `stored`, from the requests of a few batches and all of its byte ranges."""
    reader = stored.inputs[0]
    whole_rows = [[asked for asked in requests if not asked.size] for requests in samples]
    is_read_whole = any(whole_rows)
    if is_read_whole:  # any boxes beside the whole rows are read in place, whatever is chosen
        samples = [requests for requests in whole_rows if requests]
    batches = [np.sort(np.concatenate([asked.rows for asked in requests])) for requests in samples]
    band_steps = np.diff(batches[0] // reader.band)
    band_count = 1 + np.count_nonzero(band_steps)
    lowest = min(rows[0] for rows in batches)
    highest = max(rows[-1] for rows in batches)
    is_ascending = all(rows[-1] <= later[0] for rows, later in itertools.pairwise(batches))
    is_dense = reader.row_bytes > 0 and not reader.dtype.hasobject
    batch_decoding = 0.0
    if is_costly(reader):
        batch_decoding = int(band_count) * reader.cost
    stored_bytes = sum(sizes.sum().item() for _, _, sizes in ranges)
    return Workload(
        num_rows=stored.shape[0],
        row_bytes=reader.row_bytes,
        stored_bytes=stored_bytes,
        request_bytes=max(file.request_bytes for file in stored.files),
        batch_rows=_width([len(rows) for rows in batches]),
        batch_requests=1 + int(np.count_nonzero(band_steps > 1)),
        batches=order.per_pass,
        batch_decoding=batch_decoding,
        spread=(highest - lowest + 1) / stored.shape[0],
        is_remote=any(file.is_remote for file, _, _ in ranges),
        is_in_order=is_ascending and not order.is_random,
        can_hold=is_dense and is_read_whole and order.is_predictable,
    )


def _width(counts: list[int]) -> int:
    """The most rows that a batch is likely to have, from those of a few batches."""
    # The last batch may be short. If the others differ too, leave room for still wider ones.
    others = counts[:-1] or counts
    return max(counts) + 2 * (max(others) - min(others))
