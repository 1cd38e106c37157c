"""An object on a server, as a source of bytes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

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
from keras_h5seq.io.remote.file_object import RemoteFileObject, without_holding_h5py
from keras_h5seq.io.remote.rate_limits import RateLimit, rate_limit_of
from keras_h5seq.io.remote.urls import Url
from keras_h5seq.rows import Rows

T = TypeVar("T")

# Under a rate limit, each request asks for this much. At 133 requests a minute, that is 37 MB/s.
LARGE_REQUEST = 2**24
_LARGE_CLAIM_SECONDS = 30

_known: weakref.WeakValueDictionary[Any, RemoteFile] = weakref.WeakValueDictionary()


class RemoteFile(MirroredFile):
    """An object on a server. Get one from `remote_file`.

    Once its server has shown a rate limit, it is fetched in few, large requests.
    """

    url: Url
    is_confined = True
    can_settle = False
    is_scanned_by_thread = True

    def __init__(self, url: Url, version: Version, cache_path: CachePath | None) -> None:
        super().__init__(cache_path)
        self.url = url
        self.version = version
        self.path = str(url)
        self.key = url.key
        self.fingerprint = (version.size, version.tag)
        self.size = version.size
        # Where the object was downloaded to, in case `cache_path` is given up for lack of room.
        self._download_path: CachePath | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.url, self.version, self.cache_path)

    @property
    def request_bytes(self) -> int:
        if self._rate_limit.is_in_force:
            return LARGE_REQUEST
        return super().request_bytes

    @property
    def longest_request(self) -> int:
        if self._rate_limit.is_in_force:
            return LARGE_REQUEST
        return super().longest_request

    @property
    def widest_gap(self) -> int:
        if self._rate_limit.is_in_force:
            return LARGE_REQUEST
        return super().widest_gap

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

    def scanned(self, scan: Callable[[], T]) -> T:
        return without_holding_h5py(self, scan)

    def wait_for_server(self) -> None:
        self._rate_limit.wait()

    def expect(self, offsets: Rows, sizes: Rows | int) -> None:
        if not self._rate_limit.is_in_force:
            super().expect(offsets, sizes)

    def claim(self, wanted: Rows, seconds: int = pages.CLAIM_SECONDS) -> Rows:
        """Under a rate limit, claim the pages around those wanted too, if there is a mirror."""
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
        path = self.cache_path or self._download_path or private_path()
        self.cache_path = path
        self._download_path = path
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
    if cache and not version.tag:  # a later run could not tell whether a kept mirror is still true
        cache = "auto"
    key = (url.key, version, cache)
    file = _known.get(key)
    if file is None or not version.tag:
        path = None
        if version.size:
            path = cache_path_for(cache, url.key, version, is_secret=True)
        file = _known[key] = RemoteFile(url, version, path)
    file.url = url  # its signature may be newer
    return file


def _shared(url: Url, version: Version, path: CachePath | None) -> RemoteFile:
    """Unpickle a `RemoteFile`, as one object for all the arrays that use it."""
    key = (url.key, version, path and path.path)
    return _known.get(key) or _known.setdefault(key, RemoteFile(url, version, path))
