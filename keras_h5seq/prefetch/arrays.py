"""A loader's arrays, as reading ahead sees them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from keras_h5seq import machine
from keras_h5seq.cache import policy as copy_policy
from keras_h5seq.cache.copies import CachedSource
from keras_h5seq.cache.decoded_copy import DecodedCopy
from keras_h5seq.notify import WarnOnce
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.prefetch.order import ReadOrder, requests_to
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, descendants
from keras_h5seq.rows import Array, Rows

_BATCHES_SAMPLED = 8
# A loop that has taken only this many batches may be a mere glance at the data.
_FEW_BATCHES = 3

# What one batch asks of one stored array.
Selections = list[Selection]


@dataclasses.dataclass(frozen=True)
class LoaderArrays:
    """What reading ahead knows of a loader. The loader and all its views share one such record.

    Attributes:
        sources: The loader's lazy arrays, in the order in which a batch reads them.
        labels: The stored arrays beneath the sources, and what messages call each. A stored array
            has one input, its reader.
        read: Gives some rows of each of the sources, with floats in a given type, if any.
        depends_on_batch: Whether a source must be read one batch at a time.
    """

    sources: Sequence[Source]
    labels: dict[Source, str]
    read: Callable[[Rows, BatchContext, str | None], list[Array]]
    depends_on_batch: bool
    warn_of_refetching: WarnOnce = dataclasses.field(default_factory=WarnOnce)

    def __post_init__(self) -> None:
        copies = [part for part in descendants(self.labels) if isinstance(part, DecodedCopy)]
        warning = WarnOnce(is_spent=any(copy.warn_of_slowness.is_spent for copy in copies))
        for copy in copies:
            copy.warn_of_slowness = warning

    @property
    def decoded_copies(self) -> list[DecodedCopy]:
        readers = [stored.inputs[0] for stored in self.labels]
        return [reader for reader in readers if isinstance(reader, DecodedCopy)]

    @property
    def copies_of_views(self) -> list[CachedSource]:
        """The copies that lie above the stored arrays, such as that of resized pictures."""
        return [
            view
            for view in descendants(self.sources, self.labels)
            if isinstance(view, CachedSource)
        ]

    def requests_for(self, rows: Rows) -> dict[Source, Selections]:
        """What a batch of these rows asks of each stored array that it reads."""
        requests: dict[Source, Selections] = {}
        for stored, selection in requests_to(self.labels, self.sources, Selection(rows)):
            requests.setdefault(stored, []).append(selection)
        return requests

    def sample_requests(self, order: ReadOrder, number: int) -> dict[Source, list[Selections]]:
        """The requests of a few batches, spread over the epoch that holds batch `number`."""
        first = number - number % order.per_epoch
        count = min(_BATCHES_SAMPLED, order.per_epoch)
        samples: dict[Source, list[Selections]] = {}
        for step in np.linspace(0, order.per_epoch - 1, count).astype(int).tolist():
            for stored, requests in self.requests_for(order.rows_of(first + step)).items():
                samples.setdefault(stored, []).append(requests)
        return samples

    def batches_in_a_glance(self, order: ReadOrder) -> int:
        """How many batches a loop of unknown length takes before anything is prepared for it."""
        costly = [copy for copy in self.decoded_copies if copy.cost]
        if not (costly and order.is_random):
            return _FEW_BATCHES
        batch_size = len(order.rows_of(0))
        return min(copy_policy.batches_to_earn_copy(copy, batch_size) for copy in costly)

    def prepare_copies(self, order: ReadOrder) -> None:
        """Make the copies that a pass in this order needs, so that no worker has to."""
        if not any(isinstance(part, CachedSource) for part in descendants(self.sources)):
            return
        memory_left = min(machine.memory_budget(), int(machine.free_memory() / 2))
        for stored, samples in self.sample_requests(order, 0).items():
            requests = samples[0]
            rows_in_a_pass = sum(map(len, requests)) * order.per_pass
            share = min(1, rows_in_a_pass / stored.shape[0])
            is_read_whole = not requests[0].size
            for part in descendants([stored]):
                if isinstance(part, DecodedCopy):
                    part.prepare(share)
                    memory_left -= _hold_in_memory_if_refused(part, memory_left)
                elif isinstance(part, CachedSource) and is_read_whole:
                    part.prepare(share)
        for copy in self.copies_of_views:
            copy.prepare(1)


def _hold_in_memory_if_refused(copy: DecodedCopy, memory_left: int) -> int:
    """Use memory for a copy that may not go on disk. Returns the bytes that it takes there."""
    if not copy.refusal or copy.nbytes > memory_left:
        return 0
    if copy.cost:
        copy.hold_in_memory()
    return copy.nbytes
