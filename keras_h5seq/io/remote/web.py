"""Single requests to a web server."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING

from keras_h5seq.io.faults import PassingFault
from keras_h5seq.io.ranges import ByteSpan
from keras_h5seq.io.remote import stores
from keras_h5seq.io.remote.answers import ObjectChanged, RangesIgnored, Version
from keras_h5seq.io.remote.urls import Url, address_of

if TYPE_CHECKING:
    from aiohttp import ClientResponse
    from yarl import URL

# Status 416 means that the object has shrunk, which its caller reports as a change.
_WITH_DATA = (200, 206, 416)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/")

# By the key of a URL: where its latest redirect led.
_redirects: dict[str, URL] = {}


@contextlib.asynccontextmanager
async def _get(
    url: Url, span: ByteSpan | None, *, may_skip_redirect: bool = True
) -> AsyncIterator[ClientResponse]:
    """An answer with data. A redirect's target is asked directly, until it fails in any way."""
    try:
        response = None
        if may_skip_redirect:
            response = await _ask_redirects_target(url, span)
        async with response or await _ask_own_address(url, span) as response:
            yield response
    except Exception:
        _redirects.pop(url.key, None)
        raise


async def _ask_redirects_target(url: Url, span: ByteSpan | None) -> ClientResponse | None:
    target = _redirects.get(url.key)
    if target is None:
        return None
    response = await _request(url, target, span)
    if response.status in _WITH_DATA:
        return response
    response.close()  # its signature may have expired
    return None


async def _ask_own_address(url: Url, span: ByteSpan | None) -> ClientResponse:
    import aiohttp

    whole, _ = url.revealed()
    response = await _request(url, address_of(whole), span)
    if response.status not in _WITH_DATA:
        response.close()
        raise aiohttp.ClientResponseError(
            response.request_info, (), status=response.status, headers=response.headers
        )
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
    async with _get(url, (0, 1), may_skip_redirect=False) as response:
        version = _version_in(response)
        if response.status == 206 and not version.is_encoded:
            await response.read()  # so that the connection can be used again
    if version.size < 0:
        raise ValueError("the server does not give its size, so it must be downloaded first")
    return version


async def bytes_of_all(
    url: Url, version: Version, spans: Sequence[ByteSpan]
) -> list[bytes | BaseException]:
    requests = [_bytes_of(url, version, span) for span in spans]
    return await asyncio.gather(*requests, return_exceptions=True)


async def _bytes_of(url: Url, version: Version, span: ByteSpan) -> bytes:
    """The bytes of a span. If a server sends only its start, it is asked for the rest."""
    start, stop = span
    pieces = []
    while start < stop:
        async with _get(url, (start, stop)) as response:
            _require_same(url, version, response)
            end = _end_of_range_in(response, (start, stop), version.size)
            pieces.append(await response.content.readexactly(end - start))
        start = end
    return b"".join(pieces)


def _end_of_range_in(response: ClientResponse, asked: ByteSpan, size: int) -> int:
    """Where the part of the span that an answer holds ends."""
    start, stop = asked
    if response.status == 200:
        if asked != (0, size):
            raise RangesIgnored
        return stop
    given = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
    if not given or int(given[1]) != start or int(given[2]) < start:
        raise PassingFault("the answer was not of the range asked for")
    return min(stop, int(given[2]) + 1)


async def download(url: Url, version: Version, write: Callable[[int, bytes], None]) -> None:
    async with _get(url, None) as response:
        _require_same(url, version, response)
        offset = 0
        async for piece in response.content.iter_chunked(2**20):
            if offset + len(piece) > version.size and not version.is_encoded:
                raise ObjectChanged.at(url)
            write(offset, piece)
            offset += len(piece)
        if offset != version.size and not version.is_encoded:
            raise PassingFault("the answer was cut short")
