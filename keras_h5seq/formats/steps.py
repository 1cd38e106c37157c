"""Samples that differ in shape, as `write_h5` stores them.

Each is flattened into a variable-length row, and an attribute holds the shape after its first axis.
If other axes differ too, the attribute is -1, and each row is a record of `shape` and `values`.
"""

from __future__ import annotations

import math

import numpy as np

from keras_h5seq.index.dataset import Dataset
from keras_h5seq.names import encoded
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, Wrapper
from keras_h5seq.readers.vlen import element_of
from keras_h5seq.rows import Array, Rows, objects

ATTRIBUTE, ANY_SHAPE = "keras_h5seq_step_shape", -1


def shaped(reader: Source, dataset: Dataset) -> Source:
    if ATTRIBUTE not in dataset.attrs or len(reader.shape) != 1:
        return reader
    if reader.dtype.names == ("shape", "values"):
        return _Reshaped(reader, dataset)
    if reader.element is None:
        return reader
    step = np.ravel(dataset.attrs[ATTRIBUTE])
    if step.dtype.kind not in "iu" or (step < 1).any():
        raise ValueError(
            f"The attribute {ATTRIBUTE} of {dataset.label} is no shape. Write it again."
        )
    return _Unflattened(reader, tuple(step.tolist()), dataset.label)


class _Unflattened(Wrapper):
    def __init__(self, source: Source, step: tuple[int, ...], label: str) -> None:
        super().__init__(source)
        self._step, self._label, self.rank = step, label, 1 + len(step)

    def shapes(self) -> Rows:
        lengths = self.source.shapes() // math.prod(self._step)
        return np.column_stack([lengths, np.tile(self._step, (len(lengths), 1))])

    def read_rows(self, rows: Rows) -> Array:
        samples, size, shaped = self.source.read(Selection(rows)), math.prod(self._step), []
        for row, sample in zip(rows, samples, strict=True):
            if len(sample) % size:
                raise ValueError(
                    f"Row {row:,} of {self._label} has {len(sample):,} values, which do not make "
                    f"steps of shape {self._step}. Write the file again."
                )
            shaped.append(sample.reshape(-1, *self._step))
        return objects(shaped)


class _Reshaped(Wrapper):
    def __init__(self, source: Source, dataset: Dataset) -> None:
        super().__init__(source)
        self.element, self.rank = element_of(source.dtype["values"]), source.dtype["shape"].shape[0]
        self.dtype, self._dataset, self._label = np.dtype(object), dataset, dataset.label

    def read_rows(self, rows: Rows) -> Array:
        records = self.source[rows]
        for row, (shape, values) in zip(rows, records, strict=True):
            if math.prod(shape.tolist()) != len(values) or (shape < 0).any():
                raise ValueError(
                    f"Row {row:,} of {self._label} does not fit its shape. Write it again."
                )
        return objects(values.reshape(shape) for shape, values in records)

    def shapes(self) -> Rows:
        with self._dataset.origin.hdf5() as root:  # which, unlike a reader, can skip the values
            return np.asarray(root[encoded(self._dataset.key)].fields("shape")[()], np.int64)
