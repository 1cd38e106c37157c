"""What the user's `cache` allows, and the base of the readers that stand in front of a copy."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from keras_h5seq.cache.paths import CachePath, CacheSetting, cache_path_for, digest_of
from keras_h5seq.io.file import File
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Rows


@dataclasses.dataclass(frozen=True)
class CacheConfig:
    """Where the copies for one array go.

    Attributes:
        what: Stands for all that decides the array's values, apart from the state of its files.
        repack: The command that would rewrite the data in a fast layout.
    """

    cache: CacheSetting
    what: str
    repack: str

    def then(self, *step: object) -> CacheConfig:
        """For a part of the array, or for what is made from it."""
        return dataclasses.replace(self, what=digest_of((self.what, step)))

    def place(self, files: tuple[File, ...]) -> CachePath | None:
        if not self.cache or self.cache == "auto":
            return cache_path_for(self.cache, None, None, is_secret=True)
        is_remote = any(file.is_remote for file in files)
        # Without a tag from the server, a later run could not tell that an object has changed.
        is_checkable = all(file.is_settled() for file in files if file.is_remote)
        versions = [(file.key, file.fingerprint) for file in files]
        return cache_path_for(
            self.cache if is_checkable else "auto", self.what, versions, is_remote
        )


class Front(Source):
    """Gives the values of `source`, and may get them from somewhere quicker."""

    def __init__(self, source: Source) -> None:
        self.source, self.inputs, self.files = source, (source,), source.files
        self.shape, self.dtype, self.element = source.shape, source.dtype, source.element
        self.rank = source.rank
        self.cost, self.chunk, self.is_encoded = source.cost, source.chunk, source.is_encoded

    def shapes(self) -> Rows:
        return self.source.shapes()

    def blocks(self) -> Iterator[range]:
        return self.source.blocks()
