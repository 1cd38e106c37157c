"""Which faults of servers and mounts may pass, and trying again after those."""

from __future__ import annotations

import errno
import math
import random
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from keras_h5seq import waits

T = TypeVar("T")

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.2

_PASSING_ERRNO_NAMES = (
    *("EIO", "EREMOTEIO", "ESTALE", "ESHUTDOWN", "ETIMEDOUT", "ENOTCONN"),
    *("ECONNABORTED", "ECONNRESET", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH"),
)
_PASSING_ERRNOS = {getattr(errno, name) for name in _PASSING_ERRNO_NAMES if hasattr(errno, name)}
# Exception types go by name here, since their libraries may not be installed.
_PASSING_TYPES = (
    "aiohttp.ClientConnectionError",
    "aiohttp.ClientPayloadError",
    "asyncio.TimeoutError",
    "botocore.exceptions.ConnectionError",
    "botocore.exceptions.HTTPClientError",
    "botocore.exceptions.IncompleteReadError",
    "ftplib.error_reply",
    "ftplib.error_temp",
    "httpx.TransportError",
    "httpx2.TransportError",
    "requests.ConnectionError",
    "requests.Timeout",
)
_CERTIFICATE_TYPES = ("ssl.SSLCertVerificationError", "aiohttp.ServerFingerprintMismatch")
_CREDENTIAL_TYPES = (
    "botocore.exceptions.CredentialRetrievalError",
    "botocore.exceptions.NoCredentialsError",
    "botocore.exceptions.PartialCredentialsError",
)


class PassingFault(Exception):
    """An answer that makes no sense, where the next one may."""


class KeepsFailing(OSError):
    """A fault that may pass has outlasted all attempts."""


class Answer(NamedTuple):
    """What a server said in refusing a request.

    Attributes:
        headers: By their names in lower case.
        code: S3's name for the error.
    """

    status: int
    headers: dict[str, str]
    code: str = ""

    @staticmethod
    def of(status: int, headers: Mapping[str, str] | None, code: str = "") -> Answer:
        return Answer(status, {name.lower(): text for name, text in (headers or {}).items()}, code)


class Retrier:
    """Tries actions on one server, or on the mounts, again after passing faults.

    One failed read sets off others, which would each take as long to give up. So for a moment after
    one action has given up, the others give up at their next fault.
    """

    def __init__(self) -> None:
        self._gave_up_at = -math.inf

    def run(self, action: Callable[[], T]) -> T:
        """The result of `action`. Raises its lasting fault, or `KeepsFailing` from the last one."""
        wait = waits.Wait()
        attempt = 1
        while True:
            try:
                return action()
            except Exception as error:
                if not is_passing(error):
                    raise
                if attempt == ATTEMPTS or self._has_just_given_up():
                    self._gave_up_at = time.monotonic()
                    raise KeepsFailing from error
            pause = FIRST_PAUSE_SECONDS * 2 ** (attempt - 1) * random.Random().uniform(0.8, 1)
            wait.sleep(pause, unless=self._has_just_given_up)
            attempt += 1

    def _has_just_given_up(self) -> bool:
        return time.monotonic() - self._gave_up_at < 5 * FIRST_PAUSE_SECONDS


def is_passing(error: BaseException) -> bool:
    """Whether another attempt might succeed."""
    causes = list(_causes_of(error))
    if any(isinstance(cause, KeepsFailing) for cause in causes):
        return False
    if any(_is_instance(cause, _CERTIFICATE_TYPES) for cause in causes):
        return False
    if isinstance(error, PassingFault | TimeoutError):
        return True
    if answer := answer_in(error):
        return answer.status == 408 or answer.status >= 500
    if isinstance(error, ConnectionError | EOFError | socket.gaierror):
        return True
    return _is_instance(error, _PASSING_TYPES) or passing_errno_in(error) is not None


def is_denial(error: BaseException) -> bool:
    """Whether the credentials are missing, or do not allow the request."""
    answer = answer_in(error)
    if answer and answer.status in (401, 403):
        return True
    return isinstance(error, PermissionError) or _is_instance(error, _CREDENTIAL_TYPES)


def answer_in(error: BaseException) -> Answer | None:
    """The HTTP answer behind an exception, wherever its library keeps that."""
    for cause in _causes_of(error):
        response: Any = getattr(cause, "response", None)
        if _is_instance(cause, ("aiohttp.ClientResponseError",)):
            return Answer.of(cause.status, cause.headers)  # type: ignore[attr-defined]
        if _is_instance(cause, ("botocore.exceptions.ClientError",)):
            metadata = response.get("ResponseMetadata", {})
            code = response.get("Error", {}).get("Code", "")
            return Answer.of(metadata.get("HTTPStatusCode", 0), metadata.get("HTTPHeaders"), code)
        if hasattr(response, "status_code"):  # from httpx or requests, as the Hub's errors are
            return Answer.of(response.status_code, response.headers)
    return None


def passing_errno_in(error: BaseException) -> int | None:
    """The number of a system error that may pass, in this exception or in one that caused it."""
    for cause in _causes_of(error):
        number: int | None = getattr(cause, "errno", None)
        # For a failed read, h5py raises various types, with the number only in the message.
        if in_message := re.search(r"\berrno = (\d+)", str(cause)):
            number = int(in_message[1])
        if number in _PASSING_ERRNOS:
            return number
    return None


def _causes_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_instance(error: BaseException, type_names: tuple[str, ...]) -> bool:
    for type_name in type_names:
        module, _, name = type_name.rpartition(".")
        if isinstance(error, getattr(sys.modules.get(module), name, ())):
            return True
    return False
