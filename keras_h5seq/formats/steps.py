"""Samples that differ in shape, as `write_h5` stores them.

Each is flattened into a variable-length row, and an attribute holds the shape after its first axis.
If other axes differ too, the attribute is -1, and each row is a record of `shape` and `values`.
"""

from __future__ import annotations

import math

import numpy as np

from keras_h5seq.index.dataset import Dataset
from keras_h5seq.names import encoded
from keras_h5seq.readers.fallback import element_of
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, Wrapper
from keras_h5seq.rows import Array, Rows, objects

ATTRIBUTE = "keras_h5seq_step_shape"
ANY_SHAPE = -1


def shaped(reader: Source, dataset: Dataset) -> Source:
    """`reader` with each sample in its own shape again, if the dataset is stored in this way."""
    if ATTRIBUTE not in dataset.attrs or len(reader.shape) != 1:
        return reader
    if reader.dtype.names == ("shape", "values"):
        return _Reshaped(reader, dataset)
    if not reader.is_ragged:
        return reader
    step = np.ravel(dataset.attrs[ATTRIBUTE])
    if step.dtype.kind not in "iu" or (step < 1).any():
        raise ValueError(
            f"The attribute {ATTRIBUTE} of {dataset.label} is no shape. Write it again."
        )
    return _Unflattened(reader, tuple(step.tolist()), dataset.label)


class _Unflattened(Wrapper):
    """Flat rows, each as any number of steps of one shape."""

    def __init__(self, source: Source, step: tuple[int, ...], label: str) -> None:
        super().__init__(source)
        self.rank = 1 + len(step)
        self._step = step
        self._label = label

    def shapes(self) -> Rows:
        lengths = self.source.shapes() // math.prod(self._step)
        return np.column_stack([lengths, np.tile(self._step, (len(lengths), 1))])

    def read_rows(self, rows: Rows) -> Array:
        step_size = math.prod(self._step)
        shaped = []
        for row, sample in zip(rows, self.source.read(Selection(rows)), strict=True):
            if len(sample) % step_size:
                raise ValueError(
                    f"Row {row:,} of {self._label} has {len(sample):,} values, which do not make "
                    f"steps of shape {self._step}. Write the file again."
                )
            shaped.append(sample.reshape(-1, *self._step))
        return objects(shaped)


class _Reshaped(Wrapper):
    """Records of a shape and flat values, each as an array of that shape."""

    def __init__(self, source: Source, dataset: Dataset) -> None:
        super().__init__(source)
        self.dtype = np.dtype(object)
        self.element = element_of(source.dtype["values"])
        self.rank = source.dtype["shape"].shape[0]
        self._dataset = dataset

    def read_rows(self, rows: Rows) -> Array:
        records = self.source[rows]
        for row, (shape, values) in zip(rows, records, strict=True):
            if math.prod(shape.tolist()) != len(values) or (shape < 0).any():
                raise ValueError(
                    f"Row {row:,} of {self._dataset.label} does not fit its shape. Write it again."
                )
        return objects(values.reshape(shape) for shape, values in records)

    def shapes(self) -> Rows:
        with self._dataset.origin.hdf5() as root:  # which, unlike a reader, can skip the values
            return np.asarray(root[encoded(self._dataset.key)].fields("shape")[()], np.int64)
