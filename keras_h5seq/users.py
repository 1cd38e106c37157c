"""Who is using each thing that has a temporary copy, so that only the last to close removes it.

Files are shared by all the arrays of a process, and an array by all the loaders built on it.
"""

from __future__ import annotations

import weakref
from typing import Any

_users: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def join(shared: object, user: object) -> None:
    """Count `user` until it leaves or is garbage."""
    _users.setdefault(shared, weakref.WeakSet()).add(user)


def leave(shared: object, user: object) -> None:
    if shared in _users:
        _users[shared].discard(user)


def is_in_use(shared: object) -> bool:
    return bool(_users.get(shared))
