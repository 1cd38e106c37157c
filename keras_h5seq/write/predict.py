"""Predictions streamed into a file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import h5py
import keras
import numpy as np

from keras_h5seq import arguments, notify
from keras_h5seq.array.h5array import H5Array, array_of, lazy_of
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.stored import Stored
from keras_h5seq.array.views.take import taken
from keras_h5seq.readers.source import descendants
from keras_h5seq.rows import Array
from keras_h5seq.sequence import nests
from keras_h5seq.sequence.core import core_of, require_all_rows
from keras_h5seq.sequence.epoch import prepare
from keras_h5seq.sequence.h5sequence import H5Sequence
from keras_h5seq.sequence.keras.classes import require_trained_classes
from keras_h5seq.sequence.keras.processes import require_one_process_to_predict
from keras_h5seq.sequence.next_epoch import finish_scoring
from keras_h5seq.sequence.parts import open_beside
from keras_h5seq.write import output
from keras_h5seq.write.arrays import write_array
from keras_h5seq.write.rows import write_rows


def predict_to_h5(
    model: Any,
    loader: H5Sequence,
    path: str | os.PathLike[str],
    *,
    keep: Mapping[str, Any] | None = None,
    compression: str | None = None,
    overwrite: bool = False,
) -> Any:
    """Write `model.predict(loader)` batch by batch, and return `H5Array`s in its structure.

    The file appears whole or not at all. One output is the dataset `predictions`; several are
    `predictions/0`, `predictions/1` and so on, or are named by their keys.

    Args:
        keep: Sources by name, such as ids, with a row for each row of the loader's sources. The
            view's rows of each are written beside the predictions.
        compression: As for `write_h5`.
        overwrite: Whether an existing file may be replaced.
    """
    if not isinstance(loader, H5Sequence):
        raise TypeError(
            f"`loader` must be an H5Sequence, but got a {type(loader).__name__}. Wrap arrays as "
            "H5Sequence(x)."
        )
    filters = output.filter_options(compression)
    overwrite = arguments.flag("overwrite", overwrite)
    view = loader if core_of(loader).row_order.is_ordered else loader.ordered()
    require_all_rows(view)
    require_one_process_to_predict()
    require_trained_classes(model, core_of(view).sources, "predict")
    row_order = core_of(view).row_order
    target = os.path.expanduser(path)
    count = min(view.num_samples, len(row_order) * row_order.batch_size)
    kept = _rows_to_keep(view, keep, count)
    lazies = [lazy_of(array) for array in kept.values() if isinstance(array, H5Array)]
    for source in descendants([*core_of(view).sources.lazies, *lazies]):
        if isinstance(source, Stored):
            output.require_not_a_source(target, source.files)
    start = 0
    with (
        output.new_file(target, overwrite, "overwrite=True") as (file, check),
        notify.progress("Predicting", count) as advance,
    ):
        for name, array in kept.items():  # first, so that a fault costs no predictions
            write_array(file, name, array, filters, check)
        prepare(view)
        with contextlib.closing(iter(view)) as batches:  # type: ignore[type-var]
            for batch in batches:
                results = model.predict_on_batch(batch[0])
                _, first_input = next(nests.batch_leaves(batch))
                rows = range(start, start + len(first_input))
                if core_of(view).sources.has_ragged:  # whose samples `preprocess` may have joined
                    rows = range(start, min(start + row_order.batch_size, count))
                for key, values in _by_key(results).items():
                    _write_output(file, key, _storable(values), rows, count, filters)
                start = rows.stop
                check()
                advance(len(rows))
        if start != count:
            raise ValueError(
                f"The loader gave {start:,} rows for its {count:,}. Keep the row count in "
                "`__getitem__`."
            )
    finish_scoring(view)
    return keras.tree.pack_sequence_as(results, [H5Array(target, key) for key in _by_key(results)])


def _rows_to_keep(view: H5Sequence, keep: Any, count: int) -> dict[str, H5Array | Array]:
    """The first `count` of the view's rows, in each of the sources of the argument `keep`."""
    if keep is None:
        return {}
    if not isinstance(keep, Mapping) or not all(isinstance(name, str) for name in keep):
        raise TypeError(
            f"`keep` must map names to sources, as in keep={{'id': ids}}, but got {keep!r:.80}."
        )
    sources = core_of(view).sources
    rows = view.rows()[:count]
    kept: dict[str, H5Array | Array] = {}
    for name, given in keep.items():
        if name.strip("/").partition("/")[0] == "predictions":
            raise ValueError(f"`keep` cannot use the name {name!r}, which the predictions have.")
        source = open_beside(given, f"keep[{name!r}]", sources.named, sources.request)
        kept[name] = array_of(taken(source, rows)) if isinstance(source, Lazy) else source[rows]
    return kept


def _by_key(results: Any) -> dict[str, Any]:
    """Each of a model's outputs, by the name of its dataset."""
    outputs = {}
    for steps, values in keras.tree.flatten_with_path(results):
        names = [str(step).replace("/", "%2F") for step in steps]
        outputs["/".join(["predictions", *names])] = values
    return outputs


def _write_output(
    file: h5py.File, key: str, values: Array, rows: range, count: int, filters: dict[str, Any]
) -> None:
    """Write one batch of an output. The first batch creates its dataset, with `count` rows."""
    if rows.start == 0:
        shape = (count, *values.shape[1:])
        layout = output.fast_layout(shape, values.dtype, filters)
        file.create_dataset(key, shape, values.dtype, **layout)
    dataset = file[key]
    if values.shape != (len(rows), *dataset.shape[1:]):
        raise ValueError(
            "The model must give a row of one shape for each sample, but for "
            f"{len(rows)} of them it gave {key!r} of shape {values.shape}, after rows "
            f"of {dataset.shape[1:]}. Pad all batches alike."
        )
    write_rows(dataset, rows.start, values)


def _storable(values: Any) -> Array:
    """`values` in a type that HDF5 has. bfloat16 and float8 become float32, exactly."""
    array: Array = np.asarray(values)
    if array.dtype.name.startswith(("bfloat", "float8")):
        return array.astype(np.float32)
    return array
