"""The fsspec file system that serves each URL."""

from __future__ import annotations

import pickle
import threading
from typing import Any

from keras_h5seq import system
from keras_h5seq.io.remote.middlewares import middlewares_for
from keras_h5seq.io.remote.urls import Url

# The longest that a server may stay silent.
SILENCE_SECONDS = 20
SLOWEST_BYTES_A_SECOND = 50_000
_MOST_CONNECTIONS = 64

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


def system_for(url: Url) -> tuple[Any, str]:
    """fsspec's file system and its name for the object."""
    whole, options = url.revealed()
    server = "/".join(whole.split("/")[:3])
    key = (server, _identity(options))
    if key not in _systems:
        with _making:
            _systems[key] = _systems.get(key) or _new_system(url)
    store = _systems[key]
    if url.is_http:
        return store, whole
    return store, store._strip_protocol(whole)


def _identity(options: dict[str, Any]) -> bytes | str:
    """A key that is equal for equal storage options."""
    try:
        return pickle.dumps(options)
    except Exception:
        return repr(options)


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
        kind = ValueError
        cause = str(error)
        remedy = "Check the URL and `storage_options`."
    # Raised outside of `except`, so that no library's message, with its URL, is chained on.
    raise kind(f"{url} cannot be opened: {url.scrubbed(cause)}. {remedy}")


def call(url: Url, method: str, *arguments: Any, size: int = 0, **options: Any) -> Any:
    """Call a method of the file system, with a time limit that allows for `size` bytes."""
    store, _ = system_for(url)
    if store.async_impl:
        waits = 6 if method in ("ls", "find") else 1
        options["timeout"] = waits * SILENCE_SECONDS + size / SLOWEST_BYTES_A_SECOND
    return getattr(store, method)(*arguments, **options)
