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
from typing import Any

import h5py

from keras_h5seq import notify
from keras_h5seq.index.queries import Answers
from keras_h5seq.io.cache_paths import CachePath, CacheSetting, NoRoomError, cache_path_for
from keras_h5seq.io.file import File

VERSION = 2


@dataclasses.dataclass
class ManifestCache:
    """`entries` holds a fingerprint and the query results for each file's key."""

    place: CachePath | None
    entries: dict[str, list[Any]]

    def answers_for(self, file: File) -> Answers:
        fingerprint, answers = self.entries.get(file.key, ((), {}))
        return dict(answers) if tuple(fingerprint) == file.fingerprint else {}

    def save(self, learnt: dict[File, Answers]) -> None:
        if self.place is None:
            return
        new = {f: a for f, a in learnt.items() if a.keys() - self.answers_for(f).keys()}
        if not new:
            return
        self.entries |= {
            f.key: [f.fingerprint, {**self.answers_for(f), **a}] for f, a in new.items()
        }
        known = {file.key for file in learnt}
        forms: dict[str, int] = {}

        def packed(text: str, value: Any) -> Any:
            if not is_listing(text):
                return value
            return [*value[:2], [forms.setdefault(form, len(forms)) for form in value[2]], value[3]]

        entries = {
            key: [fingerprint, {text: packed(text, value) for text, value in answers.items()}]
            for key, (fingerprint, answers) in self.entries.items()
            if key in known or not os.path.isabs(key) or os.path.exists(key)
        }
        body = json.dumps([list(forms), entries], separators=(",", ":")).encode()
        try:
            with self.place.draft() as (descriptor, draft), self.place.writing():
                with open(descriptor, "wb", closefd=False) as stream:
                    stream.write(_first_line(body) + body)
                self.place.publish(draft)
        except NoRoomError as error:
            notify.log.info("Keeping no manifest: %s", error)


def load(cache: CacheSetting, files: list[File]) -> ManifestCache:
    if not cache or cache == "auto":
        return ManifestCache(None, {})
    place = cache_path_for(
        cache, ("manifest", os.path.dirname(files[0].path)), VERSION, True, is_mapped=False
    )
    assert place is not None
    place = dataclasses.replace(place, path=f"{place.path}.manifest")
    with contextlib.suppress(OSError), open(place.path, "rb") as stream:
        line, body = stream.readline(), stream.read()
        if line == _first_line(body) and not place.is_foreign(os.fstat(stream.fileno())):
            forms, entries = json.loads(body)
            for _, answers in entries.values():
                for text, value in answers.items():
                    if is_listing(text):
                        value[2] = [forms[number] for number in value[2]]
            return ManifestCache(place, entries)
    return ManifestCache(place, {})


def is_listing(query: str) -> bool:
    return query.startswith(("listing ", "exact_listing "))


def _first_line(body: bytes) -> bytes:
    """Types are noted as HDF5 encodes them, so its version counts too."""
    versions = f"{VERSION} {h5py.version.hdf5_version}"
    return f"keras_h5seq manifest {versions} {hashlib.sha256(body).hexdigest()}\n".encode()
