"""Servers that allow only so many requests in a while, and say how long to wait for more."""

from __future__ import annotations

import contextlib
import email.utils
import math
import re
import threading
import time
from collections.abc import Mapping

from keras_h5seq import notify, system
from keras_h5seq.io.remote.urls import Url

# The longest that a server may keep us waiting with no request answered.
LONGEST_WAIT_SECONDS = 15 * 60
# Under a limit, a server is asked this seldom whether any of its files has changed.
_SPARE_REQUEST_SECONDS = 30
# Each policy in a `RateLimit` header: the requests that remain, and the seconds until more come.
_POLICY = re.compile(r"\br=(\d+)\s*;\s*t=(\d+)")


class RateLimit:
    """What this process knows of one server's limit.

    Attributes:
        is_in_force: Whether the server has ever asked for a pause.
    """

    def __init__(self) -> None:
        self.is_in_force = False
        self._resume_at = -math.inf
        self._refused_since: float | None = None
        self._spared_at = -math.inf

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._resume_at

    def wait(self, stop: threading.Event | None = None) -> None:
        """Sit out the present pause, if there is one, unless `stop` is set."""
        stop = stop or threading.Event()
        while self.is_paused and not stop.is_set():
            stop.wait(self._resume_at - time.monotonic())

    def can_spare_a_request(self) -> bool:
        """Whether a request that brings no data may be sent now."""
        if not self.is_in_force:
            return True
        if self.is_paused or time.monotonic() - self._spared_at < _SPARE_REQUEST_SECONDS:
            return False
        self._spared_at = time.monotonic()
        return True

    def note_answer(self) -> None:
        self._refused_since = None

    def note_refusal(self, url: Url, seconds: float) -> None:
        """Begin the pause that the server asks for. Raises `OSError` if that is too long."""
        now = time.monotonic()
        # After a long silence of our own, a refusal is a new one.
        if self._refused_since is None or now - self._resume_at > LONGEST_WAIT_SECONDS:
            self._refused_since = now
        total = now - self._refused_since + seconds
        if total > LONGEST_WAIT_SECONDS:
            raise OSError(
                f"{url} could not be read: its server limits the rate of requests, and asks for a "
                f"wait of {total:,.0f} s in all, where at most {LONGEST_WAIT_SECONDS:,} s are "
                "allowed. Try again later, sign in for a higher limit, or download the file first."
            )
        self._resume_at = max(self._resume_at, now + seconds)
        is_news = not self.is_in_force
        self.is_in_force = True
        if is_news and not system.is_worker():
            notify.warn(
                f"The server of {url} limits the rate of requests, and asks for a pause of "
                f"{seconds:,.0f} s. Reading will go on after it, in fewer and larger requests. To "
                "fetch the data only once for all runs, pass cache=<a folder>."
            )


_limits: dict[str, RateLimit] = {}


def rate_limit_of(url: Url) -> RateLimit:
    """The same object for all the URLs of one server."""
    server = "/".join(url.split("/", 3)[:3])
    return _limits.get(server) or _limits.setdefault(server, RateLimit())


def pause_asked_in(headers: Mapping[str, str]) -> float:
    """The seconds that a refusal's headers ask us to wait; 0 if they do not say."""
    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return int(retry_after)
    with contextlib.suppress(ValueError):
        resume_at = email.utils.parsedate_to_datetime(retry_after)
        return max(0, resume_at.timestamp() - time.time())
    policies = _POLICY.findall(headers.get("RateLimit", ""))
    return max((int(seconds) for left, seconds in policies if int(left) == 0), default=0)
