"""Servers that allow only so many requests in a while."""

from __future__ import annotations

import email.utils
import math
import re
import time

from keras_h5seq import notify, system, waits
from keras_h5seq.io import faults
from keras_h5seq.io.faults import KeepsFailing
from keras_h5seq.io.remote.urls import Url

# The longest that a server may keep us waiting with no request answered.
LONGEST_WAIT_SECONDS = 15 * 60
# If a server does not say how long to wait, the pauses double up to this length.
_LONGEST_GUESSED_PAUSE_SECONDS = 60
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

    def wait(self) -> None:
        """Sit out the present pause, if there is one."""
        while self.is_paused:
            waits.Wait().sleep(self._resume_at - time.monotonic())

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
        if not seconds:
            if self.is_paused:  # this request was sent before the pause began
                return
            guess = max(now - self._refused_since, 5 * faults.FIRST_PAUSE_SECONDS)
            seconds = min(guess, _LONGEST_GUESSED_PAUSE_SECONDS)
        total = now - self._refused_since + seconds
        if total > LONGEST_WAIT_SECONDS:
            raise KeepsFailing(
                f"{url} could not be read: its server limits the rate of requests, which takes a "
                f"wait of {total:,.0f} s in all, where at most {LONGEST_WAIT_SECONDS:,} s are "
                "allowed. Try again later, sign in for a higher limit, or download the file first."
            )
        self._resume_at = max(self._resume_at, now + seconds)
        is_news = not self.is_in_force
        self.is_in_force = True
        if is_news and not system.is_worker():
            notify.warn(
                f"The server of {url} limits the rate of requests. Reading will go on after a "
                f"pause of {seconds:,.0f} s, in fewer and larger requests. To fetch the data only "
                "once for all runs, pass cache=<a folder>."
            )


_limits: dict[str, RateLimit] = {}


def rate_limit_of(url: Url) -> RateLimit:
    """The same object for all the URLs of one server."""
    return _limits.get(url.server) or _limits.setdefault(url.server, RateLimit())


def pause_asked_by(error: BaseException) -> float | None:
    """The seconds to wait if this error is a rate limit: 0 if the server does not say."""
    answer = faults.answer_in(error)
    if answer is None or answer.status not in (429, 503):
        return None
    seconds = _seconds_asked_in(answer.headers)
    if seconds or answer.status == 429 or answer.code == "SlowDown":
        return seconds
    return None


def _seconds_asked_in(headers: dict[str, str]) -> float:
    retry_after = headers.get("retry-after", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    if date := email.utils.parsedate_tz(retry_after):  # which takes a date with no zone for GMT
        return max(0, email.utils.mktime_tz(date) - time.time())
    policies = _POLICY.findall(headers.get("ratelimit", ""))
    return max((int(seconds) for left, seconds in policies if int(left) == 0), default=0)
