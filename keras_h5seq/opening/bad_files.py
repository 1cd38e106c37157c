"""Files that cannot be opened or lack a dataset: reported all at once, or left out."""

from __future__ import annotations

from collections.abc import Sequence

from keras_h5seq import notify
from keras_h5seq.index.locating import FileFailure
from keras_h5seq.io.file import File

_LISTED = 10


class BadFiles(Exception):
    """Raised while an array is assembled, once all its files have been looked at."""

    def __init__(self, errors: dict[File, Exception]) -> None:
        self.errors = errors


def report(failures: Sequence[FileFailure], total: int, on_bad_files: str) -> None:
    """Raise one error for all, of the first one's type, or warn that they are left out."""
    first = failures[0][1]
    if total == 1:
        raise first
    lines = [
        f"- {error.args[-1] if isinstance(error, KeyError) else error}"
        for _, error in failures[:_LISTED]
    ]
    lines += [f"- and {len(failures) - _LISTED:,} more"] * (len(failures) > _LISTED)
    count, causes = f"{len(failures):,} of {total:,} files cannot be used", "\n".join(lines)
    if on_bad_files == "warn" and len(failures) < total:
        notify.warn(f"{count}, and {'is' if len(failures) == 1 else 'are'} left out:\n{causes}")
        return
    remedy = '\nMend them, or pass on_bad_files="warn" to leave them out.' * (len(failures) < total)
    raise type(first)(_Text(f"{count}:\n{causes}{remedy}")) from first.__cause__


class _Text(str):
    """A `KeyError` shows the repr of its message, which would run these lines together."""

    def __repr__(self) -> str:
        return str(self)
