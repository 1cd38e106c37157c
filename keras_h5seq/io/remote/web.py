"""Single requests to a web server."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from keras_h5seq.io.ranges import Span
from keras_h5seq.io.remote import stores
from keras_h5seq.io.remote.answers import ObjectChanged, RangesIgnored, Retry, Version
from keras_h5seq.io.remote.urls import Url, as_sent


def run(url: Url, work: Any) -> Any:
    return asyncio.run_coroutine_threadsafe(work, stores.system_for(url)[0].loop).result()


async def all_of(works: list[Any]) -> list[Any]:
    return await asyncio.gather(*works, return_exceptions=True)


async def _get(url: Url, span: Span | None) -> Any:
    """fsspec's own calls hide the status and the headers, so this uses its session directly."""
    import aiohttp
    import yarl

    store, whole = stores.system_for(url)
    options = {name: value for name, value in store.kwargs.items() if name != "headers"}
    headers = {**store.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
    if span:
        headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        options["auto_decompress"] = False  # a range of an encoded body cannot be decoded
    total = (
        span and 3 * stores.SILENCE_SECONDS + (span[1] - span[0]) / stores.SLOWEST_BYTES_A_SECOND
    )
    limits = aiohttp.ClientTimeout(
        total, sock_connect=stores.SILENCE_SECONDS, sock_read=stores.SILENCE_SECONDS
    )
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
        raise Retry(f"status {status}", int(pause) if pause.isdigit() else 0)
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


async def version_of(url: Url) -> Version:
    async with await _get(url, (0, 1)) as response:
        version = _version_in(response)
        if response.status == 206 and not version.is_encoded:
            await response.read()  # so that the connection can be used again
    if version.size < 0:
        raise ValueError("the server does not give its size, so it must be downloaded first")
    return version


async def bytes_of(url: Url, version: Version, span: Span) -> bytes:
    async with await _get(url, span) as response:
        _require_same(url, version, response)
        if response.status == 200 and span != (0, version.size):
            raise RangesIgnored
        given = response.headers.get("Content-Range", "")
        if response.status == 206 and not given.startswith(f"bytes {span[0]}-{span[1] - 1}/"):
            raise Retry("the answer was not of the range asked for", 0)
        body: bytes = await response.content.readexactly(span[1] - span[0])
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
            raise Retry("the answer was cut short", 0)
