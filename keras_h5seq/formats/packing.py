"""netCDF's packed values, unpacked as xarray does."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_h5seq.formats import netcdf
from keras_h5seq.rows import Array

Attrs = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Unpack:
    """Stored values, read as `signed`, to `dtype`, with NaN in place of the `missing` ones."""

    signed: np.dtype[Any]
    dtype: np.dtype[Any]
    missing: tuple[Any, ...]
    scale: Any
    offset: Any

    def __call__(self, stored: Array) -> Array:
        stored = stored.astype(self.signed, copy=False)
        values = stored.astype(self.dtype)
        for missing in self.missing:
            values[stored == missing] = np.nan
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values


def is_packed(attrs: Attrs, stored: np.dtype[Any]) -> bool:
    """Whether the stored values would mislead. An integer's fill is often a known class."""
    fills = (np.ravel(attrs.get(name, [])) for name in ("_FillValue", "missing_value"))
    has_fill = stored.kind == "f" and any(
        e.dtype.kind in "iuf" and not np.isnan(e).all() for e in fills
    )
    return (
        has_fill or "scale_factor" in attrs or "add_offset" in attrs or _unsigned(attrs) == "true"
    )


def unpacking(attrs: Attrs, stored: np.dtype[Any], label: str) -> Unpack | None:
    """How to unpack `stored` values with those attributes; None if there is nothing to do."""
    if stored.kind not in "iuf":
        return None
    stored = stored.newbyteorder("=")
    scale, offset = (_numbers(attrs, name, label) for name in ("scale_factor", "add_offset"))
    if len(scale) > 1 or len(offset) > 1:
        raise ValueError(
            f"{label} has several values of scale_factor or add_offset, where netCDF allows one. "
            "Pass unpack=False and scale it in `preprocess`."
        )
    sign = {"true": "u", "false": "i"}.get(_unsigned(attrs)) if stored.kind != "f" else None
    signed = np.dtype(f"{sign}{stored.itemsize}") if sign else stored
    fills = _numbers(attrs, "_FillValue", label)
    if sign:
        fills = [np.array(fill).astype(signed)[()] for fill in fills]
    listed = [*fills, *_numbers(attrs, "missing_value", label)]
    missing = tuple(value for value in listed if not np.isnan(value))
    # The default fill counts wherever the result is floats anyway, and so has a NaN to give.
    is_netcdf = "DIMENSION_LIST" in attrs or netcdf.is_scale(attrs)
    is_floats = scale or offset or missing or stored.kind == "f"
    if is_netcdf and is_floats and not (fills or sign) and (fill := netcdf.default_fill(stored)):
        missing += (stored.type(fill),)
    if not (scale or offset or missing):
        return None if signed == stored else Unpack(signed, signed, (), None, None)
    dtype = np.dtype(_float_type(signed, scale, offset))
    return Unpack(signed, dtype, missing, next(iter(scale), None), next(iter(offset), None))


def _float_type(stored: np.dtype[Any], scale: list[Any], offset: list[Any]) -> Any:
    if scale and offset and type(scale[0]) is type(offset[0]) is np.float32:
        return np.float64 if stored.kind != "f" and stored.itemsize == 4 else np.float32
    if scale or offset:
        return np.float32 if not offset and type(scale[0]) is np.float32 else np.float64
    if stored.kind == "f":
        return stored
    return np.float32 if stored.itemsize <= 2 else np.float64


def _numbers(attrs: Attrs, name: str, label: str) -> list[Any]:
    values = np.ravel(attrs.get(name, []))
    if values.dtype.kind not in "iuf":
        raise ValueError(
            f"The attribute {name} of {label} must be a number, but is {values.tolist()}. "
            "Pass unpack=False to read the stored values."
        )
    return list(values)


def _unsigned(attrs: Attrs) -> str:
    value = np.ravel(attrs.get("_Unsigned", ""))[0]
    return (value.decode() if isinstance(value, bytes) else str(value)).lower()
