"""Requests to a server: through fsspec, with time limits and retries, and checked for change."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from keras_h5seq.io import faults
from keras_h5seq.io.cache_paths import NoRoomError
from keras_h5seq.io.faults import KeepsFailing, PassingFault
from keras_h5seq.io.ranges import ByteSpan
from keras_h5seq.io.remote import hugging_face, stores, web
from keras_h5seq.io.remote.answers import ObjectChanged, RangesIgnored, Refused, Version
from keras_h5seq.io.remote.rate_limits import pause_asked_by, rate_limit_of
from keras_h5seq.io.remote.urls import Url

T = TypeVar("T")

_VERSION_NAMES = (
    *("ETag", "etag", "VersionId", "generation"),
    *("LastModified", "mtime", "modify", "created"),
)

_retriers: dict[str, faults.Retrier] = {}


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
        version: Version = stores.run(address, web.version_of(address))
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
        errors = []
        for (start, stop), result in zip(wanted, _results_for(url, version, wanted), strict=True):
            if isinstance(result, BaseException):
                errors.append(result)
            elif len(result) != stop - start:
                errors.append(PassingFault("the answer was not of the length asked for"))
            else:
                contents[start, stop] = result
                rate_limit_of(url).note_answer()
        if errors:
            raise min(errors, key=_urgency_of)

    if not rate_limit_of(url).is_paused:
        with contextlib.suppress(Refused):
            _attempted(url, ask)
    return contents


def _results_for(url: Url, version: Version, spans: list[ByteSpan]) -> list[Any]:
    """For each span, its bytes or an exception."""
    if address := _web_address_of(url):
        return list(stores.run(address, web.bytes_of_all(address, version, spans)))
    store, path = stores.system_for(url)
    starts = [start for start, _ in spans]
    stops = [stop for _, stop in spans]
    # A store with no requests for ranges opens a file, which by default reads megabytes ahead.
    options = {} if store.async_impl else {"cache_type": "none", "on_error": "raise"}
    size = sum(stops) - sum(starts)
    results = stores.call(
        url, "cat_ranges", [path] * len(spans), starts, stops, size=size, **options
    )
    # fsspec does not say which version it read. If that is still ours, so were the bytes.
    has_bytes = any(not isinstance(result, BaseException) for result in results)
    if has_bytes and _version(url) != version:
        raise ObjectChanged.at(url)
    return list(results)


def _urgency_of(error: BaseException) -> int:
    """Of several errors, the one with the lowest number is acted on."""
    if isinstance(error, ObjectChanged | RangesIgnored):
        return 0
    if pause_asked_by(error) is not None:
        return 1
    return 2


def download(url: Url, version: Version, write: Callable[[int, bytes], None]) -> None:
    """Pass the whole object to `write(offset, piece)`, decoded if it has a Content-Encoding."""
    address = _web_address_of(url) or url
    _retried(url, lambda: stores.run(address, web.download(address, version, write)))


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

    def ask_unless_refused() -> T:
        try:
            return ask()
        except Exception as error:
            seconds = pause_asked_by(error)
            if seconds is None:
                raise
        raise Refused(seconds)

    try:
        return _retriers.setdefault(url.server, faults.Retrier()).run(ask_unless_refused)
    except ObjectChanged:
        raise ObjectChanged.at(url) from None  # by the name that the user gave
    except (RangesIgnored, NoRoomError, CancelledError):
        raise
    except Refused as refusal:
        rate_limit_of(url).note_refusal(url, refusal.seconds)
        raise
    except Exception as error:
        failure = _failure(url, error)
    # Raised outside of `except`, so that no library's message, with its URL, is chained on.
    raise failure


def _failure(url: Url, error: BaseException) -> OSError:
    was_retried = isinstance(error, KeepsFailing)
    if was_retried:
        error = error.__cause__ or error
    cause = f"{url.scrubbed(str(error)) or type(error).__name__:.200}"
    answer = faults.answer_in(error)
    if answer and not isinstance(error, OSError):  # whose library's own message is mostly the URL
        cause = f"status {answer.status}"
    remedy = "Check the server and the network."
    if was_retried:
        attempts = faults.ATTEMPTS
        return KeepsFailing(f"{url} could not be read in {attempts} attempts: {cause}. {remedy}")
    if isinstance(error, FileNotFoundError) or (answer and answer.status in (404, 410)):
        return FileNotFoundError(f"{url} does not exist ({cause}). Check the URL.")
    if isinstance(error, IsADirectoryError):
        return IsADirectoryError(f"{url} is a folder. End it with a slash, or pass a glob.")
    if faults.is_denial(error):
        return PermissionError(
            f"{url} may not be read ({cause}). Check the credentials in `storage_options`, and "
            "that a signed URL has not expired."
        )
    return OSError(f"{url} could not be read: {cause}. {remedy}")
