"""What the user's `cache` argument allows for one array."""

from __future__ import annotations

import dataclasses

from keras_h5seq.io.cache_paths import CachePath, CacheSetting, cache_path_for, digest_of
from keras_h5seq.io.file import File, can_tell_changes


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

    def for_this_run(self) -> CacheConfig:
        """For values that no key can stand for, such as a function's, so that no copy is kept."""
        return dataclasses.replace(self, cache=self.cache and "auto")

    def path_for(self, files: tuple[File, ...]) -> CachePath | None:
        """Where the copy goes, if its values come from `files`. None for `cache=False`."""
        if not self.cache or self.cache == "auto":
            return cache_path_for(self.cache, None, None, is_secret=True)
        setting = self.cache if can_tell_changes(files) else "auto"
        versions = [(file.key, file.fingerprint) for file in files]
        is_secret = any(file.is_remote for file in files)
        return cache_path_for(setting, self.key, versions, is_secret)
