"""Warning of windows that would run across files which do not follow on in time."""

from __future__ import annotations

import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.formats.alignment import times
from keras_h5seq.index.manifest import Manifest
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.rows import Rows


def warn_of_breaks(base: Lazy, cuts: Rows) -> None:
    """`cuts` are the time steps that no window crosses."""
    catalog = base.catalog
    if catalog is None or catalog.picks is not None or len(catalog.keys) < 2:
        return
    files = [catalog.files[owner] for owner in catalog.owners.tolist()]
    spans: list[list[float] | None] = []
    with Manifest(list(dict.fromkeys(files)), base.cache_config.cache) as manifest:
        for file, key, count in zip(files, catalog.keys, np.diff(catalog.bounds), strict=True):
            with manifest.of(file) as scanned:
                span = scanned.ask(MetadataQuery.of(times.time_span, key)) if key else None
            spans.append(span if span and span[0] == count else None)  # else rows are no time steps
            if spans[0] is None:
                return
    joins = set(np.flatnonzero(~np.isin(catalog.bounds[1:-1], cuts)).tolist())
    if found := times.first_break(spans, joins):
        number, gap = found
        notify.warn(
            f"Windows run from {catalog.name(number)} into {catalog.name(number + 1)}, which does "
            f"not follow on: by its time coordinate it starts {abs(gap) / 3600:,.6g} hours "
            f"{'after' if gap > 0 else 'before'} the other's last step. List the files in order of "
            "time, or pass `groups` or across=False where there is a gap."
        )
