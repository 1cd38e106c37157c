"""What is known of each file: the results of metadata queries, each run on a file only once.

A query is a function of an open file that returns plain data. Answers are shared by all arrays
over the same version of a file and, with a cache folder, kept for later runs.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import h5py

from keras_h5seq import notify, waits
from keras_h5seq.index import manifest_cache, parallel_scan
from keras_h5seq.index.dataset import Dataset, Group
from keras_h5seq.index.descriptions import is_self_contained, record_of
from keras_h5seq.index.listing import Listing, list_named
from keras_h5seq.index.queries import Answers, MetadataQuery, answer, answer_all
from keras_h5seq.index.tree import Tree
from keras_h5seq.io.cache_paths import CacheSetting
from keras_h5seq.io.file import File
from keras_h5seq.io.mirrored import background
from keras_h5seq.properties import cached_property

_remembered: weakref.WeakKeyDictionary[File, Answers] = weakref.WeakKeyDictionary()


class Manifest:
    """The results of queries on some files. Leaving its `with` block keeps what was learnt."""

    def __init__(self, files: list[File], cache: CacheSetting) -> None:
        self.files = files
        self._kept = manifest_cache.load(cache, files)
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
        _warn_of_whole_downloads(self.files)

    def ask_all(self, queries_for: Callable[[File], Sequence[MetadataQuery]]) -> None:
        """Scan whatever is not known yet. A failure is left for whoever needs that answer."""
        given_up = threading.Event()
        on_threads = []
        on_processes = []
        for file, answers in self.answers.items():
            unknown = [query for query in queries_for(file) if query.text not in answers]
            if not unknown:
                continue
            if file.is_scanned_by_thread:
                scan = functools.partial(answer_all, file, unknown)
                with waits.cancelled_by(given_up):
                    on_threads.append((file, background().submit(file.scanned, scan)))
            else:
                on_processes.append(parallel_scan.ScanTask(file, unknown))
        with (
            notify.progress("Scanning files", len(on_threads) + len(on_processes)) as advance,
            contextlib.ExitStack() as stack,
        ):
            stack.callback(given_up.set)
            for _, future in on_threads:
                stack.callback(future.cancel)
            results = stack.enter_context(contextlib.closing(parallel_scan.scan(on_processes)))
            for file, answers in results:
                self.answers[file] |= answers
                advance(1)
            for file, future in on_threads:
                self.answers[file] |= future.result()
                advance(1)

    @contextlib.contextmanager
    def of(self, file: File) -> Iterator[ScannedFile]:
        with contextlib.closing(ScannedFile(file, self.answers[file])) as scanned:
            yield scanned


class ScannedFile:
    """One file of a manifest. It is opened only if something about it is not known yet."""

    def __init__(self, file: File, answers: Answers) -> None:
        self.file = file
        self._answers = answers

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
        listing = self.ask(MetadataQuery.of(list_named, keys))
        described = zip(keys, listing.forms, listing.locations, strict=True)
        return [record_of(self.file, key, form, location) for key, form, location in described]

    def dataset(self, key: str) -> Dataset:
        (record,) = self.records([key])
        if isinstance(record, Group):
            raise TypeError(f"{record.label} should be a dataset, but is a group. Write it again.")
        return record

    def group(self, key: str) -> h5py.Group:
        """The open group at `key`. Raises if this is a confined file, and the group leads out."""
        group = self.tree.get(key)
        if self.file.is_confined:
            self.tree.require_self_contained(key)
        return group

    def close(self) -> None:
        if tree := vars(self).pop("tree", None):
            tree.root.close()


def _warn_of_whole_downloads(files: list[File]) -> None:
    downloaded = [file for file in files if file.was_downloaded_whole]
    if not downloaded:
        return
    for file in downloaded:
        file.was_downloaded_whole = False
    notify.warn(
        f"The server of {downloaded[0].path} ignores Range requests, so each file is downloaded "
        "whole, once, before training can start."
    )


def _lasting(answers: Answers) -> Answers:
    """The answers that depend on nothing but the file itself, and so may be kept."""
    return {
        text: result
        for text, result in answers.items()
        if not isinstance(result, Listing) or all(map(is_self_contained, result.locations))
    }
