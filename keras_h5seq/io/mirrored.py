"""Files whose bytes come over a network: from a server, or from a mount.

Fetched pages go to the file's mirror: a sparse local file that all workers share. Without a
mirror, or once the disk allowance is spent, they are held in memory for a while.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import math
import threading
import time
import uuid
from collections.abc import Iterable, Iterator

import numpy as np

from keras_h5seq import counters, notify, system, waits
from keras_h5seq.io import pages, ranges
from keras_h5seq.io.block_store import BlockStore
from keras_h5seq.io.cache_paths import CachePath, NoRoomError
from keras_h5seq.io.file import ByteSource, File, Located
from keras_h5seq.io.pages import PAGE
from keras_h5seq.io.ranges import ByteSpan
from keras_h5seq.rows import Rows, spanned

_THREADS = 48
_REQUESTS_AT_ONCE = 64
_BYTES_AT_ONCE = 2**25
# Up to these numbers of ranges and pages, plain Python finds the pages sooner than NumPy does.
_FEW_RANGES = 8
_FEW_PAGES = 64
# The fraction of a load that may be fetched again, where that joins ranges into one request.
_OVERLAP = 0.04
_RECHECK_SECONDS = 30
_JUST_NOW_SECONDS = 0.002
_POLL_SECONDS = 0.002


@functools.cache
def background() -> waits.ThreadPool:
    """The threads that wait for servers."""
    return waits.ThreadPool(_THREADS, "keras_h5seq fetch")


system.after_fork(background.cache_clear)


class MirroredFile(File):
    """A subclass says how to read spans of bytes, and how to ask whether the file has changed.

    Attributes:
        cache_path: Where the mirror goes, if the file may have one.
        longest_request: Longer spans are cut, and their parts asked for side by side.
        widest_gap: Spans that lie at most this far apart are asked for as one.
    """

    is_remote = True
    has_copy = True

    def __init__(self, cache_path: CachePath | None) -> None:
        File.__init__(self)
        self.cache_path = cache_path
        self._name = uuid.uuid4().int  # under which its pages are held in memory
        self._has_changed = False
        self._checked_at = time.monotonic()
        self._mirror_identity: object = None
        self._closed = threading.Event()  # which cancels the waits for this file

    @abc.abstractmethod
    def read_spans(self, spans: list[ByteSpan]) -> dict[ByteSpan, bytes]:
        """The bytes of each span, all of this version. Some are missing if the server pauses."""

    @abc.abstractmethod
    def ask_if_changed(self) -> bool:
        """Ask the server, and wait for its answer. Raises `OSError` if there is none."""

    @property
    def request_bytes(self) -> int:
        return 2**18

    @property
    def longest_request(self) -> int:
        return 2**22

    @property
    def widest_gap(self) -> int:
        return 0

    def wait_for_server(self) -> None:
        """Sit out any pause that the server has asked for."""

    # Changes

    def seems_unchanged(self) -> bool:
        """Whether no change has been seen. The server is asked in the background, now and then.

        Reads from the mirror send no requests, and so would never notice a change.
        """
        if time.monotonic() - self._checked_at > _RECHECK_SECONDS:
            self._checked_at = time.monotonic()
            background().submit(self.recheck)
        mirror = self._handles.get("mirror")
        if mirror and not mirror.is_intact():
            self._forget_mirror()
        return not self._has_changed

    def recheck(self) -> None:
        try:
            with waits.cancelled_by(self._closed):
                self._has_changed |= self.ask_if_changed()
        except OSError as error:  # what was fetched is still of the one version
            notify.log.info("%s", error)
        self._checked_at = time.monotonic()

    @property
    def was_just_checked(self) -> bool:
        return time.monotonic() - self._checked_at < _JUST_NOW_SECONDS

    # Bytes

    def view(self, offsets: Rows, sizes: Rows | int) -> Located:
        wanted = self.pages_under(offsets, sizes)
        mirror, held = self.obtain(wanted)
        if mirror and not held:
            return mirror.buffer, offsets
        if mirror:
            held |= {page: mirror.block(page) for page in wanted.tolist() if page not in held}
        joined = b"".join(held[page] for page in wanted.tolist())
        places = wanted.searchsorted(offsets // PAGE) * PAGE + offsets % PAGE
        return memoryview(joined), places

    def pieces(self, offsets: Rows, sizes: Rows) -> Iterator[bytes | memoryview]:
        # A `MountedFile` is also a `LocalFile`, whose own method would read from the mount.
        return ByteSource.pieces(self, offsets, sizes)

    def obtain(self, wanted: Rows) -> tuple[BlockStore | None, dict[int, bytes | memoryview]]:
        """Wait for these pages. Returns the mirror, and those of them that it does not hold."""
        held: dict[int, bytes | memoryview] = {}
        closed = self._closed
        wait = None
        while True:
            mirror = self.mirror()
            lacking = mirror.missing(wanted) if mirror else wanted
            if not len(lacking):
                return mirror, {}
            held.update(pages.recall(self._name, lacking.tolist()))
            absent = [page for page in lacking.tolist() if page not in held]
            if not absent:
                return mirror, held
            wait = wait or waits.Wait()
            with waits.cancelled_by(closed):
                wait.check()
                self.wait_for_server()
                claimed = self.claim(np.array(absent))
                if len(claimed):
                    held.update(self.fetch(claimed))
                else:
                    wait.sleep(_POLL_SECONDS)

    def expect(self, offsets: Rows, sizes: Rows | int) -> None:
        claimed = self.claim(self.absent(self.pages_under(offsets, sizes)))
        if len(claimed):
            with waits.cancelled_by(self._closed):
                background().submit(self.fetch, claimed)  # a failure recurs for whoever needs these

    def load(self, offsets: Rows, sizes: Rows | int) -> None:
        starts, stops = ranges.merged(offsets, offsets + sizes, self.request_bytes)
        wanted = self.pages_under(starts, stops - starts)
        if mirror := self.mirror():
            mirror.load(mirror.recorded(wanted) * PAGE, PAGE)
        self.wait_for_server()
        claimed = self.claim(self.absent(wanted))
        if len(claimed):
            self.fetch(_bridged(claimed, _OVERLAP * len(wanted)))

    def open(self) -> int:
        mirror = self.mirror()
        if mirror is None:
            raise FileNotFoundError(self.path)
        return mirror.open()

    def mapped(self, *, random: bool = True) -> memoryview | None:
        mirror = self.mirror()
        return mirror.buffer if mirror else None

    def can_map(self, offsets: Rows, sizes: Rows | int) -> bool:
        mirror = self.mirror()
        return mirror is not None and not len(mirror.missing(self.pages_under(offsets, sizes)))

    def close(self) -> None:
        self._closed.set()
        self._closed = threading.Event()
        self._forget_mirror()
        if self.cache_path:
            self.cache_path.release()

    # Pages

    def mirror(self) -> BlockStore | None:
        """The store of fetched pages. None if caching is off, or if there is no room for it."""
        path = self.cache_path
        if path is None:
            return None
        try:
            mirror = self.mirror_at(path)
        except NoRoomError as error:
            notify.log.info("Reading %s by ranges, and keeping none: %s", self.path, error)
            self.cache_path = None
            self._forget_mirror()
            return None
        # Handles are dropped and reopened. If the file was replaced meanwhile, its pages are gone.
        if self._mirror_identity not in (None, mirror.identity):
            File.generation += 1
        self._mirror_identity = mirror.identity
        return mirror

    def mirror_at(self, path: CachePath) -> BlockStore:
        count = math.ceil(self.size / PAGE)
        return self.handle("mirror", lambda: BlockStore(path, count, PAGE, is_sparse=True))

    def pages_under(self, offsets: Rows, sizes: Rows | int) -> Rows:
        """The numbers of the pages that hold these ranges, ascending."""
        end_pages = (np.minimum(offsets + sizes, self.size) + (PAGE - 1)) // PAGE
        first_pages = offsets // PAGE
        if offsets.size <= _FEW_RANGES:  # as with a batch over many files, where NumPy is slower
            runs = list(map(range, first_pages.ravel().tolist(), end_pages.ravel().tolist()))
            if sum(map(len, runs)) <= _FEW_PAGES:
                page_numbers = set().union(*runs)
                return np.array(sorted(page_numbers), np.int64)
        firsts, ends = ranges.merged(first_pages, end_pages, 0)
        return spanned(firsts, np.maximum(0, ends - firsts))

    def absent(self, wanted: Rows) -> Rows:
        """Those of the pages that are neither in the mirror nor in memory."""
        mirror = self.mirror()
        lacking = mirror.missing(wanted) if mirror else wanted
        held = pages.recall(self._name, lacking.tolist())
        if not held:
            return lacking
        return np.setdiff1d(lacking, list(held), assume_unique=True)

    def claim(self, wanted: Rows, seconds: int = pages.CLAIM_SECONDS) -> Rows:
        """Those of the pages that no one else has fetched or is fetching. The caller now must."""
        if mirror := self.mirror():
            claimed = mirror.claim(wanted, seconds)
        else:
            claimed = np.array(pages.claim(self._name, wanted.tolist(), seconds), np.int64)
        # Another thread may have fetched some since the caller found them absent.
        absent = self.absent(claimed)
        if len(absent) < len(claimed):
            self._unclaim(np.setdiff1d(claimed, absent))
        return absent

    def fetch(self, claimed: Rows) -> dict[int, bytes]:
        """Ask the server for these pages. Returns those of them that went to memory."""
        held: dict[int, bytes] = {}
        try:
            for spans in _in_groups(self._spans_of(claimed)):
                waits.Wait().check()
                contents = self.read_spans(spans)
                counters.add(counters.BYTES_FETCHED, sum(map(len, contents.values())))
                if in_memory := self._keep(contents):
                    held |= {page: in_memory[page] for page in in_memory.keys() & claimed.tolist()}
                if len(contents) < len(spans):
                    break
        finally:
            self._unclaim(claimed)
        return held

    def _unclaim(self, claimed: Rows) -> None:
        if mirror := self.mirror():
            mirror.unclaim(claimed)
        else:
            pages.unclaim(self._name, claimed.tolist())

    def _spans_of(self, wanted: Rows) -> list[ByteSpan]:
        ends = np.minimum((wanted + 1) * PAGE, self.size)
        starts, stops = ranges.merged(wanted * PAGE, ends, self.widest_gap)
        longest = self.longest_request
        return [
            (offset, min(offset + longest, stop))
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
            for offset in range(start, stop, longest)
        ]

    def _keep(self, contents: dict[ByteSpan, bytes]) -> dict[int, bytes]:
        """Store spans that each start a page. Returns the pages that went to memory."""
        pieces = [(start, content) for (start, _), content in contents.items()]
        written = 0
        if mirror := self.mirror():
            with contextlib.suppress(NoRoomError):
                written = mirror.write(pieces)
            for offset, content in pieces[:written]:
                mirror.record(offset // PAGE + np.arange(math.ceil(len(content) / PAGE)))
        held: dict[int, bytes] = {}
        for offset, content in pieces[written:]:
            held |= pages.remember(self._name, offset, content)
        return held

    def _forget_mirror(self) -> None:
        File.generation += 1
        self.drop_handles()


def _bridged(wanted: Rows, most_added: float) -> Rows:
    """The pages, with the smallest gaps between them filled, up to so many more pages in all."""
    firsts, ends = ranges.merged(wanted, wanted + 1, 0)
    gaps = firsts[1:] - ends[:-1]
    smallest_first = gaps.argsort(kind="stable")
    filled = smallest_first[gaps[smallest_first].cumsum() <= most_added]
    return np.union1d(wanted, spanned(ends[filled], gaps[filled]))


def _in_groups(spans: list[ByteSpan]) -> Iterator[list[ByteSpan]]:
    """As many spans at a time as may be asked for at once."""
    group: list[ByteSpan] = []
    nbytes = 0
    for start, stop in spans:
        if len(group) == _REQUESTS_AT_ONCE or nbytes >= _BYTES_AT_ONCE:
            yield group
            group = []
            nbytes = 0
        group.append((start, stop))
        nbytes += stop - start
    yield group


def _mirrored(files: Iterable[File]) -> list[MirroredFile]:
    return [file for file in dict.fromkeys(files) if isinstance(file, MirroredFile)]


def room_for_mirrors(files: Iterable[File], wanted: float) -> float:
    """The bytes that the mirrors of these files may take, counting what they hold already."""
    mirrored = _mirrored(files)
    paths = [file.cache_path for file in mirrored if file.cache_path]
    room: float = 0
    if paths:
        room = max(0, paths[0].room())
    if room >= wanted:
        return room
    mirrors = [file.mirror() for file in mirrored]
    return room + PAGE * sum(mirror.filled() for mirror in mirrors if mirror)


def recheck_all(files: Iterable[File]) -> None:
    """Ask the servers whether files have changed. It waits only if one round trip covers all."""
    due = [file for file in _mirrored(files) if not file.was_just_checked]
    answers = [background().submit(file.recheck) for file in due]
    if len(answers) <= _THREADS:
        for answer in answers:
            waits.Wait().result_of(answer)
