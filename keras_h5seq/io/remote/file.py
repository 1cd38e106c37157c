"""An object on a server, as a source of bytes.

Fetched pages go to the object's mirror: a sparse local file that all workers share. Without a
mirror, or once the disk allowance is spent, they are held in memory for a while.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import h5py
import numpy as np

from keras_h5seq import counters, notify, system
from keras_h5seq.io import pages, ranges
from keras_h5seq.io.block_store import BlockStore
from keras_h5seq.io.cache_paths import (
    CachePath,
    CacheSetting,
    NoRoomError,
    cache_path_for,
    private_path,
)
from keras_h5seq.io.file import File, Located
from keras_h5seq.io.file_object import open_as_hdf5
from keras_h5seq.io.pages import CLAIM_SECONDS, PAGE
from keras_h5seq.io.ranges import Span
from keras_h5seq.io.remote import transport
from keras_h5seq.io.remote.answers import ObjectChanged, RangesIgnored, Version
from keras_h5seq.io.remote.file_object import RemoteFileObject
from keras_h5seq.io.remote.urls import Url
from keras_h5seq.rows import Rows, spanned

# A server sends about this much in the time of one more request, so smaller gaps are fetched too.
REQUEST_BYTES = 2**18
_THREADS = 48
_LONGEST_REQUEST, _REQUESTS_AT_ONCE = 2**22, 64
_FEW_RANGES = 8
# The fraction of a load that may be fetched again, where that joins ranges into one request.
_OVERLAP = 0.04
_RECHECK_SECONDS, _JUST_NOW_SECONDS = 30, 0.002

_known: weakref.WeakValueDictionary[Any, RemoteFile] = weakref.WeakValueDictionary()


@functools.cache
def background() -> ThreadPoolExecutor:
    """The threads that wait for servers."""
    return ThreadPoolExecutor(_THREADS, "keras_h5seq fetch")


system.after_fork(background.cache_clear)


class RemoteFile(File):
    """Get one from `remote_file`. `cache_path` is where its mirror goes, if it may have one."""

    is_remote, is_confined, was_downloaded_whole = True, True, False

    def __init__(self, url: Url, version: Version, cache_path: CachePath | None) -> None:
        super().__init__()
        self.url, self.version, self.cache_path = url, version, cache_path
        self.path, self.key = str(url), url.key
        self.fingerprint, self.size = (version.size, version.tag), version.size
        self._name = uuid.uuid4().int  # under which its pages are held in memory
        self._has_changed, self._checked_at = False, time.monotonic()
        self._mirror_identity: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.url, self.version, self.cache_path)

    @property
    def request_bytes(self) -> int:
        return REQUEST_BYTES

    def is_unchanged(self) -> bool:
        """Rechecks the version in the background every 30 s, as cached reads send no requests."""
        if time.monotonic() - self._checked_at > _RECHECK_SECONDS:
            self._checked_at = time.monotonic()
            background().submit(self.recheck)
        if (mirror := self._handles.get("mirror")) and not mirror.is_intact():
            self._forget_mirror()
        return not self._has_changed

    def recheck(self) -> None:
        try:
            self._has_changed |= transport.version_of(self.url) != self.version
        except FileNotFoundError:
            self._has_changed = True
        except OSError as error:  # what was fetched is still of the one version
            notify.log.info("%s", error)
        self._checked_at = time.monotonic()

    @property
    def was_just_checked(self) -> bool:
        return time.monotonic() - self._checked_at < _JUST_NOW_SECONDS

    def change_error(self) -> OSError:
        return ObjectChanged.at(self.url)

    def is_settled(self) -> bool:
        return bool(self.version.tag)

    def view(self, offsets: Rows, sizes: Rows | int) -> Located:
        wanted, held = self.pages_under(offsets, sizes), dict[int, bytes]()
        while True:
            mirror = self.mirror()
            lacking = (mirror.missing(wanted) if mirror else wanted).tolist()
            if mirror and not lacking:
                return mirror.buffer, offsets
            held |= pages.recall(self._name, lacking)
            if not (absent := [page for page in lacking if page not in held]):
                break
            if len(claimed := self._claim(np.array(absent))):
                held |= self.fetch(claimed)
            else:
                time.sleep(0.002)
        contents = (held.get(page) or mirror.block(page) for page in wanted.tolist())  # type: ignore[union-attr]
        places = wanted.searchsorted(offsets // PAGE) * PAGE + offsets % PAGE
        return memoryview(b"".join(contents)), places

    def expect(self, offsets: Rows, sizes: Rows | int) -> None:
        if len(wanted := self._claim(self.absent(self.pages_under(offsets, sizes)))):
            background().submit(self.fetch, wanted)  # a failure recurs for whoever needs the pages

    def load(self, offsets: Rows, sizes: Rows | int, stop: threading.Event | None = None) -> None:
        starts, stops = ranges.merged(offsets, offsets + sizes, REQUEST_BYTES)
        wanted = self.pages_under(starts, stops - starts)
        if mirror := self.mirror():
            mirror.load(mirror.recorded(wanted) * PAGE, PAGE)
        if len(lacking := self._claim(self.absent(wanted))):
            firsts, ends = ranges.merged(lacking, lacking + 1, 0)
            gaps = firsts[1:] - ends[:-1]
            order = gaps.argsort(kind="stable")
            bridged = order[gaps[order].cumsum() <= _OVERLAP * len(wanted)]
            self.fetch(np.union1d(lacking, spanned(ends[bridged], gaps[bridged])))

    def hdf5(self, *, despite_writers: bool = False) -> h5py.File:
        return open_as_hdf5(self, RemoteFileObject(self))

    def open(self) -> int:
        mirror = self.mirror()
        if mirror is None:
            raise FileNotFoundError(self.path)
        return mirror.open()

    def mapped(self, *, random: bool = True) -> memoryview | None:
        return mirror.buffer if (mirror := self.mirror()) else None

    def can_map(self, offsets: Rows, sizes: Rows | int) -> bool:
        mirror = self.mirror()
        return mirror is not None and not len(mirror.missing(self.pages_under(offsets, sizes)))

    def close(self) -> None:
        self._forget_mirror()
        if self.cache_path:
            self.cache_path.release()

    def mirror(self) -> BlockStore | None:
        path = self.cache_path
        if path is None:
            return None
        try:
            mirror = self.handle("mirror", lambda: self._new_mirror(path))
        except NoRoomError as error:
            notify.log.info("Reading %s by ranges, and keeping none: %s", self.path, error)
            self.cache_path = None
            self._forget_mirror()
            return None
        # Handles are dropped and reopened. If the file was replaced meanwhile, its pages are gone.
        if mirror.identity != self._mirror_identity:
            File.generation += self._mirror_identity is not None
            self._mirror_identity = mirror.identity
        return mirror

    def pages_under(self, offsets: Rows, sizes: Rows | int) -> Rows:
        if offsets.size <= _FEW_RANGES:  # as with a batch over many files, where NumPy is slower
            spans = zip(offsets.ravel().tolist(), (offsets + sizes).ravel().tolist(), strict=True)
            runs = [range(at // PAGE, -(-min(end, self.size) // PAGE)) for at, end in spans]
            if sum(map(len, runs)) <= 8 * _FEW_RANGES:
                return np.array(sorted(set().union(*runs)), np.int64)
        ends = -(-np.minimum(offsets + sizes, self.size) // PAGE)
        firsts, stops = ranges.merged(offsets // PAGE, ends, 0)
        return spanned(firsts, np.maximum(0, stops - firsts))

    def absent(self, wanted: Rows) -> Rows:
        """Those of the pages that are neither in the mirror nor in memory."""
        lacking = mirror.missing(wanted) if (mirror := self.mirror()) else wanted
        held = pages.recall(self._name, lacking.tolist())
        return np.setdiff1d(lacking, list(held), assume_unique=True) if held else lacking

    def fetch(self, wanted: Rows) -> dict[int, bytes]:
        """Ask the server for these pages. Returns those that did not go into the mirror."""
        starts, stops = ranges.merged(wanted * PAGE, np.minimum((wanted + 1) * PAGE, self.size), 0)
        spans = [
            (at, min(at + _LONGEST_REQUEST, stop))
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
            for at in range(start, stop, _LONGEST_REQUEST)
        ]
        fetched: dict[int, bytes] = {}
        try:
            for group in _in_groups(spans):
                contents = transport.fetch(self.url, self.version, group)
                counters.add(counters.BYTES_FETCHED, sum(map(len, contents)))
                fetched |= self._keep([(s[0], c) for s, c in zip(group, contents, strict=True)])
        except RangesIgnored:
            self._download()
        except ObjectChanged:
            self._has_changed = True
            raise
        finally:
            if mirror := self.mirror():
                mirror.unclaim(wanted)
            else:
                pages.unclaim(self._name, wanted.tolist())
        return fetched

    def _claim(self, wanted: Rows) -> Rows:
        """Those of the pages that no one else is fetching, which the caller now must."""
        if mirror := self.mirror():
            return mirror.claim(wanted, CLAIM_SECONDS)
        return np.array(pages.claim(self._name, wanted.tolist()), np.int64)

    def _keep(self, pieces: list[tuple[int, bytes]]) -> dict[int, bytes]:
        """Store pieces that each start a page. Returns the pages that went to memory."""
        written, held = 0, dict[int, bytes]()
        if mirror := self.mirror():
            with contextlib.suppress(NoRoomError):
                written = mirror.write(pieces)
            for offset, content in pieces[:written]:
                mirror.record(offset // PAGE + np.arange(-(-len(content) // PAGE)))
        for offset, content in pieces[written:]:
            held |= pages.remember(self._name, offset, content)
        return held

    def _download(self) -> None:
        """Fetch the whole object into a mirror, whatever `cache` says: there is no other way."""
        path = self.cache_path or vars(self).setdefault("_last_resort", private_path())
        self.cache_path, everything = path, self.pages_under(np.zeros(1, np.int64), self.size)

        def write(offset: int, content: bytes) -> None:
            if not mirror.write([(offset, content)]):
                raise NoRoomError(f"too little is left in {path.folder}")

        try:
            mirror = self.handle("mirror", lambda: self._new_mirror(path))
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

    def _new_mirror(self, path: CachePath) -> BlockStore:
        return BlockStore(path, -(-self.size // PAGE), PAGE, is_sparse=True)

    def _forget_mirror(self) -> None:
        File.generation += 1
        self.drop_handles()


def _in_groups(spans: list[Span]) -> Iterator[list[Span]]:
    group, size = list[Span](), 0
    for span in spans:
        if len(group) == _REQUESTS_AT_ONCE or size >= 8 * _LONGEST_REQUEST:
            yield group
            group, size = [], 0
        group.append(span)
        size += span[1] - span[0]
    yield group


def room_for_mirrors(files: list[File], wanted: float) -> float:
    """The bytes that the mirrors of these files may take, counting what they hold already."""
    mirrored = [file for file in dict.fromkeys(files) if isinstance(file, RemoteFile)]
    paths = [file.cache_path for file in mirrored if file.cache_path]
    room = max(0, paths[0].room()) if paths else 0
    if room >= wanted:
        return room
    return room + PAGE * sum(mirror.filled() for file in mirrored if (mirror := file.mirror()))


def recheck_all(files: list[RemoteFile]) -> None:
    """Ask the servers whether files have changed. It waits only if one round trip covers all."""
    asked = [background().submit(file.recheck) for file in files if not file.was_just_checked]
    if len(asked) <= _THREADS:
        for future in asked:
            future.result()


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
