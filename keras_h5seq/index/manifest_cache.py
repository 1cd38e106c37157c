"""The manifest that a cache folder keeps between runs, one for each folder of data.

It is a line with the version and a checksum, then JSON. It is disposable: one that is not
understood is made anew, and each file's entry counts only while that file has the same fingerprint.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
from typing import Any, NamedTuple

import h5py

from keras_h5seq import notify
from keras_h5seq.index.listing import Listing, list_named, list_objects
from keras_h5seq.index.queries import Answers
from keras_h5seq.io.cache_paths import CachePath, CacheSetting, NoRoomError, cache_path_for
from keras_h5seq.io.file import File

VERSION = 5
_LISTING_QUERIES = (list_objects.__name__, list_named.__name__)


class _KeptFile(NamedTuple):
    fingerprint: tuple[Any, ...]
    answers: Answers


@dataclasses.dataclass
class ManifestCache:
    """The kept results of queries, by each file's key. With no `path`, nothing is kept."""

    path: CachePath | None
    entries: dict[str, _KeptFile]

    def answers_for(self, file: File) -> Answers:
        entry = self.entries.get(file.key)
        if entry is None or entry.fingerprint != file.fingerprint:
            return {}
        return dict(entry.answers)

    def save(self, learnt: dict[File, Answers]) -> None:
        """Write the manifest again if `learnt` holds anything new."""
        if self.path is None:
            return
        has_news = False
        for file, answers in learnt.items():
            known = self.answers_for(file)
            if answers.keys() - known.keys():
                self.entries[file.key] = _KeptFile(file.fingerprint, known | answers)
                has_news = True
        if not has_news:
            return
        in_use = {file.key for file in learnt}
        entries = {
            key: entry
            for key, entry in self.entries.items()
            if key in in_use or not _is_deleted_file(key)
        }
        body = _encode(entries)
        try:
            with self.path.draft() as (descriptor, draft), self.path.writing():
                with open(descriptor, "wb", closefd=False) as stream:
                    stream.write(_first_line(body) + body)
                self.path.publish(draft)
        except NoRoomError as error:
            notify.log.info("Keeping no manifest: %s", error)


def load(cache: CacheSetting, files: list[File]) -> ManifestCache:
    """What the folder `cache` has kept of the folder in which the first of `files` lies."""
    if not files or not cache or cache == "auto":
        return ManifestCache(None, {})
    subject = ("manifest", os.path.dirname(files[0].path))
    path = cache_path_for(cache, subject, VERSION, is_secret=True, is_mapped=False)
    assert path is not None
    path = dataclasses.replace(path, path=f"{path.path}.manifest")
    with contextlib.suppress(OSError), open(path.path, "rb") as stream:
        line = stream.readline()
        body = stream.read()
        if line == _first_line(body) and not path.is_foreign(os.fstat(stream.fileno())):
            return ManifestCache(path, _decode(body))
    return ManifestCache(path, {})


def _is_deleted_file(key: str) -> bool:
    return os.path.isabs(key) and not os.path.exists(key)


def _encode(entries: dict[str, _KeptFile]) -> bytes:
    """JSON, in which each distinct form stands once, and listings refer to it by number."""
    form_numbers: dict[str, int] = {}

    def compact(result: Any) -> Any:
        if not isinstance(result, Listing):
            return result
        numbers = [form_numbers.setdefault(form, len(form_numbers)) for form in result.forms]
        return [result.is_matched, result.keys, numbers, result.locations]

    plain = {}
    for key, (fingerprint, answers) in entries.items():
        plain[key] = [fingerprint, {text: compact(result) for text, result in answers.items()}]
    return json.dumps([list(form_numbers), plain], separators=(",", ":")).encode()


def _decode(body: bytes) -> dict[str, _KeptFile]:
    forms, plain = json.loads(body)
    entries = {}
    for key, (fingerprint, answers) in plain.items():
        for text, result in answers.items():
            if text.partition(" ")[0] in _LISTING_QUERIES:
                is_matched, keys, numbers, locations = result
                answers[text] = Listing(is_matched, keys, [forms[n] for n in numbers], locations)
        entries[key] = _KeptFile(tuple(fingerprint), answers)
    return entries


def _first_line(body: bytes) -> bytes:
    """The versions and a checksum. HDF5's version counts, since types are kept in its encoding."""
    versions = f"{VERSION} {h5py.version.hdf5_version}"
    return f"keras_h5seq manifest {versions} {hashlib.sha256(body).hexdigest()}\n".encode()
