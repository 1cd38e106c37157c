"""Predictions streamed into a file."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import keras
import numpy as np

from keras_h5seq import arguments, notify
from keras_h5seq.array.h5array import H5Array
from keras_h5seq.sequence import nests
from keras_h5seq.sequence.core import core_of
from keras_h5seq.sequence.h5sequence import H5Sequence
from keras_h5seq.sequence.serving import prepare
from keras_h5seq.write import output


def predict_to_h5(
    model: Any,
    loader: H5Sequence,
    path: str | os.PathLike[str],
    *,
    compression: str | None = None,
    overwrite: bool = False,
) -> Any:
    """Write `model.predict(loader)` batch by batch, and return `H5Array`s in its structure.

    The file appears whole or not at all. One output is the dataset `predictions`; several are
    `predictions/0`, `predictions/1` and so on, or are named by their keys.

    Args:
        compression: As for `write_h5`.
        overwrite: Whether an existing file may be replaced.
    """
    if not isinstance(loader, H5Sequence):
        raise TypeError(
            f"`loader` must be an H5Sequence, but got a {type(loader).__name__}. Wrap arrays as "
            "H5Sequence(x=...)."
        )
    filters, overwrite = output.filter_options(compression), arguments.flag("overwrite", overwrite)
    view = loader if core_of(loader).plan.is_ordered else loader.ordered()
    plan, target = core_of(view).plan, os.path.expanduser(path)
    count, start = min(view.num_samples, len(plan) * plan.batch_size), 0
    with (
        output.new_file(target, overwrite, "overwrite=True") as (file, check),
        notify.progress("Predicting", count) as advance,
    ):
        prepare(view)
        with contextlib.closing(iter(view)) as batches:  # type: ignore[type-var]
            for batch in batches:
                results = model.predict_on_batch(batch[0])
                for way, values in keras.tree.flatten_with_path(results):
                    key, values = _key_of(way), _storable(values)
                    shape = (count, *values.shape[1:])
                    if start == 0:
                        file.create_dataset(
                            key,
                            shape,
                            values.dtype,
                            **output.fast_layout(shape, values.dtype, filters),
                        )
                    size = len(next(nests.batch_leaves(batch))[1])
                    if values.shape != (size, *file[key].shape[1:]):
                        raise ValueError(
                            "The model must give a row of one shape for each sample, but for "
                            f"{size} of them it gave {key!r} of shape {values.shape}, after rows "
                            f"of {file[key].shape[1:]}. Pad all batches alike."
                        )
                    file[key][start : start + size] = values
                start += size
                check()
                advance(size)
        if start != count:
            raise ValueError(
                f"The loader gave {start:,} rows for its {count:,}. Keep the row count in "
                "`__getitem__`."
            )
    arrays = [H5Array(target, _key_of(way)) for way, _ in keras.tree.flatten_with_path(results)]
    return keras.tree.pack_sequence_as(results, arrays)


def _key_of(way: tuple[Any, ...]) -> str:
    return "/".join(["predictions", *(str(step).replace("/", "%2F") for step in way)])


def _storable(values: Any) -> Any:
    """HDF5 has no bfloat16, and float32 holds all its values."""
    values = np.asarray(values)
    return (
        values.astype(np.float32) if values.dtype.name.startswith(("bfloat", "float8")) else values
    )
