"""Files that cannot be opened or lack a dataset: reported all at once, or left out."""

from __future__ import annotations

from collections.abc import Sequence

from keras_h5seq import notify
from keras_h5seq.index.locating import FileFailure
from keras_h5seq.io.file import File

_MOST_LISTED = 10


class BadFiles(Exception):
    """Raised while an array is assembled, once all its files have been looked at."""

    def __init__(self, errors: dict[File, Exception]) -> None:
        self.errors = errors


def report(failures: Sequence[FileFailure], total: int, on_bad_files: str) -> None:
    """Raise one error for all the failures, of the first one's type, or warn of them."""
    first = failures[0].error
    if total == 1:
        raise first
    lines = [f"- {_message_of(failure.error)}" for failure in failures[:_MOST_LISTED]]
    if len(failures) > _MOST_LISTED:
        lines.append(f"- and {len(failures) - _MOST_LISTED:,} more")
    summary = f"{len(failures):,} of {total:,} files cannot be used"
    if len(failures) < total:
        if on_bad_files == "warn":
            verb = "is" if len(failures) == 1 else "are"
            notify.warn("\n".join([f"{summary}, and {verb} left out:", *lines]))
            return
        lines.append('Mend them, or pass on_bad_files="warn" to leave them out.')
    message = _Unquoted("\n".join([f"{summary}:", *lines]))
    raise type(first)(message) from first.__cause__


def _message_of(error: Exception) -> str:
    if isinstance(error, KeyError):  # whose `str` is in quotes
        return str(error.args[-1])
    return str(error)


class _Unquoted(str):
    """A message that keeps its line breaks in a `KeyError`, which shows the message's repr."""

    def __repr__(self) -> str:
        return str(self)
