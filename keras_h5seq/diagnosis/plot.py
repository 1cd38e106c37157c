"""The picture behind `Report.plot`."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from keras_h5seq.diagnosis.data_checks import features
from keras_h5seq.diagnosis.sample import Sample
from keras_h5seq.rows import Array

_SHOWN = 6
_MOST_LINES = 8
_MOST_BARS = 64


class _NotebookFigure(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        stream = io.BytesIO()
        self.savefig(stream, format="png")
        return stream.getvalue()


def draw(sample: Sample, classes: dict[str, Array]) -> Figure:
    """A figure with the first input's samples above, and its ranges and the first target below."""
    inputs = sample.part("x")
    if not inputs:
        raise ValueError("There is nothing to plot: `x` holds no real numbers.")
    name, x = next(iter(inputs.items()))
    target, y = next(iter(sample.part("y").items()), ("y", None))
    figure = _NotebookFigure(figsize=(11, 6), layout="constrained")
    halves: Any = figure.subfigures(2, 1, height_ratios=(2, 3))
    top, bottom = halves

    top.suptitle(f"Samples of {name}, each {x.shape[1:]} {x.dtype}", parse_math=False)
    shown = np.unique(np.linspace(0, len(x) - 1, _SHOWN).astype(int))
    for axes, position in zip(top.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        _draw_sample(axes, _with_gaps(x[position]))
        title = f"row {sample.rows[position]:,}"
        if target in classes:
            title += f", class {classes[target][position]}"
        axes.set_title(title, fontsize=9)
        axes.tick_params(labelsize=7)

    left, right = bottom.subplots(1, 2)
    _draw_ranges(left, name, x)
    if target in classes:
        _draw_class_counts(right, target, classes[target])
    elif y is not None:
        _draw_histogram(right, target, y)
    else:
        _draw_histogram(right, name, x)
    return figure


def _draw_class_counts(axes: Axes, name: str, classes: Array) -> None:
    axes.bar(*np.unique(classes, return_counts=True))
    axes.xaxis.set_major_locator(MaxNLocator(20, integer=True))
    axes.set(xlabel="class", ylabel="rows sampled")
    axes.set_title(f"Class counts of {name}", parse_math=False)


def _draw_histogram(axes: Axes, name: str, values: Array) -> None:
    axes.hist(values[np.isfinite(values)].astype(float), bins=50)
    axes.set(xlabel="value", ylabel="count")
    axes.set_title(f"Values of {name}", parse_math=False)


def _with_gaps(values: Array) -> Array:
    """`values` with NaN in place of infinity, which a plot leaves blank."""
    return np.where(np.isfinite(values), values, np.nan).astype(np.float32)


def _draw_sample(axes: Axes, values: Array) -> None:
    """Draw a sample as a picture in colour or in gray, or else as one or more lines."""
    values = _drawable(values)
    if values.ndim == 3:
        values = np.nan_to_num(values)
        axes.imshow((values - values.min()) / (np.ptp(values) or 1))
    elif values.ndim == 2 and (min(values.shape) > _MOST_LINES or len(values) == values.shape[1]):
        is_long = max(values.shape) > 2 * min(values.shape)
        axes.imshow(values, cmap="gray", aspect="auto" if is_long else "equal")
    else:
        if values.ndim == 2 and len(values) < values.shape[1]:  # time runs along the longer axis
            values = values.T
        axes.plot(values, linewidth=1, marker="." if len(values) <= 32 else None)


def _drawable(values: Array) -> Array:
    """A sample, or a slice of it, with one or two axes, or with three colours on a third."""
    values = np.atleast_1d(values.squeeze())
    if values.ndim == 3 and values.shape[0] == 3 and values.shape[-1] > 4:  # channels first
        values = np.moveaxis(values, 0, -1)
    while values.ndim > 2 and values.shape[2:] != (3,):
        if values.shape[-1] <= 4:
            values = values[..., 0]  # the first channel
        else:
            values = values[len(values) // 2]  # the middle layer
    side = math.isqrt(len(values))
    if values.ndim == 1 and side >= 8 and side * side == len(values) and _is_picture(values, side):
        values = values.reshape(side, side)
    return values


def _is_picture(flat: Array, side: int) -> bool:
    """Whether values one line apart are alike, as in a flattened picture."""
    centred = np.nan_to_num(flat) - np.nan_to_num(flat).mean()
    return bool(centred[side:] @ centred[:-side] > 0.3 * (centred @ centred))


def _draw_ranges(axes: Axes, name: str, x: Array) -> None:
    columns = np.ma.masked_invalid(features(x).astype(np.float32))
    low = columns.min(axis=0).filled(np.nan)
    mean = columns.mean(axis=0).filled(np.nan)
    high = columns.max(axis=0).filled(np.nan)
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
