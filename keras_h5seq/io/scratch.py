"""Temporary files named after their process, so that a later one can clear up after a kill."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator

import psutil

HOST = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
# What `new_name` adds to a prefix: the host, the process id and a random part.
_TAG = re.compile(r"([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{24}")
# Whether a process on another machine is alive cannot be known, so its files are judged by age.
_ABANDONED_SECONDS = 7 * 24 * 3600


def new_name(prefix: str) -> str:
    return f"{prefix}{HOST}-{os.getpid()}-{secrets.token_hex(12)}"


def local_owner(path: str) -> int | None:
    """The id of the living process on this machine that named `path`, if there is one."""
    tags = _TAG.findall(os.path.basename(path))
    if not tags:
        return None
    host, process_id = tags[0]
    if host != HOST or not psutil.pid_exists(int(process_id)):
        return None
    return int(process_id)


def remove_abandoned(folder: str, prefix: str) -> None:
    """Remove what dead processes left in `folder` under `new_name(prefix)`."""
    for name in os.listdir(folder):
        tag = _TAG.match(name, len(prefix))
        if tag is None or not name.startswith(prefix):
            continue
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError):
            if tag[1] == HOST:
                is_abandoned = local_owner(path) is None
            else:
                is_abandoned = time.time() - os.stat(path).st_mtime > _ABANDONED_SECONDS
            if is_abandoned:
                os.unlink(path)


def remove(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)


@contextlib.contextmanager
def draft(prefix: str, suffix: str = "") -> Iterator[str]:
    """The path of a file to fill and then `publish`. Whatever is left there is removed."""
    path = new_name(prefix) + suffix
    try:
        yield path
    finally:
        remove(path)


def publish(draft: str, path: str, *, overwrite: bool) -> bool:
    """Give a finished draft its name, in one step. False if that is taken and must stay so."""
    if overwrite:
        os.replace(draft, path)
        return True
    try:
        os.link(draft, path)  # which, unlike a rename, fails if the path is taken
    except OSError as error:
        if error.errno == errno.EEXIST or os.path.lexists(path):
            return False
        os.rename(draft, path)  # a file system without hard links
    return True
