"""What is known of each file: the results of metadata queries, each run on a file only once.

A query is a function of an open file that returns plain data. Answers are shared by all arrays
over the same version of a file and, with a cache folder, kept for later runs.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import h5py

from keras_h5seq import notify
from keras_h5seq.index import manifest_cache, parallel_scan
from keras_h5seq.index.dataset import Dataset
from keras_h5seq.index.describe import Group, is_self_contained, record_of
from keras_h5seq.index.listing import exact_listing
from keras_h5seq.index.queries import Answers, MetadataQuery, answer, answer_all
from keras_h5seq.index.tree import Tree
from keras_h5seq.io.cache_paths import CacheSetting
from keras_h5seq.io.file import File
from keras_h5seq.io.mirrored import background
from keras_h5seq.io.remote.file import RemoteFile
from keras_h5seq.io.remote.file_object import without_holding_h5py
from keras_h5seq.properties import cached_property

_remembered: weakref.WeakKeyDictionary[File, Answers] = weakref.WeakKeyDictionary()


class Manifest:
    """Use it in a `with` block, at whose end what was learnt is kept."""

    def __init__(self, files: list[File], cache: CacheSetting) -> None:
        self.files, self._cache = files, cache
        self._kept = manifest_cache.load(cache if files else False, files)
        self.answers: dict[File, Answers] = {
            file: _remembered.get(file) or self._kept.answers_for(file) for file in files
        }
        # Taken before the scan, so that a change during it is sure to show in the fingerprint.
        self._settled = [file for file in self.answers if not file.writer and file.is_settled()]

    def __enter__(self) -> Manifest:
        return self

    def __exit__(self, *exception: object) -> None:
        lasting = {file: _lasting(self.answers[file]) for file in self._settled}
        _remembered.update(lasting)
        self._kept.save(lasting)
        if whole := [f for f in self.files if isinstance(f, RemoteFile) and f.was_downloaded_whole]:
            for file in whole:
                file.was_downloaded_whole = False
            notify.warn(
                f"The server of {whole[0].path} ignores Range requests, so each file is downloaded "
                "whole, once, before training can start."
            )

    def ask_all(self, queries: Callable[[File], Sequence[MetadataQuery]]) -> None:
        """Scan whatever is not known yet. A failure is left for whoever needs that answer."""
        work = [
            (file, unknown)
            for file, answers in self.answers.items()
            if (unknown := [each for each in queries(file) if each.text not in answers])
        ]
        remote = [
            (file, background().submit(_ask_remote, file, unknown))
            for file, unknown in work
            if isinstance(file, RemoteFile)
        ]
        local = [(file, unknown) for file, unknown in work if not isinstance(file, RemoteFile)]
        with (
            notify.progress("Scanning files", len(work)) as advance,
            contextlib.ExitStack() as stack,
        ):
            for _, future in remote:
                stack.callback(future.cancel)
            for file, answers in stack.enter_context(contextlib.closing(parallel_scan.scan(local))):
                self.answers[file] |= answers
                advance(1)
            for file, future in remote:
                self.answers[file] |= future.result()
                advance(1)

    @contextlib.contextmanager
    def of(self, file: File) -> Iterator[ScannedFile]:
        with contextlib.closing(ScannedFile(file, self.answers[file])) as scanned:
            yield scanned


class ScannedFile:
    """One file of a manifest. It is opened only if something about it is not known yet."""

    def __init__(self, file: File, answers: Answers) -> None:
        self.file, self._answers = file, answers

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.file.hdf5(), self.file)

    @property
    def is_open(self) -> bool:
        return "tree" in vars(self)

    def ask(self, query: MetadataQuery) -> Any:
        if query.text not in self._answers:
            self._answers[query.text] = self.file.retried(lambda: answer(self.tree, query))
        return self._answers[query.text]

    def records(self, keys: list[str]) -> list[Dataset | Group]:
        _, _, forms, places = self.ask(MetadataQuery.of(exact_listing, keys))
        return [record_of(self.file, *each) for each in zip(keys, forms, places, strict=True)]

    def dataset(self, key: str) -> Dataset:
        (record,) = self.records([key])
        if isinstance(record, Group):
            raise TypeError(f"{record.label} should be a dataset, but is a group. Write it again.")
        return record

    def group(self, key: str) -> h5py.Group:
        """For a convention to look into. Nothing in a confined file may lead to another file."""
        group = self.tree.get(key)
        if self.file.is_confined:
            self.tree.require_self_contained(key)
        return group

    def close(self) -> None:
        if tree := vars(self).pop("tree", None):
            tree.root.close()


def _ask_remote(file: RemoteFile, queries: list[MetadataQuery]) -> Answers:
    return without_holding_h5py(file, functools.partial(answer_all, file, queries))


def _lasting(answers: Answers) -> Answers:
    """Those that depend on nothing but the file itself."""
    return {
        text: value
        for text, value in answers.items()
        if not manifest_cache.is_listing(text) or all(map(is_self_contained, value[3]))
    }
