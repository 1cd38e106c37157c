"""Reading the plain data that pandas pickles into attributes, without running anything."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np


class _Dtype:
    """Stands in for `numpy.dtype`, keeping only what it takes to read one number or string."""

    def __init__(self, code: str, *_: object) -> None:
        self.code = code
        self.order = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


def _scalar(described: _Dtype, raw: bytes) -> Any:
    dtype = np.dtype(described.order + described.code)
    if dtype.kind not in "biufU":
        raise pickle.UnpicklingError(f"it holds a {dtype} value")
    if not raw:
        return ""
    return np.frombuffer(raw, dtype)[0].item()


def _encode(text: str, _: str) -> bytes:
    return text.encode("latin-1")


# Column labels are often NumPy scalars, whose pickles name these.
_STAND_INS = {
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy._core.multiarray", "scalar"): _scalar,
    ("_codecs", "encode"): _encode,
}


class _DataOnly(pickle.Unpickler):
    """An unpickler that makes plain values only, and calls nothing but the stand-ins."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _STAND_INS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return _STAND_INS[module, name]


def load_data(raw: bytes, label: str) -> Any:
    try:
        return _DataOnly(io.BytesIO(raw), encoding="utf-8").load()
    except Exception as error:  # a malformed pickle can raise almost anything
        raise ValueError(
            f"The column names of {label} are pickled objects, not plain names ({error}), and "
            "loading them could run code from the file. If you trust it, read it with pandas and "
            "save it again with string or integer column names."
        ) from None
