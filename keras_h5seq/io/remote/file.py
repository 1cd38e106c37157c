"""An object on a server, as a byte source."""

from __future__ import annotations

import contextlib
import os
import time
import uuid
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import h5py
import numpy as np

from keras_h5seq import notify
from keras_h5seq.cache.paths import (
    CachePath,
    CacheSetting,
    NoRoomError,
    cache_path_for,
    private_path,
)
from keras_h5seq.io import ranges
from keras_h5seq.io.file import File
from keras_h5seq.io.opening import HDF5_ERRORS, explain
from keras_h5seq.io.remote import pages, transport
from keras_h5seq.io.remote.file_object import Stream
from keras_h5seq.io.remote.pages import PAGE, Mirror
from keras_h5seq.io.remote.transport import Span, Version
from keras_h5seq.io.remote.urls import Url
from keras_h5seq.rows import Array, Rows, spanned

_THREADS = 48
_LONGEST_REQUEST = 2**22
_REQUESTS_AT_ONCE = 64
_FEW_RANGES = 8
# How long others wait for pages that someone has asked for, before they ask too.
CLAIM_SECONDS = 4
_RECHECK_SECONDS, _JUST_NOW_SECONDS = 30, 0.002

_known: weakref.WeakValueDictionary[Any, RemoteFile] = weakref.WeakValueDictionary()
_executors: dict[int, ThreadPoolExecutor] = {}


def background() -> ThreadPoolExecutor:
    """Threads that wait for servers. Each process has its own."""
    pid = os.getpid()
    return _executors.get(pid) or _executors.setdefault(
        pid, ThreadPoolExecutor(_THREADS, "keras_h5seq fetch")
    )


class RemoteFile(File):
    """Get it from `remote_file`. Pages go to the mirror at `place`, or without one, to memory."""

    is_remote, was_downloaded_whole = True, False

    def __init__(self, url: Url, version: Version, place: CachePath | None) -> None:
        super().__init__()
        self.url, self.version, self._place = url, version, place
        self.path, self.key = str(url), url.key
        self.fingerprint, self.size = (version.size, version.tag), version.size
        self._name = uuid.uuid4()  # of its pages in memory
        self._coming: dict[int, Future[Any]] = {}
        self._pid, self._has_changed = os.getpid(), False
        self._checked_at = time.monotonic()
        self._mirror_identity: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.url, self.version, self._place)

    def is_unchanged(self) -> bool:
        """Every answer with data is checked too. This asks aside, for when none is needed."""
        if time.monotonic() - self._checked_at > _RECHECK_SECONDS:
            self._checked_at = time.monotonic()
            background().submit(self.recheck)
        if (mirror := self._handles.get("mirror")) and not mirror.ledger.is_intact():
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
        return transport.ObjectChanged.at(self.url)

    def is_settled(self) -> bool:
        return bool(self.version.tag)

    def gather(self, offsets: Rows, size: int) -> Array:
        buffer, offsets = self._holding(offsets.ravel(), size)
        return ranges.gather(buffer, offsets, size)

    def pieces(self, offsets: Rows, sizes: Rows) -> Iterator[bytes | memoryview]:
        buffer, offsets = self._holding(offsets, sizes)
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            yield buffer[offset : offset + size]

    def expect(self, offsets: Rows, sizes: Rows | int) -> None:
        wanted, mirror = self.absent(self.pages_under(offsets, sizes)), self.mirror()
        if not len(wanted):
            return
        if mirror:
            wanted = wanted[~mirror.ledger.is_claimed(wanted)]
            mirror.ledger.claim(wanted, CLAIM_SECONDS)
        else:
            coming = self._own_coming()
            wanted = wanted[np.array([page not in coming for page in wanted.tolist()], bool)]
        if not len(wanted):
            return
        # Whoever needs these pages will meet the same failure, and report it.
        future = background().submit(self.fetch, wanted)
        if not mirror:
            coming.update(dict.fromkeys(wanted.tolist(), future))
            future.add_done_callback(lambda _: [coming.pop(page, None) for page in wanted.tolist()])

    def hdf5(self, *, despite_writers: bool = False) -> h5py.File:
        try:
            return h5py.File(Stream(self), "r", rdcc_nbytes=0)
        except HDF5_ERRORS as error:
            if self.path in str(error):
                raise
            head = self.gather(np.zeros(1, np.int64), min(512, self.size)) if self.size else b""
            raise explain(self.path, error, bytes(head), self.size) from error

    def open(self) -> int:
        mirror = self.mirror()
        if mirror is None:
            raise FileNotFoundError(self.path)
        return mirror.ledger.open()

    def mapped(self, *, random: bool = True) -> memoryview:
        mirror = self.mirror()
        if mirror is None:
            raise FileNotFoundError(self.path)
        return mirror.ledger.data.data

    def can_map(self, offsets: Rows, sizes: Rows | int) -> bool:
        mirror = self.mirror()
        return mirror is not None and not len(mirror.missing(self.pages_under(offsets, sizes)))

    def close(self) -> None:
        if self._place:
            self._place.release()
        self._forget_mirror()

    def mirror(self) -> Mirror | None:
        place = self._place
        if place is None:
            return None
        try:
            mirror = self.handle("mirror", lambda: Mirror(place, self.size))
        except NoRoomError as error:
            self._give_up_mirror(error)
            return None
        # Handles come and go. If the file did too, what was in it is no longer there.
        if mirror.ledger.identity != self._mirror_identity:
            File.generation += self._mirror_identity is not None
            self._mirror_identity = mirror.ledger.identity
        return mirror

    def pages_under(self, offsets: Rows, sizes: Rows | int) -> Rows:
        if offsets.size <= _FEW_RANGES:  # as with a batch over many files, where NumPy is slower
            spans = zip(offsets.ravel().tolist(), (offsets + sizes).ravel().tolist(), strict=True)
            runs = [range(at // PAGE, -(-min(end, self.size) // PAGE)) for at, end in spans]
            if sum(map(len, runs)) <= 8 * _FEW_RANGES:
                return np.array(sorted(set().union(*runs)), np.int64)
        firsts, stops = ranges.merged(
            offsets // PAGE, -(-np.minimum(offsets + sizes, self.size) // PAGE), 0
        )
        return spanned(firsts, np.maximum(0, stops - firsts))

    def absent(self, wanted: Rows) -> Rows:
        if mirror := self.mirror():
            return mirror.missing(wanted)
        return np.setdiff1d(
            wanted, np.fromiter(pages.recall(self._name, wanted.tolist()), np.int64)
        )

    def fetch(self, wanted: Rows) -> dict[int, bytes]:
        """Ask for these pages. Returns them if there is no mirror to put them in."""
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
                fetched |= self._stored([(s[0], c) for s, c in zip(group, contents, strict=True)])
        except transport.RangesIgnored:
            self._download()
        except transport.ObjectChanged:
            self._has_changed = True
            raise
        finally:
            if mirror := self.mirror():
                mirror.ledger.claim(wanted, 0)
        return fetched

    def _stored(self, pieces: Sequence[tuple[int, bytes]]) -> dict[int, bytes]:
        if mirror := self.mirror():
            try:
                mirror.store(pieces)
                return {}
            except NoRoomError as error:
                self._give_up_mirror(error)
        return pages.remember(self._name, pieces)

    def _holding(self, offsets: Rows, sizes: Rows | int) -> tuple[memoryview, Rows]:
        """A buffer that holds these ranges, and where each lies in it."""
        wanted, held = self.pages_under(offsets, sizes), dict[int, bytes]()
        while True:
            if mirror := self.mirror():
                lacking = mirror.missing(wanted)
                if not len(lacking):
                    return mirror.ledger.data.data, offsets
                lacking = lacking[~mirror.ledger.is_claimed(lacking)]
                mirror.ledger.claim(lacking, CLAIM_SECONDS)
                if len(lacking):
                    held |= self.fetch(lacking)
                else:
                    time.sleep(0.002)
                continue
            for future in {self._own_coming().get(page) for page in wanted.tolist()}:
                with contextlib.suppress(Exception):
                    held |= future.result() if future else {}
            held |= pages.recall(self._name, wanted.tolist())
            lacking = np.array([page for page in wanted.tolist() if page not in held], np.int64)
            if not len(lacking):
                buffer = b"".join(held[page] for page in wanted.tolist())
                return memoryview(buffer), wanted.searchsorted(
                    offsets // PAGE
                ) * PAGE + offsets % PAGE
            held |= self.fetch(lacking)

    def _download(self) -> None:
        """All of it, once, into a mirror whatever `cache` says: there is no other way to a row."""
        self._place = place = self._place or vars(self).setdefault("_last_resort", private_path())
        try:
            mirror = self.handle("mirror", lambda: Mirror(place, self.size))
            everything = self.pages_under(np.zeros(1, np.int64), self.size)
            with place.locked():
                if len(mirror.missing(everything)):
                    transport.download(
                        self.url, self.version, lambda *piece: mirror.ledger.write([piece])
                    )
                    mirror.record(everything)
        except NoRoomError as error:
            raise OSError(
                f"The server of {self.path} ignores Range requests, and there is no room to "
                f"download it whole ({error}). Pass cache=<a folder with room>."
            ) from None
        self.was_downloaded_whole = True

    def _give_up_mirror(self, error: NoRoomError) -> None:
        notify.log.info("Reading %s by ranges, and keeping none: %s", self.path, error)
        self._place = None
        self._forget_mirror()

    def _forget_mirror(self) -> None:
        File.generation += 1
        self.drop_handles()

    def _own_coming(self) -> dict[int, Future[Any]]:
        if self._pid != os.getpid():  # no thread of this process is at work on the parent's
            self._pid, self._coming = os.getpid(), {}
        return self._coming


def _in_groups(spans: list[Span]) -> Iterator[list[Span]]:
    group, size = list[Span](), 0
    for span in spans:
        if len(group) == _REQUESTS_AT_ONCE or size >= 8 * _LONGEST_REQUEST:
            yield group
            group, size = [], 0
        group.append(span)
        size += span[1] - span[0]
    yield group


def recheck_all(files: list[RemoteFile]) -> None:
    """Ask whether they have changed. For more than go in one round trip, no one waits."""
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
        place = cache_path_for(setting, url.key, version, is_secret=True) if version.size else None
        file = _known[key] = RemoteFile(url, version, place)
    file.url = url  # its signature may be newer
    return file


def _shared(url: Url, version: Version, place: CachePath | None) -> RemoteFile:
    key = url.key, version, place and place.path
    return _known.get(key) or _known.setdefault(key, RemoteFile(url, version, place))
