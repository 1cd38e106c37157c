"""netCDF's packed values, unpacked as xarray does."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from keras_h5seq.formats import netcdf
from keras_h5seq.names import as_text
from keras_h5seq.rows import Array

Attrs = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Unpack:
    """Reads values as `signed`, casts them to `dtype` and scales them. `missing` become NaN."""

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


def unpacking(attrs: Attrs, stored: np.dtype[Any], label: str) -> Unpack | None:
    """How to unpack `stored` values with those attributes; None if there is nothing to do."""
    if not attrs or stored.kind not in "iuf":
        return None
    stored = stored.newbyteorder("=")
    scale = _one_number(attrs, "scale_factor", label)
    offset = _one_number(attrs, "add_offset", label)
    is_scaled = scale is not None or offset is not None
    fills = _numbers(attrs, "_FillValue", label)

    signed = stored
    sign = {"true": "u", "false": "i"}.get(_unsigned(attrs))
    has_own_sign = sign is not None and stored.kind != "f"
    if has_own_sign:
        signed = np.dtype(f"{sign}{stored.itemsize}")
        fills = [np.array(fill).astype(signed)[()] for fill in fills]
    markers = [*fills, *_numbers(attrs, "missing_value", label)]
    missing = [value for value in markers if not np.isnan(value)]

    # The default fill counts wherever the result is floats anyway, and so has a NaN to give.
    is_netcdf = "DIMENSION_LIST" in attrs or netcdf.is_scale(attrs)
    gives_floats = is_scaled or missing or stored.kind == "f"
    default_fill = netcdf.default_fill(stored)
    if stored.itemsize == 1:  # a byte has no value to spare
        default_fill = None
    if is_netcdf and gives_floats and default_fill and not fills and not has_own_sign:
        missing.append(stored.type(default_fill))
    if is_scaled or missing:
        dtype = np.dtype(_float_type(signed, scale, offset))
        return Unpack(signed, dtype, tuple(missing), scale, offset)
    if signed != stored:
        return Unpack(signed, signed, missing=(), scale=None, offset=None)
    return None


def _float_type(stored: np.dtype[Any], scale: Any, offset: Any) -> DTypeLike:
    """The type of the unpacked values, by xarray's rules."""
    if scale is None and offset is None:
        if stored.kind == "f":
            return stored
        return np.float32 if stored.itemsize <= 2 else np.float64
    if type(scale) is not np.float32:
        return np.float64
    if offset is None:
        return np.float32
    is_32_bit_integer = stored.kind != "f" and stored.itemsize == 4
    if type(offset) is np.float32 and not is_32_bit_integer:
        return np.float32
    return np.float64


def _one_number(attrs: Attrs, name: str, label: str) -> Any:
    """The value of `scale_factor` or `add_offset`; None if there is none."""
    values = _numbers(attrs, name, label)
    if len(values) > 1:
        raise ValueError(
            f"{label} has several values of scale_factor or add_offset, where netCDF allows one. "
            "Pass unpack=False and scale it in `preprocess`."
        )
    return next(iter(values), None)


def _numbers(attrs: Attrs, name: str, label: str) -> list[Any]:
    values = np.ravel(attrs.get(name, []))
    if values.dtype.kind not in "iuf":
        raise ValueError(
            f"The attribute {name} of {label} must be a number, but is {values.tolist()}. "
            "Pass unpack=False to read the stored values."
        )
    return list(values)


def _unsigned(attrs: Attrs) -> str:
    """The attribute `_Unsigned` in lower case: "true", "false", or empty if there is none."""
    value = np.ravel(attrs.get("_Unsigned", ""))[0]
    return str(as_text(value)).lower()
