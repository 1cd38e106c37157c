"""Compressed sparse matrices, given as dense rows. The whole matrix is never made dense."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads, files_of, read_spans, span_requests
from keras_h5seq.rows import Array, Rows, bounds_of, run_of

_ENTRIES_AT_ONCE = 2**21


class Sparse(Source):
    """Row `r` has the values `data[pointers[r]:pointers[r + 1]]` at those `indices`.

    Indices need not ascend, and values at the same index add, as in SciPy.
    """

    def __init__(
        self, pointers: Rows, indices: Source, data: Source, width: int, label: str
    ) -> None:
        self.inputs = (indices, data)
        self.files = files_of(self.inputs)
        self.shape = (len(pointers) - 1, width)
        self.dtype = data.dtype.newbyteorder("=")
        self.pointers = pointers
        self.label = label

    def read_rows(self, rows: Rows) -> Array:
        from scipy.sparse import csr_matrix  # it takes a while to import, and few need it

        bounds, columns, data = self.entries(rows)
        if data.dtype == np.float16:  # which SciPy lacks
            data = data.astype(np.float32)
        matrix = csr_matrix((data, columns, bounds), (len(rows), self.shape[1]))
        values: Array = matrix.toarray().astype(self.dtype, copy=False)
        return values

    def entries(self, rows: Rows) -> tuple[Rows, Array, Array]:
        """The bounds of each row's stored values, their columns, and the values."""
        starts, lengths = self._spans(rows)
        columns, data = (read_spans(source, starts, lengths) for source in self.inputs)
        bounds = bounds_of(lengths)
        # SciPy trusts the indices, and would write wherever they point.
        if len(columns) and not 0 <= columns.min() <= columns.max() < self.shape[1]:
            bad = ((columns < 0) | (columns >= self.shape[1])).argmax()
            raise ValueError(
                f"The sparse matrix {self.label} has the index {columns[bad]:,} in its stored row "
                f"{rows[run_of(bounds, bad)]:,}, which has only {self.shape[1]:,} places. Write it "
                "again."
            )
        index = np.int32 if self.shape[1] < 2**31 else np.int64
        return bounds, columns.astype(index, copy=False), data.astype(self.dtype, copy=False)

    def row_blocks(self) -> Iterator[Rows]:
        """All rows, a bounded number of stored values at a time."""
        first_entries = np.arange(0, self.pointers[-1], _ENTRIES_AT_ONCE)
        first_rows = run_of(self.pointers, first_entries).clip(0)
        cuts = np.unique([0, *first_rows, self.shape[0]])
        return map(np.arange, cuts[:-1], cuts[1:])

    def translate(self, selection: Selection) -> SourceReads:
        return span_requests(self.inputs, *self._spans(selection.rows))

    def _spans(self, rows: Rows) -> tuple[Rows, Rows]:
        """Where each row's stored values start, and how many there are."""
        starts = self.pointers[rows]
        return starts, self.pointers[rows + 1] - starts
