"""Writing data in a layout that shuffles fast."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from keras_h5seq import arguments
from keras_h5seq.write import output
from keras_h5seq.write.arrays import write_array
from keras_h5seq.write.samples import write_samples


def write_h5(
    path: str | os.PathLike[str],
    data: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    *,
    compression: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Stream data into a plain HDF5 file that shuffles fast, and return its path.

    The file appears whole or not at all.

    ```python
    write_h5("train.h5", {"images": x, "labels": y})
    write_h5("train.h5", ({"image": load(name), "label": label} for name, label in listing))
    ```

    Args:
        path: The file to create.
        data: A dict of arrays, which may be lazy, or an iterable of one dict for each sample.
            Samples may differ in their first axis.
        compression: None, "gzip", "lzf", "zstd", "lz4" or "blosc". Each row is compressed on its
            own; rows under 256 bytes would not shrink, and are left plain.
        overwrite: Whether an existing file may be replaced.
    """
    filters = output.filter_options(compression)
    overwrite = arguments.flag("overwrite", overwrite)
    if not isinstance(data, Iterable) or isinstance(data, str) or hasattr(data, "shape"):
        raise TypeError(
            "`data` must be a dict of arrays or an iterable of one dict for each sample, but got "
            f"a {type(data).__name__}. For one array, pass {{'x': array}}."
        )
    target = Path(os.path.expanduser(path))
    with output.new_file(str(target), overwrite, "overwrite=True") as (file, check):
        if isinstance(data, Mapping):
            for name, values in data.items():
                write_array(file, name, values, filters, check)
        else:
            write_samples(file, data, filters, target, check)
        if not len(file):
            raise ValueError(f"There is nothing to write to {target}: `data` is empty.")
    return target
