"""Keeping windows from running across files that do not follow on in time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.formats.alignment import times
from keras_h5seq.formats.alignment.times import TimeSpan
from keras_h5seq.index.manifest import Manifest
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.rows import Rows


def with_cuts_at_gaps(base: Lazy, cuts: Rows) -> Rows:
    """`cuts`, which no window crosses, and the joins of files where time jumps or stands still.

    Raises if time goes back at a join that windows would cross.
    """
    catalog = base.catalog
    if catalog is None or len(catalog.keys) < 2:
        return cuts
    is_crossed = ~np.isin(catalog.bounds[1:-1], cuts)
    joins = set(np.flatnonzero(is_crossed).tolist())
    gaps = []
    for join, goes_back in times.breaks(list(time_spans(base)), joins):
        earlier = catalog.name(join)
        later = catalog.name(join + 1)
        if goes_back:
            raise ValueError(
                f"Windows would run from {earlier} into {later}, but by their time coordinates "
                "that goes back in time. List the files in order of time, or leave out across=True."
            )
        notify.log.info("No window runs from %s into %s, which does not follow on", earlier, later)
        gaps.append(catalog.bounds[join + 1])
    return np.union1d(cuts, np.array(gaps, np.int64))


def time_spans(array: Lazy) -> Iterator[TimeSpan | None]:
    """The time that each dataset covers. Nothing unless the rows of the first are time steps."""
    catalog = array.catalog
    if catalog is None or catalog.picks is not None:
        return
    files = [catalog.files[owner] for owner in catalog.owners.tolist()]
    counts = np.diff(catalog.bounds).tolist()
    with Manifest(list(dict.fromkeys(files)), array.cache_config.cache) as manifest:
        for number, (file, key) in enumerate(zip(files, catalog.keys, strict=True)):
            with manifest.of(file) as scanned:
                found = key and scanned.ask(MetadataQuery.of(times.time_span, key))
            if found and TimeSpan(*found).step_count == counts[number]:
                yield TimeSpan(*found)
            elif number:
                yield None
            else:
                return


def jumps_within_datasets(base: Lazy) -> Rows:
    """The rows whose time does not follow on from that of the row before, in the same dataset."""
    jumps = [np.zeros(0, np.int64)]
    for start, span in zip(base.cuts().tolist(), time_spans(base), strict=False):
        if span:
            jumps.append(start + np.array(span.jumps, np.int64))
    return np.concatenate(jumps)
