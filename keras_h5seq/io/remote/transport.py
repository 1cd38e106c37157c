"""Requests to a server: through fsspec, with time limits and retries, and checked for change."""

from __future__ import annotations

import asyncio
import dataclasses
import pickle
import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from keras_h5seq import system
from keras_h5seq.io.cache_paths import NoRoomError
from keras_h5seq.io.remote.urls import Url, as_sent, split_query

T = TypeVar("T")
Span = tuple[int, int]

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.2
# The longest that a server may stay silent.
SILENCE_SECONDS = 20
_LONGEST_PAUSE_SECONDS = 10
_SLOWEST_BYTES_A_SECOND = 50_000
_MOST_CONNECTIONS = 64
_VERSION_NAMES = ("ETag", "etag", "VersionId", "generation", "LastModified", "mtime", "created")

_systems: dict[Any, Any] = {}
_making = threading.Lock()
# A file system belongs to its process's event loop. A fork must neither use nor close its parent's.
_inherited: list[Any] = []


@system.after_fork
def _leave_the_parents_systems() -> None:
    global _making
    _making = threading.Lock()
    _inherited.extend(_systems.values())
    _systems.clear()


@dataclasses.dataclass(frozen=True)
class Version:
    """One version of an object.

    Attributes:
        tag: Empty if the server gives nothing to tell versions of one size apart.
        is_encoded: Whether it comes with a Content-Encoding, so that ranges of it are of no use.
    """

    size: int
    tag: str
    is_encoded: bool = False


class ObjectChanged(OSError):
    @staticmethod
    def at(url: str) -> ObjectChanged:
        return ObjectChanged(
            f"{url} has changed since it was opened, so its rows may no longer be the same. Finish "
            "uploading it, then create the H5Sequence or H5Array again."
        )


class RangesIgnored(Exception):
    pass


class _Retry(Exception):
    """Its arguments are the cause, and the pause that the server asked for."""


def version_of(url: Url) -> Version:
    _system_for(url)
    return _retried(url, lambda: _version(url))


def exists(url: Url) -> bool:
    """Whether an object has this very name, though it looks like a glob."""
    try:
        return version_of(url) is not None
    except OSError:
        return False


def _version(url: Url) -> Version:
    if url.is_http:  # not HEAD, which a URL that was signed for GET refuses
        version: Version = _run(url, _http_version(url))
        return version
    store, path = _system_for(url)
    store.invalidate_cache(path)
    info = _call(url, "info", path)
    if info["type"] == "directory":
        raise IsADirectoryError(path)
    return Version(info["size"], " ".join(str(info[n]) for n in _VERSION_NAMES if info.get(n)))


def fetch(url: Url, version: Version, spans: Sequence[Span]) -> list[bytes]:
    """The bytes of each (start, stop), all asked for at once, and all of that version."""
    got: dict[Span, bytes] = {}

    def ask() -> list[bytes]:
        wanted = [span for span in spans if span not in got]
        if url.is_http:
            results = _run(url, _all([_http_range(url, version, span) for span in wanted]))
        else:
            starts, stops = map(list, zip(*wanted, strict=True))
            limit = sum(stops) - sum(starts)
            results = _call(
                url, "cat_ranges", [_system_for(url)[1]] * len(wanted), starts, stops, size=limit
            )
            # fsspec does not say which version it read. If that is still ours, so were the bytes.
            if _version(url) != version:
                raise ObjectChanged.at(url)
        faults = []
        for span, result in zip(wanted, results, strict=True):
            if isinstance(result, BaseException):
                faults.append(result)
            elif len(result) != span[1] - span[0]:
                faults.append(_Retry("the answer was not of the length asked for", 0))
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

    async def stream() -> None:
        async with await _http_get(url, None) as response:
            _require_same(url, version, response)
            offset = 0
            async for piece in response.content.iter_chunked(2**20):
                if offset + len(piece) > version.size and not version.is_encoded:
                    raise ObjectChanged.at(url)
                write(offset, piece)
                offset += len(piece)
            if offset != version.size and not version.is_encoded:
                raise _Retry("the answer was cut short", 0)

    _retried(url, lambda: _run(url, stream()))


def matches(url: Url, pattern: str) -> list[Url]:
    """The files that `pattern`, a glob on the same server, stands for."""
    whole, options = url.revealed()
    query = split_query(whole)[1]
    store, path = _system_for(Url.of(pattern, options))
    store.invalidate_cache()
    found = _retried(url, lambda: _call(url, "glob", path, detail=True))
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
            cause = url.scrubbed(str(error.args[0] if isinstance(error, _Retry) else error))
            asked = error.args[1] if isinstance(error, _Retry) else 0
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
        is_of_network or isinstance(error, _Retry | OSError | EOFError | asyncio.TimeoutError)
    )


def _system_for(url: Url) -> tuple[Any, str]:
    """fsspec's file system and its name for the object."""
    whole, options = url.revealed()
    key = "/".join(whole.split("/")[:3]), _identity(options)
    if key not in _systems:
        with _making:
            _systems[key] = _systems.get(key) or _new_system(url)
    store = _systems[key]
    return store, whole if url.is_http else store._strip_protocol(whole)


def _identity(options: dict[str, Any]) -> Any:
    try:
        return pickle.dumps(options)
    except Exception:
        return repr(options)


def _new_system(url: Url) -> Any:
    whole, options = url.revealed()
    try:
        import fsspec

        if whole.startswith(("s3://", "s3a://")):
            # Retries are ours to count, and botocore's ten connections are too few.
            tuning = {
                "max_pool_connections": _MOST_CONNECTIONS,
                "retries": {"total_max_attempts": 1},
            }
            options = {**options, "config_kwargs": {**tuning, **options.get("config_kwargs", {})}}
        if url.is_http:  # a redirect often leads to a signed URL
            client = {"requote_redirect_url": False, **(options.get("client_kwargs") or {})}
            options = {**options, "client_kwargs": client}
        store = fsspec.core.url_to_fs(whole, skip_instance_cache=True, **options)[0]
        if whole.startswith(("s3://", "s3a://")):
            store.retries = 1
        return store
    except ImportError as error:
        kind, cause = ImportError, str(error)
        remedy = (
            'Install the extra for HTTP and S3 with pip install "keras_h5seq[remote]"; other '
            "stores need their own fsspec package, such as gcsfs."
        )
    except Exception as error:
        kind, cause, remedy = ValueError, str(error), "Check the URL and `storage_options`."  # type: ignore[assignment]
    raise kind(f"{url} cannot be opened: {url.scrubbed(cause)}. {remedy}")


def _call(url: Url, method: str, *arguments: Any, size: int = 0, **options: Any) -> Any:
    store = _system_for(url)[0]
    if store.async_impl:
        waits = 6 if method == "glob" else 1
        options["timeout"] = waits * SILENCE_SECONDS + size / _SLOWEST_BYTES_A_SECOND
    return getattr(store, method)(*arguments, **options)


def _run(url: Url, work: Any) -> Any:
    return asyncio.run_coroutine_threadsafe(work, _system_for(url)[0].loop).result()


async def _all(works: list[Any]) -> list[Any]:
    return await asyncio.gather(*works, return_exceptions=True)


async def _http_get(url: Url, span: Span | None) -> Any:
    """fsspec's own calls hide the status and the headers, so this uses its session directly."""
    import aiohttp
    import yarl

    store, whole = _system_for(url)
    options = {name: value for name, value in store.kwargs.items() if name != "headers"}
    headers = {**store.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
    if span:
        headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        options["auto_decompress"] = False  # a range of an encoded body cannot be decoded
    total = span and 3 * SILENCE_SECONDS + (span[1] - span[0]) / _SLOWEST_BYTES_A_SECOND
    limits = aiohttp.ClientTimeout(total, sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
    session = await store.set_session()
    response = await session.get(
        yarl.URL(as_sent(whole), encoded=whole.split("/")[2].isascii()),
        headers=headers,
        **{"timeout": limits, **options},
    )
    status = response.status
    if status in (200, 206, 416):
        return response
    response.close()
    if status in (408, 429) or status >= 500:
        pause = response.headers.get("Retry-After", "")
        raise _Retry(f"status {status}", int(pause) if pause.isdigit() else 0)
    kinds = {
        401: PermissionError,
        403: PermissionError,
        404: FileNotFoundError,
        410: FileNotFoundError,
    }
    raise kinds.get(status, ValueError)(f"status {status}")


def _version_in(response: Any) -> Version:
    headers = response.headers
    size = (
        headers.get("Content-Length", "")
        if response.status == 200
        else headers.get("Content-Range", "").rpartition("/")[2]
    )
    # A proxy may weaken a tag in one answer and not in the next.
    tag = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified") or ""
    if headers.get("Content-Encoding", "identity").lower() != "identity":
        return Version(0, tag, is_encoded=True)
    return Version(int(size) if size.isdigit() else -1, tag)


def _require_same(url: Url, version: Version, response: Any) -> None:
    seen = _version_in(response)
    if response.status == 416 or seen.tag != version.tag or seen.size not in (version.size, -1):
        raise ObjectChanged.at(url)


async def _http_version(url: Url) -> Version:
    async with await _http_get(url, (0, 1)) as response:
        version = _version_in(response)
        if response.status == 206 and not version.is_encoded:
            await response.read()  # so that the connection can be used again
    if version.size < 0:
        raise ValueError("the server does not give its size, so it must be downloaded first")
    return version


async def _http_range(url: Url, version: Version, span: Span) -> bytes:
    async with await _http_get(url, span) as response:
        _require_same(url, version, response)
        if response.status == 200 and span != (0, version.size):
            raise RangesIgnored
        given = response.headers.get("Content-Range", "")
        if response.status == 206 and not given.startswith(f"bytes {span[0]}-{span[1] - 1}/"):
            raise _Retry("the answer was not of the range asked for", 0)
        body: bytes = await response.content.readexactly(span[1] - span[0])
        return body
