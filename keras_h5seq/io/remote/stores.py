"""The fsspec file system that serves each URL."""

from __future__ import annotations

import asyncio
import pickle
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from keras_h5seq import system, waits
from keras_h5seq.io.remote.middlewares import middlewares_for
from keras_h5seq.io.remote.urls import Url

T = TypeVar("T")

# The longest that a server may stay silent.
SILENCE_SECONDS = 20
SLOWEST_BYTES_A_SECOND = 50_000
_MOST_CONNECTIONS = 64
# The file systems of these protocols have one connection, which only one thread can use at a time.
_SINGLE_CONNECTION = ("ftp://", "sftp://", "ssh://")

_systems: dict[Any, Any] = {}
# By server: the threads that call those of its file systems that have no event loop.
_callers: dict[str, waits.DaemonPool] = {}
_making = threading.Lock()
# A file system belongs to its process's event loop. A fork must neither use nor close its parent's.
_inherited: list[Any] = []


@system.after_fork
def _leave_the_parents_systems() -> None:
    global _making
    _making = threading.Lock()
    _inherited.extend(_systems.values())
    _systems.clear()
    _callers.clear()


def system_for(url: Url) -> tuple[Any, str]:
    """fsspec's file system and its name for the object."""
    whole, _ = url.revealed()
    key = _key_of(url)
    store = _systems.get(key)
    if store is None:
        with _making:
            store = _systems[key] = _systems.get(key) or _new_system(url)
    if url.is_http:
        return store, whole
    return store, store._strip_protocol(whole)


def _key_of(url: Url) -> tuple[str, bytes | str]:
    """A key that is equal for URLs with one server, one user and equal storage options."""
    whole, options = url.revealed()
    server = "/".join(whole.split("/")[:3])
    try:
        return server, pickle.dumps(options)
    except Exception:
        return server, repr(options)


def _new_system(url: Url) -> Any:
    whole, options = url.revealed()
    kind: type[Exception]
    try:
        import fsspec

        if url.is_s3:
            # Retries are ours to count, and botocore's ten connections are too few.
            tuning = {
                "max_pool_connections": _MOST_CONNECTIONS,
                "retries": {"total_max_attempts": 1},
            }
            options = {**options, "config_kwargs": {**tuning, **options.get("config_kwargs", {})}}
        if url.startswith(_SINGLE_CONNECTION):  # a kept listing would hide a change
            options = {"use_listings_cache": False, **options}
        if url.is_http:  # a redirect often leads to a signed URL
            client = {"requote_redirect_url": False, **(options.get("client_kwargs") or {})}
            options = {**options, "client_kwargs": client}
            options["middlewares"] = middlewares_for(whole, options)
        store, _ = fsspec.core.url_to_fs(whole, skip_instance_cache=True, **options)
        if url.is_s3:
            store.retries = 1
        return store
    except ImportError as error:
        kind = ImportError
        cause = str(error)
        remedy = (
            'Install the extra for HTTP and S3 with pip install "keras_h5seq[remote]"; other '
            "stores need their own fsspec package, such as gcsfs."
        )
    except Exception as error:
        kind = ConnectionError if isinstance(error, OSError | EOFError) else ValueError
        cause = str(error)
        remedy = "Check the URL and `storage_options`."
    # Raised outside of `except`, so that no library's message, with its URL, is chained on.
    raise kind(f"{url} cannot be opened: {url.scrubbed(cause)}. {remedy}")


def call(url: Url, method: str, *arguments: Any, size: int = 0, **options: Any) -> Any:
    """Call a method of the file system, with a time limit that allows for `size` bytes."""
    store, _ = system_for(url)
    if store.async_impl:
        most_requests = 6 if method in ("ls", "find") else 1
        seconds = most_requests * SILENCE_SECONDS + size / SLOWEST_BYTES_A_SECOND

        async def request() -> Any:
            return await asyncio.wait_for(
                getattr(store, f"_{method}")(*arguments, **options), seconds
            )

        return run(url, request())

    has_one_connection = url.startswith(_SINGLE_CONNECTION)

    def call_and_block() -> Any:
        try:
            return getattr(system_for(url)[0], method)(*arguments, **options)
        except Exception:
            if has_one_connection:  # which may be dead, so the next call makes another
                _systems.pop(_key_of(url), None)
            raise

    threads = waits.DaemonPool(1 if has_one_connection else _MOST_CONNECTIONS, "keras_h5seq store")
    return waits.Wait().result_of(_callers.setdefault(url.server, threads).submit(call_and_block))


def run(url: Url, request: Coroutine[Any, Any, T]) -> T:
    """Run `request` on the event loop of the URL's file system, and wait for its result."""
    store, _ = system_for(url)
    return waits.Wait().result_of(asyncio.run_coroutine_threadsafe(request, store.loop))
