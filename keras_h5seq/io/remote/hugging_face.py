"""`hf://` files, read from the web addresses that they stand for.

The Hub's own file system fetches megabytes around each range, and does not say which version it
read. It is used only to list files and to find their addresses.
"""

from __future__ import annotations

import weakref
from typing import Any

from keras_h5seq.io.remote import stores
from keras_h5seq.io.remote.urls import Url

_addresses: weakref.WeakKeyDictionary[Any, dict[str, Url]] = weakref.WeakKeyDictionary()


def web_address_of(url: Url) -> Url:
    """The HTTP address of an `hf://` file, with the user's token among its options."""
    from huggingface_hub.utils import build_hf_headers

    store, path = stores.system_for(url)
    known = _addresses.setdefault(store, {})
    if path not in known:
        if stores.call(url, "info", path)["type"] == "directory":
            raise IsADirectoryError(path)
        headers = build_hf_headers(token=store.token)
        known[path] = Url.of(stores.call(url, "url", path), {"headers": headers})
    return known[path]
