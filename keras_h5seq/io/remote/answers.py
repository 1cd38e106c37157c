"""What a server can say, apart from the bytes that were asked for."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Version:
    """One version of an object.

    Attributes:
        tag: Empty if the server gives nothing to tell versions of one size apart.
        is_encoded: Whether it comes with a Content-Encoding, so that ranges of it are of no use.
    """

    size: int
    tag: str
    is_encoded: bool = False


class ObjectChanged(OSError):
    """The object on the server is no longer the version that was opened."""

    @staticmethod
    def at(url: str) -> ObjectChanged:
        return ObjectChanged(
            f"{url} has changed since it was opened, so its rows may no longer be the same. Finish "
            "uploading it, then create the H5Sequence or H5Array again."
        )


class RangesIgnored(Exception):
    """The server sends the whole object when it is asked for a range."""


class Refused(Exception):
    """The server asks for a pause of so many seconds, or of 0 if it does not say how long."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
