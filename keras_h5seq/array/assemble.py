"""From a manifest to the one reader that serves an array."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.bulk import DatasetList, in_bulk
from keras_h5seq.array.catalog import Catalog, Choice
from keras_h5seq.array.request import Request
from keras_h5seq.array.select import selected
from keras_h5seq.cache.chunk_cache import ChunkCache
from keras_h5seq.cache.config import CacheConfig
from keras_h5seq.cache.decoded_copy import DecodedCopy
from keras_h5seq.cache.paths import digest_of
from keras_h5seq.cache.policy import is_costly
from keras_h5seq.cache.row_cache import RowCache
from keras_h5seq.formats.choose import part_of
from keras_h5seq.formats.joining import joined
from keras_h5seq.formats.part import Options, Part
from keras_h5seq.index.listing import listing
from keras_h5seq.index.manifest import Manifest, open_files
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.io.changes import FileChangeDetector, RowGroup, detector_for
from keras_h5seq.io.file import File
from keras_h5seq.io.opening import HDF5_ERRORS, damaged, was_raised_by_h5py
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import bounds_of


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a scan found for one array.

    Attributes:
        forms: A digest of the shapes of all the datasets, if they may differ.
        piece_key: Lets worker processes keep this object from epoch to epoch.
    """

    reader: Source
    catalog: Catalog
    changes: FileChangeDetector
    cache_config: CacheConfig
    forms: str
    piece_key: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)


def manifest_for(requests: Sequence[Request]) -> Manifest:
    first = requests[0]
    manifest = Manifest(open_files(first.paths, first.locking, first.cache), first.cache)
    queries = list({q.text: q for request in requests for q in _queries(request)}.values())
    manifest.ask_all(lambda _: queries)
    return manifest


def assemble(request: Request, manifest: Manifest) -> Contents:
    found, cache_config = _find(request, manifest), _cache_config(request, manifest)
    groups: list[RowGroup]
    if bulk := in_bulk(found, request):
        (reader, counts), kept = bulk, found
        totals = np.bincount(found.owners, counts, len(found.files)).astype(np.int64).tolist()
        groups = [
            (count, (file,)) for count, file in zip(totals, found.files, strict=True) if count
        ]
    else:
        options = Options(
            request.stack,
            request.axis,
            request.fields,
            request.unpack,
            request.ragged,
            cache_config,
        )
        kept, parts = _parts(found, manifest, options)
        if not parts:
            wanted = f"{request.keys[0]!r} in " if request.keys else ""
            raise ValueError(
                f"{wanted}{request.place} has no rows. Check that the data was written."
            )
        counts = np.array([sum(each.shape[0] for each in part.readers) for part in parts])
        reader, groups = _joined(kept, parts, request)
    catalog = Catalog(
        found.files, kept.keys, kept.owners, bounds_of(counts), *_choices(request, found)
    )
    if request.select is not None and bulk:
        reader = selected(reader, request.select, catalog.label)
    changes = detector_for(groups)
    for file in changes.files:
        file.drop_handles()
    reader = _cached(reader, cache_config, changes.files, catalog.label)
    forms = digest_of(kept.forms) if request.ragged else ""
    return Contents(reader, catalog, changes, cache_config, forms)


def _cached(reader: Source, config: CacheConfig, files: tuple[File, ...], label: str) -> Source:
    """`reader`, behind the copies that its layout calls for."""
    if is_costly(reader):
        return DecodedCopy(reader, config, files, label)
    stored, rows = reader.dtype if reader.element is None else reader.element, reader
    if not reader.is_encoded or stored.hasobject or not reader.row_bytes:
        return reader
    if reader.element is None:
        rows = RowCache(reader, config.path_for(files), label)
    rank = len(reader.shape) - 1 if reader.element is None else reader.rank
    if (
        not reader.chunk
        or len(reader.chunk) != 1 + rank
        or (rows is not reader and np.greater_equal(reader.chunk, (1, *reader.shape[1:])).all())
    ):
        return rows
    return ChunkCache(rows, reader, config.then("chunks").path_for(files), label)


def _queries(request: Request) -> list[MetadataQuery]:
    if request.keys is not None:
        return [MetadataQuery.of(listing, key) for key in request.keys]
    fields = request.fields if isinstance(request.fields, list | tuple) else [request.fields]
    return [MetadataQuery.of(listing, None, [name for name in fields if isinstance(name, str)])]


def _find(request: Request, manifest: Manifest) -> DatasetList:
    queries, sizes, is_glob = _queries(request), [], True
    keys, forms, places = list[str](), list[str](), list[Any]()
    for file in manifest.files:
        answers, before = manifest.answers[file], len(keys)
        for query in queries:
            if query.text not in answers:
                with manifest.of(file) as scanned:
                    for each in queries:
                        scanned.ask(each)
            was_matched, names, own_forms, own_places = answers[query.text]
            if not names and (request.stack or len(manifest.files) == 1):
                wanted = f" {request.keys[0]!r}" if request.keys else ""
                raise (KeyError if wanted else ValueError)(
                    f"{file.path} has no dataset{wanted}: it holds no datasets at all. Write it "
                    "again, or leave it out."
                )
            is_glob &= was_matched or not names
            keys += names
            forms += own_forms
            places += own_places
        sizes.append(len(keys) - before)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return DatasetList(manifest.files, owners, keys, forms, places, is_glob)


def _parts(
    found: DatasetList, manifest: Manifest, options: Options
) -> tuple[DatasetList, list[Part]]:
    """Those that have rows, and what each gives."""
    numbers, parts, columns = [], [], None
    with notify.progress("Preparing datasets", len(found.keys)) as advance:
        for owner, run in itertools.groupby(range(len(found.keys)), found.owners.item):
            with manifest.of(found.files[owner]) as file:
                for number in run:
                    try:
                        part = part_of(found.record(number), file, options, columns)
                    except HDF5_ERRORS as error:
                        if was_raised_by_h5py(error):
                            raise damaged(found.label(number), error) from error
                        raise
                    readers = [each for each in part.readers if each.shape[0]]
                    if readers:
                        numbers.append(number)
                        parts.append(dataclasses.replace(part, readers=readers))
                        columns = columns or part.columns
                    advance(1)
    if packed := [n for n, part in zip(numbers, parts, strict=True) if part.is_packed]:
        notify.warn(
            f"{found.label(packed[0])} is packed (it has scale_factor, add_offset or _Unsigned), "
            "and is read as stored. Pass H5Array(..., unpack=True) for the real values, or "
            "unpack=False to keep the stored ones without this warning."
        )
    return found.only(numbers), parts


def _joined(
    found: DatasetList, parts: list[Part], request: Request
) -> tuple[Source, list[RowGroup]]:
    places = [(n, k) for n, part in enumerate(parts) for k in range(len(part.readers))]
    readers = [parts[n].readers[k] for n, k in places]
    groups: list[RowGroup] = [
        (reader.shape[0], (found.files[found.owners[n]], *reader.files))
        for (n, _), reader in zip(places, readers, strict=True)
    ]

    def name(number: int) -> str:
        n, k = places[number]
        row = sum(each.shape[0] for each in parts[n].readers[:k])
        return f"row {row:,} of " * (len(parts[n].readers) > 1) + found.label(n)

    select = request.select
    if select is not None and (request.ragged or len({each.shape[1:] for each in readers}) > 1):
        readers = [selected(r, select, name(n), request.ragged) for n, r in enumerate(readers)]
        select = None
    reader = joined(readers, name, ragged=request.ragged, stack=request.stack)
    return reader if select is None else selected(reader, select, name(0)), groups


def _choices(request: Request, found: DatasetList) -> tuple[Choice, Choice]:
    files: Choice = "matched" if request.is_matched else "listed"
    keys: Choice = "listed" if len(request.keys or ()) > 1 else "single"
    return files if len(found.files) > 1 else "single", "matched" if found.is_matched else keys


def _cache_config(request: Request, manifest: Manifest) -> CacheConfig:
    what = ""
    if request.cache and request.cache != "auto":
        # Pickled because the repr of a long index array leaves out its middle.
        select = pickle.dumps(request.select, protocol=4)
        options = (
            request.stack,
            request.axis,
            select,
            request.fields,
            bool(request.unpack),
            request.ragged,
        )
        what = digest_of(([file.key for file in manifest.files], request.keys, options))
    return CacheConfig(request.cache, what, request.repack_command())
