"""A set of like files as the recognisers see it, and what names tend to mean."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re

from keras_h5seq import H5Array
from keras_h5seq.cli.families import common_glob, splits_in
from keras_h5seq.cli.suggest.call import ArrayCall
from keras_h5seq.cli.survey import Survey, SurveyEntry
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.properties import cached_property

LABEL = re.compile(
    r"(?i)label|target|(?<![a-z])(sub|super)?class|categor|cell.?type|annotation|diagnos|species"
    r"|speaker|emotion|digit|outcome|truth|^y(train|test|val)"
    r"|(^|[^a-z])(y|ys|gt|kinds?|masks?|seg|segmentations?|actions?)($|[^a-z])"
)
CLUSTER = re.compile(r"(?i)cluster|leiden|louvain")
INPUT = re.compile(
    r"(?i)image|img|data|feature|input|signal|audio|wave|obs|embed|volume|(^|[^a-z])x($|[^a-z])"
)
BOOKKEEPING = re.compile(
    r"(?i)filename|(^|[^a-z])"
    r"(ids?|idx|index|indices|names?|paths?|files?|times?|timestamps?|offsets?|lengths?|frames?"
    r"|mean|std)($|[^a-z])"
)


@dataclasses.dataclass(frozen=True)
class Item:
    """One entry over all files. `key` matches its datasets, and `shapes` has one for each."""

    entry: SurveyEntry
    key: str
    names: list[str]
    shapes: list[tuple[int, ...]]

    @property
    def leaf(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def group(self) -> str:
        return self.key.rpartition("/")[0]

    @property
    def is_label(self) -> bool:
        """Whether its name suggests a label; or its group's, if its own is just a wildcard."""
        if LABEL.search(self.leaf):
            return True
        return "*" in self.leaf and bool(LABEL.search(self.group.rpartition("/")[2]))

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    @property
    def size(self) -> int:
        """The number of values in all its datasets."""
        return sum(map(math.prod, self.shapes)) * max(1, len(self.entry.fields))

    @property
    def split(self) -> str:
        return splits_in(self.key)

    def rows(self, axis: int = 0) -> list[int | None]:
        """The length of each dataset along `axis`; None for a scalar."""
        return [shape[axis] if shape else None for shape in self.shapes]


class FileSetSummary:
    """The readable entries of some like files.

    Args:
        files: The files as the suggested line will name them.
        file: The first of them, opened.
    """

    def __init__(self, surveys: list[Survey], files: str | list[str], file: ScannedFile) -> None:
        self.surveys = surveys
        self.files = files
        self.tree = file.tree
        self.items = [
            _item_at(position, surveys)
            for position, entry in enumerate(surveys[0].datasets)
            if not entry.problem and entry.shape is not None
        ]

    @cached_property
    def labels(self) -> list[Item]:
        return [item for item in self.items if item.is_label]

    def item(self, key: str) -> Item | None:
        return next((item for item in self.items if item.key == key), None)

    def open_array(self, call: ArrayCall) -> H5Array | None:
        """The array that `call` gives on these files; None if it fails."""
        with contextlib.suppress(*HDF5_ERRORS, IndexError):
            paths = [survey.path for survey in self.surveys]
            return call.build(paths, cache=False, locking=self.tree.file.locking)
        return None


def _item_at(position: int, surveys: list[Survey]) -> Item:
    names = []
    shapes = []
    for survey in surveys:
        for name, shape in survey.members[position].items():
            if shape is None:  # a frame, whose shape only its entry has
                shape = survey.datasets[position].shape
            names.append(name)
            shapes.append(shape or ())
    keys = {survey.datasets[position].name for survey in surveys}
    key = keys.pop() if len(keys) == 1 else common_glob(names)
    return Item(surveys[0].datasets[position], key, names, shapes)
