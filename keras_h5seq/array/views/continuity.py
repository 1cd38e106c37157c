"""Warning of windows that would run across files which do not follow on in time."""

from __future__ import annotations

import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.formats.alignment import times
from keras_h5seq.formats.alignment.times import TimeSpan
from keras_h5seq.index.manifest import Manifest
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.io.cache_paths import CacheSetting
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.rows import Rows


def warn_of_breaks(base: Lazy, cuts: Rows) -> None:
    """Warn if windows cross between files that do not follow on. No window crosses `cuts`."""
    catalog = base.catalog
    if catalog is None or catalog.picks is not None or len(catalog.keys) < 2:
        return
    is_crossed = ~np.isin(catalog.bounds[1:-1], cuts)
    joins = set(np.flatnonzero(is_crossed).tolist())
    if found := times.first_break(_time_spans(catalog, base.cache_config.cache), joins):
        number, gap = found
        side = "after" if gap > 0 else "before"
        notify.warn(
            f"Windows run from {catalog.name(number)} into {catalog.name(number + 1)}, which does "
            f"not follow on: by its time coordinate it starts {abs(gap) / 3600:,.6g} hours "
            f"{side} the other's last step. List the files in order of "
            "time, or pass `groups` or across=False where there is a gap."
        )


def _time_spans(catalog: Catalog, cache: CacheSetting) -> list[TimeSpan | None]:
    """The time that each dataset covers. Empty unless the rows of the first are time steps."""
    files = [catalog.files[owner] for owner in catalog.owners.tolist()]
    spans: list[TimeSpan | None] = []
    with Manifest(list(dict.fromkeys(files)), cache) as manifest:
        for file, key, count in zip(files, catalog.keys, np.diff(catalog.bounds), strict=True):
            with manifest.of(file) as scanned:
                found = key and scanned.ask(MetadataQuery.of(times.time_span, key))
            if found and TimeSpan(*found).step_count == count:
                spans.append(TimeSpan(*found))
            elif spans:
                spans.append(None)
            else:
                break
    return spans
