"""Metadata queries: functions of an open file whose results the manifest keeps."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_h5seq.index.tree import Tree
from keras_h5seq.io.cache_paths import digest_of
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import HDF5_ERRORS, damaged, was_raised_by_h5py

# The results of queries on one file, by the text of each query.
Answers = dict[str, Any]


class MetadataQuery(NamedTuple):
    """`function(tree, *arguments)`, where the arguments and the result are plain data."""

    text: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    @staticmethod
    def of(function: Callable[..., Any], *arguments: Any) -> MetadataQuery:
        text = json.dumps(arguments)
        if len(text) >= 60:
            text = digest_of(text)
        return MetadataQuery(f"{function.__name__} {text}", function, arguments)


def answer(tree: Tree, query: MetadataQuery) -> Any:
    try:
        return query.function(tree, *query.arguments)
    except HDF5_ERRORS as error:
        if not was_raised_by_h5py(error):
            raise
        key = query.arguments[0]
        subject = f"{key!r:.200} in {tree.path}" if key else tree.path
        raise damaged(subject, error) from error


def answer_all(file: File, queries: Sequence[MetadataQuery]) -> Answers:
    """The answers up to the first that fails. Whoever needs that one asks again, and learns why."""
    answers = {}
    with contextlib.suppress(*HDF5_ERRORS), file.hdf5() as root:
        tree = Tree(root, file)
        for query in queries:
            answers[query.text] = answer(tree, query)
    return answers
