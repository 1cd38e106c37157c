"""Patches: boxes over the leading axes of each sample. Positions are computed, never listed."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.lazy import Lazy, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads
from keras_h5seq.rows import Array, Rows, bounds_of, ceil_div, run_of, spanned


class Patches(View):
    """The patches of all samples, sample by sample and then in C order.

    Attributes:
        sample_shapes: A line for each sample of `base`, or one for all if they are dense.
        grids: How many patches lie along each axis, with a line for each of `sample_shapes`.
    """

    has_pieces = True
    keeps_row_numbers = False
    traces_boxes = True

    def __init__(self, base: Lazy, size: Any, stride: Any) -> None:
        shapes = base.shapes()
        if not base.is_ragged:
            shapes = shapes[:1]
        self.sample_shapes = shapes
        self.size = arguments.sizes("size", size)
        rank = len(self.size)
        self.stride = self.size
        if stride is not None:
            self.stride = arguments.sizes("stride", stride, rank)
        super().__init__(base, self.size, self.stride)
        self._require_fit()
        self.grids = ceil_div(shapes[:, :rank] - self.size, np.array(self.stride)) + 1
        self.slides = bool((np.less(self.stride, self.size) & (self.grids > 1)).any())
        repeats = base.shape[0] // len(shapes)
        if self.grids.prod(axis=1, dtype=float).sum() * repeats >= 2**62:
            raise ValueError(f"{base.label} has too many patches to number. Raise `stride`.")
        self._bounds = bounds_of(self.grids.prod(axis=1))
        patch_count = int(self._bounds[-1]) * repeats
        self.shape = (patch_count, *self.size, *shapes[0, rank:].tolist())
        self.dtype = base.value_dtype
        self.classes = base.classes
        self.catalog = base.catalog and base.catalog.renumbered(self.first_of)

    def first_of(self, samples: Rows) -> Rows:
        """The number of each sample's first patch."""
        if len(self.grids) == 1:
            return samples * int(self._bounds[1])
        return self._bounds[samples]

    def samples_of(self, rows: Rows) -> Rows:
        """The sample that each patch lies in."""
        if len(self.grids) == 1:
            return rows // int(self._bounds[1])
        return run_of(self._bounds, rows)

    def shape_of(self, samples: Rows | int) -> Rows:
        """The shape of one sample or of several, along the axes that patches move on."""
        return self.sample_shapes[samples % len(self.sample_shapes), : len(self.size)]

    def positions(self, sample: int) -> list[Rows]:
        """Where a sample's patches start along each axis. The last one ends at the edge."""
        lasts = self.shape_of(sample) - self.size
        return [
            np.append(np.arange(0, last, step), last)
            for last, step in zip(lasts, self.stride, strict=True)
        ]

    def boxes(self, rows: Rows) -> Selection:
        """The patches with these numbers, as boxes in the samples of `base`."""
        samples = self.samples_of(rows)
        grids = self.grids[samples % len(self.grids)]
        places = np.empty_like(grids)
        rest = rows - self.first_of(samples)
        for axis in reversed(range(len(self.size))):
            rest, places[:, axis] = np.divmod(rest, grids[:, axis])
        corners = np.minimum(places * self.stride, self.shape_of(samples) - self.size)
        return Selection(samples, 1, corners, self.size)

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        return self.base.read(self.boxes(rows), context)

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.base, self.boxes(selection.rows))]

    def regions_beneath(self, regions: Regions) -> RegionsBeneath:
        """The samples whose patches a region holds all of, and boxes for its other patches."""
        if regions.has_boxes and not regions.is_coarse:
            return [(self.base, self._boxes_under(regions))]
        regions = regions.without_boxes()
        first_whole = self.samples_of(regions.starts - 1) + 1
        stop_whole = self.samples_of(regions.stops)
        head_stops = np.minimum(regions.stops, self.first_of(first_whole))
        tail_starts = np.maximum(head_stops, self.first_of(stop_whole))
        under = self._layers_under if regions.is_coarse else self._boxes_under
        return [
            (self.base, regions.moved(first_whole, stop_whole)),
            (self.base, under(regions.moved(regions.starts, head_stops))),
            (self.base, under(regions.moved(tail_starts, regions.stops))),
        ]

    def lying_over(self, regions: Regions) -> Regions:
        """The patches over some regions of `base`, each cut to its part of the region's box."""
        if not regions.has_boxes:
            return regions.moved(self.first_of(regions.starts), self.first_of(regions.stops))
        rank = len(self.size)
        regions = regions.by_row().with_box_rank(rank)
        numbers = np.zeros(len(regions), np.int64)  # of each patch, within its sample
        for axis, (size, stride) in enumerate(zip(self.size, self.stride, strict=True)):
            # The last patch is moved in, so the one after a box's end may still lie over it.
            grid_lengths = self.grids[regions.starts % len(self.grids), axis]
            firsts = ((regions.lows[:, axis] - size) // stride).clip(0, grid_lengths - 1)
            stops = np.minimum(regions.highs[:, axis] // stride + 2, grid_lengths)
            counts = stops - firsts
            regions = regions.pick(np.arange(len(regions)).repeat(counts))
            numbers = (numbers * grid_lengths).repeat(counts) + spanned(firsts, counts)
        rows = self.first_of(regions.starts) + numbers
        corners = self.boxes(rows).corners
        lows = regions.lows.copy()
        highs = regions.highs.copy()
        lows[:, :rank] = (lows[:, :rank] - corners).clip(0, self.size)
        highs[:, :rank] = (highs[:, :rank] - corners).clip(0, self.size)
        return regions.replace(lows=lows, highs=highs).moved(rows, rows + 1)

    def _boxes_under(self, regions: Regions) -> Regions:
        """A box in `base` for each patch of the regions."""
        rank = len(self.size)
        regions = regions.by_row().with_box_rank(rank)
        patches = self.boxes(regions.starts)
        lows = regions.lows.copy()
        highs = regions.highs.copy()
        lows[:, :rank] += patches.corners
        highs[:, :rank] = patches.corners + np.minimum(highs[:, :rank], self.size)
        return regions.replace(lows=lows, highs=highs).moved(patches.starts, patches.starts + 1)

    def _layers_under(self, regions: Regions) -> Regions:
        """For regions that each lie in one sample, a box that is cut only on the first axis."""
        first = self.boxes(regions.starts)
        last = self.boxes(regions.stops - 1)
        layers = regions.replace(
            lows=first.corners[:, :1], highs=last.corners[:, :1] + self.size[0]
        )
        return layers.moved(first.starts, first.starts + 1)

    def _require_fit(self) -> None:
        shapes = self.sample_shapes
        rank = len(self.size)
        if rank > shapes.shape[1]:
            raise ValueError(
                f"Patches of {self.size} need samples with at least {rank} axes, but those of "
                f"{self.base.label} have shape {tuple(shapes[0].tolist())}. If the whole dataset "
                "is one sample, pass stack=True."
            )
        self._refuse_samples(
            shapes[:, :rank] < self.size,
            "is smaller than a patch. Call pad() first, or use smaller patches",
        )
        self._refuse_samples(
            shapes[:, rank:] != shapes[0, rank:],
            "differs from the first along an axis that patches keep whole. Call pad() first",
        )

    def _refuse_samples(self, is_bad: Array, fault: str) -> None:
        """Raise for the first sample that `is_bad` along any axis."""
        if is_bad.any():
            sample = int(is_bad.any(axis=1).argmax())
            shape = tuple(self.sample_shapes[sample].tolist())
            raise ValueError(
                f"For patches of {self.size}, the sample of shape {shape} in "
                f"{self.base.locate(sample)} {fault}."
            )
