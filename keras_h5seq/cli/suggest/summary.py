"""A set of like files as the recognisers see it, and what names tend to mean."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from typing import Any

from keras_h5seq import H5Array
from keras_h5seq.cli.families import SPLIT, common_glob
from keras_h5seq.cli.suggest.call import ArrayCall
from keras_h5seq.cli.survey import Survey, SurveyEntry
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.io.h5py_files import HDF5_ERRORS

LABEL = re.compile(
    r"(?i)label|target|(?<![a-z])(sub|super)?class|categor|cell.?type|annotation|diagnos|species|speaker|emotion|digit"
    r"|outcome|truth|(^|[^a-z])(y|ys|gt|masks?|seg|segmentations?|actions?)($|[^a-z])|^y(train|test|val)"
)
CLUSTER = re.compile(r"(?i)cluster|leiden|louvain")
INPUT = re.compile(
    r"(?i)image|img|data|feature|input|signal|audio|wave|obs|embed|volume|(^|[^a-z])x($|[^a-z])"
)
BOOKKEEPING = re.compile(
    r"(?i)(^|[^a-z])(ids?|idx|index|indices|names?|paths?|files?|times?|timestamps?|offsets?|lengths?|frames?)($|[^a-z])|filename"
)


@dataclasses.dataclass(frozen=True)
class Item:
    """An entry over all files: `shapes` has one for each dataset, and `key` matches them all."""

    entry: SurveyEntry
    key: str
    names: list[str]
    shapes: list[tuple[int, ...]]

    @property
    def leaf(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def is_label(self) -> bool:
        parent = self.key.rpartition("/")[0].rpartition("/")[2]
        return bool(
            LABEL.search(parent if "*" in self.leaf and not LABEL.search(self.leaf) else self.leaf)
        )

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes)) * max(1, len(self.entry.fields))

    @property
    def split(self) -> str:
        return " ".join(SPLIT.findall(self.key)).lower()

    def rows(self, axis: int = 0) -> list[int | None]:
        return [shape[axis] if shape else None for shape in self.shapes]


class FileSetSummary:
    def __init__(self, surveys: list[Survey], files: Any, file: ScannedFile) -> None:
        """`files` is as the line will have it, and `file` is the first of them."""
        self.surveys, self.files, self.tree = surveys, files, file.tree
        self.items = []
        for place, entry in enumerate(surveys[0].datasets):
            members = [pair for each in surveys for pair in each.members[place].items()]
            keys = {each.datasets[place].name for each in surveys}
            key = entry.name if len(keys) == 1 else common_glob([name for name, _ in members])
            if not entry.problem and entry.shape is not None:
                shapes = [
                    e.datasets[place].shape if shape is None else shape
                    for e in surveys
                    for shape in e.members[place].values()
                ]
                self.items.append(
                    Item(entry, key, [name for name, _ in members], [s or () for s in shapes])
                )

    def item(self, key: str) -> Item | None:
        return next((each for each in self.items if each.key == key), None)

    def built(self, call: ArrayCall) -> H5Array | None:
        """None if it cannot be."""
        with contextlib.suppress(*HDF5_ERRORS, IndexError):
            paths = [each.path for each in self.surveys]
            return call.build(paths, cache=False, locking=self.tree.file.locking)
        return None
