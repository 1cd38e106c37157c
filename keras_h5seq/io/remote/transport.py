"""Requests to a server: through fsspec, with time limits and retries, and checked for change."""

from __future__ import annotations

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from keras_h5seq.io.cache_paths import NoRoomError
from keras_h5seq.io.ranges import ByteSpan
from keras_h5seq.io.remote import hugging_face, stores, web
from keras_h5seq.io.remote.answers import (
    KeepsFailing,
    ObjectChanged,
    RangesIgnored,
    Refused,
    Retry,
    Version,
)
from keras_h5seq.io.remote.rate_limits import rate_limit_of
from keras_h5seq.io.remote.urls import Url

T = TypeVar("T")

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.2
_VERSION_NAMES = ("ETag", "etag", "VersionId", "generation", "LastModified", "mtime", "created")


def version_of(url: Url) -> Version:
    stores.system_for(url)  # raises at once for a missing package or bad options
    return _retried(url, lambda: _version(url))


def exists(url: Url) -> bool:
    """Whether an object has this very name, though it looks like a glob."""
    try:
        version_of(url)
    except KeepsFailing:
        raise
    except OSError:  # servers refuse such a name with all kinds of status
        return False
    return True


def _version(url: Url) -> Version:
    if address := _web_address_of(url):
        version: Version = web.run(address, web.version_of(address))
        return version
    store, path = stores.system_for(url)
    store.invalidate_cache(path)
    info = stores.call(url, "info", path)
    if info["type"] == "directory":
        raise IsADirectoryError(path)
    tag = " ".join(str(info[name]) for name in _VERSION_NAMES if info.get(name))
    return Version(info["size"], tag)


def _web_address_of(url: Url) -> Url | None:
    """The address at which `url` is read by plain HTTP; None for other stores."""
    if url.startswith("hf://"):
        return hugging_face.web_address_of(url)
    if url.is_http:
        return url
    return None


def fetch(url: Url, version: Version, spans: Sequence[ByteSpan]) -> dict[ByteSpan, bytes]:
    """The bytes of each span, all asked for at once, and all of that version.

    It does not sit out a pause that the server asks for, but returns what it has by then. The
    caller then asks for the rest in larger spans.
    """
    contents: dict[ByteSpan, bytes] = {}

    def ask() -> None:
        wanted = [span for span in spans if span not in contents]
        faults = []
        for (start, stop), result in zip(wanted, _results_for(url, version, wanted), strict=True):
            if isinstance(result, BaseException):
                faults.append(result)
            elif len(result) != stop - start:
                faults.append(Retry("the answer was not of the length asked for"))
            else:
                contents[start, stop] = result
                rate_limit_of(url).note_answer()
        if faults:
            raise min(faults, key=_urgency_of)

    if not rate_limit_of(url).is_paused:
        with contextlib.suppress(Refused):
            _attempted(url, ask)
    return contents


def _results_for(url: Url, version: Version, spans: list[ByteSpan]) -> list[Any]:
    """For each span, its bytes or an exception."""
    if address := _web_address_of(url):
        requests = [web.bytes_of(address, version, span) for span in spans]
        return list(web.run(address, web.all_of(requests)))
    store, path = stores.system_for(url)
    starts = [start for start, _ in spans]
    stops = [stop for _, stop in spans]
    # A store with no requests for ranges opens a file, which by default reads megabytes ahead.
    options = {} if store.async_impl else {"cache_type": "none"}
    size = sum(stops) - sum(starts)
    results = stores.call(
        url, "cat_ranges", [path] * len(spans), starts, stops, size=size, **options
    )
    # fsspec does not say which version it read. If that is still ours, so were the bytes.
    if _version(url) != version:
        raise ObjectChanged.at(url)
    return list(results)


def _urgency_of(fault: BaseException) -> int:
    """Of several faults, the one with the lowest number is acted on."""
    if isinstance(fault, ObjectChanged | RangesIgnored):
        return 0
    if isinstance(fault, Refused):
        return 1
    return 2


def download(url: Url, version: Version, write: Callable[[int, bytes], None]) -> None:
    """Pass the whole object to `write(offset, piece)`, decoded if it has a Content-Encoding."""
    address = _web_address_of(url) or url
    _retried(url, lambda: web.run(address, web.download(address, version, write)))


def names_in(folder: Url, *, is_deep: bool) -> list[str]:
    """The names in a folder, with a slash at the end of each subfolder's.

    With `is_deep`, a store that can list all the files beneath a folder at once gives those.
    """
    store, path = stores.system_for(folder)

    def ask() -> list[dict[str, Any]]:
        store.invalidate_cache(path)
        if is_deep and folder.is_s3:
            return list(stores.call(folder, "find", path, detail=True).values())
        return list(stores.call(folder, "ls", path, detail=True))

    # A web page may link to another scheme, and fsspec leaves the host out of some stores' names.
    prefix = path.split("://")[-1].rstrip("/") + "/"
    names = []
    for info in _retried(folder, ask):
        whole_name = info["name"].split("://")[-1]
        name = whole_name.removeprefix(prefix).rstrip("/")
        # A web server's listing also links to itself, and to itself in other orders.
        if whole_name.startswith(prefix) and name and not name.startswith(("?", "#")):
            names.append(f"{name}/" if info["type"] == "directory" else name)
    return names


def _retried(url: Url, ask: Callable[[], T]) -> T:
    """Try `ask` again after passing faults, and after each pause that the server asks for."""
    rate_limit = rate_limit_of(url)
    while True:
        rate_limit.wait()
        with contextlib.suppress(Refused):
            result = _attempted(url, ask)
            rate_limit.note_answer()
            return result


def _attempted(url: Url, ask: Callable[[], T]) -> T:
    """Try `ask` again after passing faults. Raises `Refused` once a pause has begun."""
    for attempt in range(ATTEMPTS):
        if attempt:
            pause = FIRST_PAUSE_SECONDS * 2 ** (attempt - 1)
            time.sleep(pause * random.Random().uniform(0.5, 1))
        try:
            return ask()
        except ObjectChanged:
            raise ObjectChanged.at(url) from None  # by the name that the user gave
        except (RangesIgnored, NoRoomError):
            raise
        except Refused as refusal:
            rate_limit_of(url).note_refusal(url, refusal.seconds)
            raise
        except Exception as error:
            kind = type(error)
            cause = url.scrubbed(str(error)) or kind.__name__
            is_passing = _is_passing(error)
        if not is_passing:
            break
    # Raised outside of `except`, so that no library's message, with its URL, is chained on.
    raise _failure(url, kind, f"{cause:.200}", is_passing)


def _failure(url: Url, kind: type[Exception], cause: str, was_retried: bool) -> OSError:
    if issubclass(kind, FileNotFoundError):
        return FileNotFoundError(f"{url} does not exist ({cause}). Check the URL.")
    if issubclass(kind, IsADirectoryError):
        return IsADirectoryError(f"{url} is a folder. End it with a slash, or pass a glob.")
    if issubclass(kind, PermissionError) or "Credential" in kind.__name__:
        return PermissionError(
            f"{url} may not be read ({cause}). Check the credentials in `storage_options`, and "
            "that a signed URL has not expired."
        )
    remedy = "Check the server and the network."
    if was_retried:
        return KeepsFailing(f"{url} could not be read in {ATTEMPTS} attempts: {cause}. {remedy}")
    return OSError(f"{url} could not be read: {cause}. {remedy}")


def _is_passing(error: Exception) -> bool:
    """Whether another attempt might succeed."""
    if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
        return False
    setup_words = ("Credential", "Invalid", "Param", "Cert")
    if any(word in type(error).__name__ for word in setup_words):
        return False
    if isinstance(error, Retry | OSError | EOFError | asyncio.TimeoutError):
        return True
    package = type(error).__module__.split(".")[0]
    return package in ("aiohttp", "botocore", "aiobotocore")
