"""Requests to a server: through fsspec, with time limits and retries, and checked for change."""

from __future__ import annotations

import asyncio
import random
import re
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from keras_h5seq.io.cache_paths import NoRoomError
from keras_h5seq.io.ranges import Span
from keras_h5seq.io.remote import stores, web
from keras_h5seq.io.remote.answers import ObjectChanged, RangesIgnored, Retry, Version
from keras_h5seq.io.remote.urls import Url, split_query

T = TypeVar("T")

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 10
_VERSION_NAMES = ("ETag", "etag", "VersionId", "generation", "LastModified", "mtime", "created")


def version_of(url: Url) -> Version:
    stores.system_for(url)
    return _retried(url, lambda: _version(url))


def exists(url: Url) -> bool:
    """Whether an object has this very name, though it looks like a glob."""
    try:
        return version_of(url) is not None
    except OSError:
        return False


def _version(url: Url) -> Version:
    if url.is_http:  # not HEAD, which a URL that was signed for GET refuses
        version: Version = web.run(url, web.version_of(url))
        return version
    store, path = stores.system_for(url)
    store.invalidate_cache(path)
    info = stores.call(url, "info", path)
    if info["type"] == "directory":
        raise IsADirectoryError(path)
    return Version(info["size"], " ".join(str(info[n]) for n in _VERSION_NAMES if info.get(n)))


def fetch(url: Url, version: Version, spans: Sequence[Span]) -> list[bytes]:
    """The bytes of each (start, stop), all asked for at once, and all of that version."""
    got: dict[Span, bytes] = {}

    def ask() -> list[bytes]:
        wanted = [span for span in spans if span not in got]
        if url.is_http:
            results = web.run(
                url, web.all_of([web.bytes_of(url, version, span) for span in wanted])
            )
        else:
            starts, stops = map(list, zip(*wanted, strict=True))
            limit = sum(stops) - sum(starts)
            results = stores.call(
                url,
                "cat_ranges",
                [stores.system_for(url)[1]] * len(wanted),
                starts,
                stops,
                size=limit,
            )
            # fsspec does not say which version it read. If that is still ours, so were the bytes.
            if _version(url) != version:
                raise ObjectChanged.at(url)
        faults = []
        for span, result in zip(wanted, results, strict=True):
            if isinstance(result, BaseException):
                faults.append(result)
            elif len(result) != span[1] - span[0]:
                faults.append(Retry("the answer was not of the length asked for", 0))
            else:
                got[span] = result
        if faults:
            raise min(
                faults, key=lambda fault: not isinstance(fault, ObjectChanged | RangesIgnored)
            )
        return [got[span] for span in spans]

    return _retried(url, ask)


def download(url: Url, version: Version, write: Callable[[int, bytes], None]) -> None:
    """Pass the whole object to `write(offset, piece)`, decoded if it has a Content-Encoding."""

    _retried(url, lambda: web.run(url, web.download(url, version, write)))


def matches(url: Url, pattern: str) -> list[Url]:
    """The files that `pattern`, a glob on the same server, stands for."""
    whole, options = url.revealed()
    query = split_query(whole)[1]
    store, path = stores.system_for(Url.of(pattern, options))
    store.invalidate_cache()
    found = _retried(url, lambda: stores.call(url, "glob", path, detail=True))
    # fsspec leaves the user and host out of the names of some stores.
    stem = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
    root = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
    names = [name[len(root) :] for name, info in found.items() if info["type"] != "directory"]
    return [Url.of(stem + name + f"?{query}" * bool(query), options) for name in names]


def _retried(url: Url, ask: Callable[[], T]) -> T:
    # Raised outside of `except`, so that no library's message, with its URL, is chained on.
    for attempt in range(ATTEMPTS):
        try:
            return ask()
        except (ObjectChanged, RangesIgnored, NoRoomError):
            raise
        except Exception as error:
            kind = type(error)
            cause = url.scrubbed(str(error.args[0] if isinstance(error, Retry) else error))
            asked = error.args[1] if isinstance(error, Retry) else 0
            is_passing = _is_passing(error)
        cause = f"{cause or kind.__name__:.200}"
        if not is_passing or attempt == ATTEMPTS - 1:
            break
        pause = max(asked, FIRST_PAUSE_SECONDS * 2**attempt * random.Random().uniform(0.5, 1))
        time.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
    if issubclass(kind, FileNotFoundError):
        failure: OSError = FileNotFoundError(f"{url} does not exist ({cause}). Check the URL.")
    elif issubclass(kind, IsADirectoryError):
        failure = IsADirectoryError(f"{url} is a folder. End it with a slash, or pass a glob.")
    elif issubclass(kind, PermissionError) or "Credential" in kind.__name__:
        failure = PermissionError(
            f"{url} may not be read ({cause}). Check the credentials in `storage_options`, and "
            "that a signed URL has not expired."
        )
    else:
        tries = f" in {ATTEMPTS} attempts" * is_passing
        failure = OSError(
            f"{url} could not be read{tries}: {cause}. Check the server and the network."
        )
    raise failure


def _is_passing(error: Exception) -> bool:
    if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
        return False
    is_of_network = type(error).__module__.split(".")[0] in ("aiohttp", "botocore", "aiobotocore")
    is_of_setup = any(
        word in type(error).__name__ for word in ("Credential", "Invalid", "Param", "Cert")
    )
    return not is_of_setup and (
        is_of_network or isinstance(error, Retry | OSError | EOFError | asyncio.TimeoutError)
    )
