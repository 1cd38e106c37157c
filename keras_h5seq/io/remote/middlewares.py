"""What is done to each request to a web server, those that follow a redirect included."""

from __future__ import annotations

import functools
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from keras_h5seq.io.remote.urls import address_of

if TYPE_CHECKING:
    from aiohttp import ClientRequest, ClientResponse
    from yarl import URL

Send = Callable[["ClientRequest"], Awaitable["ClientResponse"]]


def middlewares_for(whole: str, options: Mapping[str, Any]) -> tuple[Any, ...]:
    """The middlewares for aiohttp's requests to the server of this URL: the user's, then ours."""
    settings = {**options["client_kwargs"], **options}
    origin = address_of(whole).origin()
    private_headers = set(dict(options.get("headers") or {}))
    if settings.get("auth"):
        private_headers.add("Authorization")
    if settings.get("cookies"):
        private_headers.add("Cookie")

    async def keep_headers_at_origin(request: ClientRequest, send: Send) -> ClientResponse:
        # Any header may hold a secret, and aiohttp drops only a few that are known to.
        if request.url.origin() != origin:
            for name in (*private_headers, *request.session.headers):
                request.headers.popall(name, None)
            request.headers.setdefault("Host", request.url.host_port_subcomponent)
            request.headers.setdefault("User-Agent", "keras_h5seq")
        return await send(request)

    proxy_for = functools.cache(_proxy_in_environment)

    async def go_through_proxy(request: ClientRequest, send: Send) -> ClientResponse:
        request.proxy = request.proxy or proxy_for(request.url.origin())
        return await send(request)

    middlewares = [*(settings.get("middlewares") or ()), keep_headers_at_origin]
    # aiohttp's own `trust_env` would also send passwords from `.netrc`, and fail beside a token.
    if "trust_env" not in settings:
        middlewares.append(go_through_proxy)
    return tuple(middlewares)


def _proxy_in_environment(origin: URL) -> URL | None:
    """The proxy that `http_proxy`, `https_proxy` and `no_proxy` choose for a server."""
    import yarl

    proxy = urllib.request.getproxies().get(origin.scheme)
    if proxy is None or urllib.request.proxy_bypass(origin.host_port_subcomponent or ""):
        return None
    return yarl.URL(proxy if "://" in proxy else f"http://{proxy}")
