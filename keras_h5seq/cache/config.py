"""What the user's `cache` argument allows for one array."""

from __future__ import annotations

import dataclasses
import time

from keras_h5seq.cache.paths import CachePath, CacheSetting, cache_path_for, digest_of
from keras_h5seq.io.file import File

_LONGEST_TICK_SECONDS = 2.1


@dataclasses.dataclass(frozen=True)
class CacheConfig:
    """Where the copies of one array go.

    Attributes:
        key: A digest of all that decides the array's values, apart from the state of its files.
        repack: The command that would rewrite the data in a fast layout.
    """

    cache: CacheSetting
    key: str
    repack: str

    def then(self, *step: object) -> CacheConfig:
        """The configuration for a part of the array, or for what is made from it."""
        return dataclasses.replace(self, key=digest_of((self.key, step)))

    def path_for(self, files: tuple[File, ...]) -> CachePath | None:
        if not self.cache or self.cache == "auto":
            return cache_path_for(self.cache, None, None, is_secret=True)
        # A later run could not tell that a file has changed if its server gives no tag, or if it
        # was written within the present tick of the file system's clock, which is soon over.
        deadline = time.monotonic() + _LONGEST_TICK_SECONDS
        for file in files:
            while not (file.is_remote or file.is_settled() or time.monotonic() > deadline):
                time.sleep(0.005)
        setting = self.cache if all(file.is_settled() for file in files) else "auto"
        versions = [(file.key, file.fingerprint) for file in files]
        return cache_path_for(setting, self.key, versions, any(file.is_remote for file in files))
