"""An object on a server, as a source of bytes."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import h5py
import numpy as np

from keras_h5seq import counters
from keras_h5seq.io import pages
from keras_h5seq.io.cache_paths import (
    CachePath,
    CacheSetting,
    NoRoomError,
    cache_path_for,
    private_path,
)
from keras_h5seq.io.file_object import open_as_hdf5
from keras_h5seq.io.mirrored import MirroredFile
from keras_h5seq.io.pages import PAGE
from keras_h5seq.io.ranges import ByteSpan
from keras_h5seq.io.remote import transport
from keras_h5seq.io.remote.answers import ObjectChanged, RangesIgnored, Version
from keras_h5seq.io.remote.file_object import RemoteFileObject
from keras_h5seq.io.remote.rate_limits import RateLimit, rate_limit_of
from keras_h5seq.io.remote.urls import Url
from keras_h5seq.rows import Rows

# Under a rate limit, each request asks for this much. At 133 requests a minute, that is 37 MB/s.
LARGE_REQUEST = 2**24
_LARGE_CLAIM_SECONDS = 30

_known: weakref.WeakValueDictionary[Any, RemoteFile] = weakref.WeakValueDictionary()


class RemoteFile(MirroredFile):
    """Get one from `remote_file`. Under a server's rate limit, it makes few, large requests."""

    is_confined = True
    can_settle = False
    was_downloaded_whole = False

    def __init__(self, url: Url, version: Version, cache_path: CachePath | None) -> None:
        super().__init__(cache_path)
        self.url = url
        self.version = version
        self.path = str(url)
        self.key = url.key
        self.fingerprint = (version.size, version.tag)
        self.size = version.size
        self._last_resort: CachePath | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.url, self.version, self.cache_path)

    @property
    def request_bytes(self) -> int:
        return LARGE_REQUEST if self._rate_limit.is_in_force else super().request_bytes

    @property
    def longest_request(self) -> int:
        return LARGE_REQUEST if self._rate_limit.is_in_force else super().longest_request

    @property
    def widest_gap(self) -> int:
        return LARGE_REQUEST if self._rate_limit.is_in_force else 0

    def is_unchanged(self) -> bool:
        return self.seems_unchanged()

    def ask_if_changed(self) -> bool:
        if not self._rate_limit.can_spare_a_request():
            return False  # every answer with data is still checked
        try:
            return transport.version_of(self.url) != self.version
        except FileNotFoundError:
            return True

    def change_error(self) -> OSError:
        return ObjectChanged.at(self.url)

    def is_settled(self) -> bool:
        return bool(self.version.tag)

    def hdf5(self, *, despite_writers: bool = False) -> h5py.File:
        return open_as_hdf5(self, RemoteFileObject(self))

    def wait_for_server(self, stop: threading.Event | None) -> None:
        self._rate_limit.wait(stop)

    def expect(self, offsets: Rows, sizes: Rows | int) -> None:
        if not self._rate_limit.is_in_force:
            super().expect(offsets, sizes)

    def claim(self, wanted: Rows, seconds: int = pages.CLAIM_SECONDS) -> Rows:
        """Under a rate limit, also the pages around those wanted, if the mirror can keep them."""
        if not self._rate_limit.is_in_force:
            return super().claim(wanted, seconds)
        if self.mirror():
            block_starts = np.unique(wanted * PAGE // LARGE_REQUEST) * LARGE_REQUEST
            wanted = self.absent(self.pages_under(block_starts, LARGE_REQUEST))
        return super().claim(wanted, _LARGE_CLAIM_SECONDS)

    def read_spans(self, spans: list[ByteSpan]) -> dict[ByteSpan, bytes]:
        try:
            return transport.fetch(self.url, self.version, spans)
        except RangesIgnored:
            self._download()
            return {}
        except ObjectChanged:
            self._has_changed = True
            raise

    @property
    def _rate_limit(self) -> RateLimit:
        return rate_limit_of(self.url)

    def _download(self) -> None:
        """Fetch the whole object into a mirror, whatever `cache` says: there is no other way."""
        path = self.cache_path or self._last_resort or private_path()
        self.cache_path = self._last_resort = path
        everything = self.pages_under(np.zeros(1, np.int64), self.size)

        def write(offset: int, content: bytes) -> None:
            if not mirror.write([(offset, content)]):
                raise NoRoomError(f"too little is left in {path.folder}")

        try:
            mirror = self.mirror_at(path)
            with path.locked():
                if lacking := len(mirror.missing(everything)):
                    path.require_room(lacking * PAGE)
                    transport.download(self.url, self.version, write)
                    counters.add(counters.BYTES_FETCHED, self.size)
                    mirror.record(everything)
        except NoRoomError as error:
            raise OSError(
                f"The server of {self.path} ignores Range requests, and there is no room to "
                f"download it whole ({error}). Pass cache=<a folder with room>."
            ) from None
        self.was_downloaded_whole = True


def remote_file(url: Url, cache: CacheSetting) -> RemoteFile:
    """The object as it is now. Arrays over one version share one mirror."""
    version = transport.version_of(url)
    # With no tag, a later run could not tell whether what was kept is still true.
    setting = cache and (cache if version.tag else "auto")
    key = url.key, version, setting
    file = _known.get(key) if version.tag else None
    if file is None:
        path = cache_path_for(setting, url.key, version, is_secret=True) if version.size else None
        file = _known[key] = RemoteFile(url, version, path)
    file.url = url  # its signature may be newer
    return file


def _shared(url: Url, version: Version, path: CachePath | None) -> RemoteFile:
    key = url.key, version, path and path.path
    return _known.get(key) or _known.setdefault(key, RemoteFile(url, version, path))
