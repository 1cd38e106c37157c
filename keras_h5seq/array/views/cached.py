"""Keeping the rows of a view that is slow to compute, such as resized pictures."""

from __future__ import annotations

from keras_h5seq import users
from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.cache.row_cache import RowCache
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads
from keras_h5seq.rows import Array, Rows


class Cached(View):
    """The dense rows of `base`, through a `RowCache` that is replaced after a rescan."""

    traces_boxes = True

    def __init__(self, base: Lazy) -> None:
        super().__init__(base)
        self._renew()  # now, so that workers agree on the path

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        self.verify(selection, context)
        if self.present_files() != self._files:
            self._renew()

        def read_from_base(rows: Rows) -> Array:
            return self.base.read(Selection(rows), context)

        return selection.crop(self._cache.rows_through(selection.rows, read_from_base))

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.base, selection.limited(0))]

    def close(self) -> None:
        if users.is_in_use(self):
            self.base.close()
        else:
            super().close()

    def _renew(self) -> None:
        self._files = self.present_files()
        self._cache = RowCache(self.base, self.base.cache_config.path_for(self._files), self.label)
        self.inputs = (self._cache,)
