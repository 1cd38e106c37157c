"""Train Keras models on HDF5 files as on NumPy arrays."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keras_h5seq.array.h5array import H5Array, concatenate
    from keras_h5seq.diagnosis.report import check
    from keras_h5seq.sequence.h5sequence import H5Sequence
    from keras_h5seq.write.predict import predict_to_h5
    from keras_h5seq.write.writer import write_h5

__version__ = "0.2.0"
__all__ = ["H5Array", "H5Sequence", "check", "concatenate", "predict_to_h5", "write_h5"]

# Names load on first use: importing Keras takes seconds, and most of the package does without it.
_MODULE_OF = {
    "H5Array": "array.h5array",
    "H5Sequence": "sequence.h5sequence",
    "concatenate": "array.h5array",
    "check": "diagnosis.report",
    "predict_to_h5": "write.predict",
    "write_h5": "write.writer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
