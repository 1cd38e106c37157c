"""Finding the rows that cannot be read, and going on past them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from keras_h5seq.order.members import Members, take
from keras_h5seq.rows import Rows
from keras_h5seq.sequence.sources import Sources

_CAUSES_SHOWN = 3


@dataclasses.dataclass
class Damage:
    """The positions, in a view of `members`, that were found to be unreadable so far."""

    sources: Sources
    members: Members
    causes: dict[int, str] = dataclasses.field(default_factory=dict)

    @property
    def positions(self) -> Rows:
        return np.array(sorted(self.causes), np.int64)

    def readable(self, positions: Rows) -> Rows:
        """Those of `positions` that can be read."""
        if cause := self._cause_of_failure(positions):
            self._require_unchanged_files()
            # In stored order, the rows of a damaged chunk lie together, and sound halves are large.
            self._sift(positions[take(self.members, positions).argsort()], cause)
            self._require_unchanged_files()
            return positions[[position not in self.causes for position in positions.tolist()]]
        return positions

    def _sift(self, positions: Rows, cause: str) -> None:
        """Halve rows that fail to read for `cause`, until it can be noted for single rows."""
        if len(positions) == 1:
            self.causes[int(positions[0])] = cause
            return
        for half in np.array_split(positions, 2):
            if cause_in_half := self._cause_of_failure(half):
                self._sift(half, cause_in_half)

    def _cause_of_failure(self, positions: Rows) -> str | None:
        try:
            self.sources.read(take(self.members, positions))
        except (OSError, ValueError) as error:
            return str(error) or repr(error)
        return None

    def _require_unchanged_files(self) -> None:
        """A file that has changed raises, and is not counted as damaged rows."""
        for stored in self.sources.stored:
            stored.refresh()

    def problems(self, is_full: bool) -> Iterator[str]:
        """The message about the unreadable rows, if any. `is_full` says that all rows were read."""
        if not self.causes:
            return
        if is_full:
            scope = f"of all {len(self.members):,} rows"
            remedy = "Leave out report.bad_rows with `subset`"
        else:
            scope = "of the rows sampled"
            remedy = "Find them all with full=True (--full)"
        causes = list(dict.fromkeys(self.causes[position] for position in sorted(self.causes)))
        shown = " ".join(causes[:_CAUSES_SHOWN])
        yield f"{len(self.causes):,} {scope} cannot be read. {remedy}. {shown}"
