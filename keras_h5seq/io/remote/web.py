"""Single requests to a web server."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from keras_h5seq.io.ranges import ByteSpan
from keras_h5seq.io.remote import stores
from keras_h5seq.io.remote.answers import ObjectChanged, RangesIgnored, Refused, Retry, Version
from keras_h5seq.io.remote.rate_limits import pause_asked_in
from keras_h5seq.io.remote.urls import Url, address_of

if TYPE_CHECKING:
    from aiohttp import ClientResponse
    from yarl import URL

T = TypeVar("T")

# Status 416 means that the object has shrunk, which its caller reports as a change.
_WITH_DATA = (200, 206, 416)

# By the key of a URL: where its latest redirect led.
_redirects: dict[str, URL] = {}


def run(url: Url, request: Coroutine[Any, Any, T]) -> T:
    """Run `request` on the event loop of the URL's file system, and wait for its result."""
    store, _ = stores.system_for(url)
    return asyncio.run_coroutine_threadsafe(request, store.loop).result()


async def all_of(requests: Sequence[Coroutine[Any, Any, T]]) -> list[T | BaseException]:
    return await asyncio.gather(*requests, return_exceptions=True)


async def _get(
    url: Url, span: ByteSpan | None, *, may_skip_redirect: bool = True
) -> ClientResponse:
    """An answer with data. A redirect's target is asked directly, for as long as it answers."""
    whole, _ = url.revealed()
    target = _redirects.get(url.key)
    if target is not None and may_skip_redirect:
        with contextlib.suppress(OSError):  # the target's server may be gone
            response = await _request(url, target, span)
            if response.status in _WITH_DATA:
                return response
            response.close()
        _redirects.pop(url.key, None)
    response = await _request(url, address_of(whole), span)
    if response.status not in _WITH_DATA:
        response.close()
        raise _error_for(response)
    if response.history:
        _redirects[url.key] = response.url
    else:
        _redirects.pop(url.key, None)
    return response


async def _request(url: Url, address: URL, span: ByteSpan | None) -> ClientResponse:
    """Send one GET through fsspec's session, since fsspec's own calls hide status and headers."""
    import aiohttp

    store, whole = stores.system_for(url)
    options = dict(store.kwargs)
    headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
    own_address = address_of(whole)
    if address != own_address:
        options.pop("params", None)  # the target has its own query
    if address.origin() == own_address.origin() and own_address.user and not address.user:
        address = address.with_user(own_address.user).with_password(own_address.password)
    silence = stores.SILENCE_SECONDS
    total = None
    if span:
        start, stop = span
        headers["Range"] = f"bytes={start}-{stop - 1}"
        options["auto_decompress"] = False  # a range of an encoded body cannot be decoded
        total = 3 * silence + (stop - start) / stores.SLOWEST_BYTES_A_SECOND
    options.setdefault(
        "timeout", aiohttp.ClientTimeout(total, sock_connect=silence, sock_read=silence)
    )
    session = await store.set_session()
    return await session.get(address, headers=headers, **options)


def _error_for(response: ClientResponse) -> Exception:
    status = response.status
    if status in (429, 503) and (seconds := pause_asked_in(response.headers)):
        return Refused(seconds)
    if status in (408, 429) or status >= 500:
        return Retry(f"status {status}")
    if status in (401, 403):
        return PermissionError(f"status {status}")
    if status in (404, 410):
        return FileNotFoundError(f"status {status}")
    return ValueError(f"status {status}")


def _version_in(response: ClientResponse) -> Version:
    """The version that an answer is of. Its size is -1 if the server does not give one."""
    headers = response.headers
    if response.status == 200:
        size = headers.get("Content-Length", "")
    else:
        size = headers.get("Content-Range", "").rpartition("/")[2]
    # A proxy may weaken a tag in one answer and not in the next.
    tag = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified") or ""
    if headers.get("Content-Encoding", "identity").lower() != "identity":
        return Version(0, tag, is_encoded=True)
    if not size.isdigit():
        return Version(-1, tag)
    return Version(int(size), tag)


def _require_same(url: Url, version: Version, response: ClientResponse) -> None:
    seen = _version_in(response)
    if response.status == 416 or seen.tag != version.tag or seen.size not in (version.size, -1):
        raise ObjectChanged.at(url)


async def version_of(url: Url) -> Version:
    # This asks for one byte, since a URL that was signed for GET refuses HEAD.
    # A redirect's target may stay as it is, while the URL comes to lead elsewhere.
    async with await _get(url, (0, 1), may_skip_redirect=False) as response:
        version = _version_in(response)
        if response.status == 206 and not version.is_encoded:
            await response.read()  # so that the connection can be used again
    if version.size < 0:
        raise ValueError("the server does not give its size, so it must be downloaded first")
    return version


async def bytes_of(url: Url, version: Version, span: ByteSpan) -> bytes:
    start, stop = span
    async with await _get(url, span) as response:
        _require_same(url, version, response)
        if response.status == 200 and span != (0, version.size):
            raise RangesIgnored
        given = response.headers.get("Content-Range", "")
        if response.status == 206 and not given.startswith(f"bytes {start}-{stop - 1}/"):
            raise Retry("the answer was not of the range asked for")
        body: bytes = await response.content.readexactly(stop - start)
        return body


async def download(url: Url, version: Version, write: Callable[[int, bytes], None]) -> None:
    async with await _get(url, None) as response:
        _require_same(url, version, response)
        offset = 0
        async for piece in response.content.iter_chunked(2**20):
            if offset + len(piece) > version.size and not version.is_encoded:
                raise ObjectChanged.at(url)
            write(offset, piece)
            offset += len(piece)
        if offset != version.size and not version.is_encoded:
            raise Retry("the answer was cut short")
