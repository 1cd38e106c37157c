"""The picture behind `Report.plot`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from keras_h5seq.diagnosis.data_checks import features
from keras_h5seq.diagnosis.sample import Sample
from keras_h5seq.rows import Array

_SHOWN = 6
_MOST_LINES = 8
_MOST_BARS = 64


def draw(sample: Sample, classes: dict[str, Array]) -> Any:
    """The first input's samples above; its ranges and the first target's spread below."""
    inputs = sample.part("x")
    if not inputs:
        raise ValueError("There is nothing to plot: `x` holds no real numbers.")
    name, x = next(iter(inputs.items()))
    target, y = next(iter(sample.part("y").items()), ("y", None))
    figure: Any = Figure(figsize=(11, 6), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=(2, 3))

    top.suptitle(f"Samples of {name}, each {x.shape[1:]} {x.dtype}", parse_math=False)
    shown = np.unique(np.linspace(0, len(x) - 1, _SHOWN).astype(int))
    for axes, at in zip(top.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        _draw_sample(axes, _with_gaps(x[at]))
        label = f", class {classes[target][at]}" if target in classes else ""
        axes.set_title(f"row {sample.rows[at]:,}{label}", fontsize=9)
        axes.tick_params(labelsize=7)

    left, right = bottom.subplots(1, 2)
    _draw_ranges(left, name, x)
    if target in classes:
        right.bar(*np.unique(classes[target], return_counts=True))
        right.xaxis.set_major_locator(MaxNLocator(20, integer=True))
        right.set(xlabel="class", ylabel="rows sampled")
        right.set_title(f"Class counts of {target}", parse_math=False)
    else:
        values = x if y is None else y
        right.hist(values[np.isfinite(values)].astype(float), bins=50)
        right.set(xlabel="value", ylabel="count")
        right.set_title(f"Values of {name if y is None else target}", parse_math=False)
    return figure


def _with_gaps(values: Array) -> Array:
    return np.where(np.isfinite(values), values, np.nan).astype(np.float32)


def _draw_sample(axes: Any, values: Array) -> None:
    values = np.atleast_1d(values.squeeze())
    if values.ndim == 3 and values.shape[0] == 3 and values.shape[-1] > 4:  # channels first
        values = np.moveaxis(values, 0, -1)
    while values.ndim > 2 and not (values.ndim == 3 and values.shape[-1] == 3):
        values = values[..., 0] if values.shape[-1] <= 4 else values[len(values) // 2]
    side = math.isqrt(len(values))
    if values.ndim == 1 and side >= 8 and side * side == len(values) and _is_picture(values, side):
        values = values.reshape(side, side)

    if values.ndim == 3:
        values = np.nan_to_num(values)
        axes.imshow((values - values.min()) / (np.ptp(values) or 1))
    elif values.ndim == 2 and (min(values.shape) > _MOST_LINES or len(values) == values.shape[1]):
        is_long = max(values.shape) > 2 * min(values.shape)
        axes.imshow(values, cmap="gray", aspect="auto" if is_long else "equal")
    else:
        series = values.T if values.ndim == 2 and len(values) < values.shape[1] else values
        axes.plot(series, linewidth=1, marker="." if len(series) <= 32 else None)


def _is_picture(flat: Array, side: int) -> bool:
    """In a flattened image, values one line apart are alike."""
    centred = np.nan_to_num(flat) - np.nan_to_num(flat).mean()
    return bool(centred[side:] @ centred[:-side] > 0.3 * (centred @ centred))


def _draw_ranges(axes: Any, name: str, x: Array) -> None:
    columns = np.ma.masked_invalid(features(x).astype(np.float32))
    low, mean, high = (
        stat(axis=0).filled(np.nan) for stat in (columns.min, columns.mean, columns.max)
    )
    places = np.arange(len(mean))
    if len(places) <= _MOST_BARS:
        axes.vlines(places, low, high, linewidth=4, alpha=0.4, label="min to max")
        axes.plot(places, mean, "o", markersize=4, label="mean")
    else:
        axes.fill_between(places, low, high, alpha=0.4, label="min to max")
        axes.plot(places, mean, linewidth=1, label="mean")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="feature (last axis)", ylabel="value", xlim=(-0.5, len(places) - 0.5))
    axes.set_title(f"Value ranges of {name}", parse_math=False)
    axes.legend(fontsize=8)
