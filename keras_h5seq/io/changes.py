"""Noticing that a file has changed, before any of its rows are read.

Reading a mapped file that has shrunk kills the process, and reading one that was rewritten gives
wrong rows, so every read starts with a `stat` of the files under its rows.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_h5seq.io.file import File
from keras_h5seq.rows import Rows, RunFinder, spanned

# A number of consecutive rows, and the files that they depend on.
RowGroup = tuple[int, tuple[File, ...]]

# Up to this many files, checking all is quicker than finding out which lie under the rows.
_FEW_FILES = 4
# So many files get their first check, which samples their content, when an array is opened.
_FILES_CHECKED_AT_ONCE = 64

_detectors: weakref.WeakValueDictionary[Any, FileChangeDetector] = weakref.WeakValueDictionary()


class FileChangeDetector:
    """Knows which files each row of an array depends on. Get one from `detector_for`."""

    def __init__(self, groups: tuple[RowGroup, ...]) -> None:
        self._files = [files for _, files in groups]
        self._group_finder = RunFinder([count for count, _ in groups])
        self.files = tuple(dict.fromkeys(itertools.chain.from_iterable(self._files)))
        # The other files get their first check when one of their rows is read.
        first_changed(self.files[:_FILES_CHECKED_AT_ONCE])

    def files_under(self, starts: Rows, lengths: Rows | int = 1) -> Iterable[File]:
        """The files to check before reading so many rows from each start."""
        if len(self.files) <= _FEW_FILES:
            return self.files
        groups = self._group_finder.run_of(starts)
        if not isinstance(lengths, int) or lengths > 1:
            last_groups = self._group_finder.run_of(starts + lengths - 1)
            groups = spanned(groups, last_groups - groups + 1)
        if len(groups) > len(self._files):  # a set of so many numbers is slow to make
            groups = np.flatnonzero(np.bincount(groups))
        return {file for group in set(groups.tolist()) for file in self._files[group]}


def detector_for(groups: Iterable[RowGroup]) -> FileChangeDetector:
    """Arrays whose rows lie alike share one detector, so that a batch checks each file once."""
    merged = []
    for files, run in itertools.groupby(groups, key=lambda group: group[1]):
        row_count = sum(count for count, _ in run)
        if len(files) > 1:
            files = tuple(dict.fromkeys(files))
        merged.append((row_count, files))
    key = tuple(merged)
    return _detectors.get(key) or _detectors.setdefault(key, FileChangeDetector(key))


def first_changed(files: Iterable[File], *, may_be_late: bool = False) -> File | None:
    """The first of `files` that has changed, if any has.

    With `may_be_late`, no mount is waited for, so a change may show some seconds later. What a
    mirror holds is of one version all the same.
    """
    for file in files:
        is_unchanged = file.seems_unchanged() if may_be_late else file.is_unchanged()
        if not is_unchanged:
            return file
    return None


def require_unchanged(files: Iterable[File]) -> None:
    """Raise if one of `files` has changed. It is for long jobs, such as a pass over all rows."""
    if changed := first_changed(files, may_be_late=True):
        raise changed.change_error()
