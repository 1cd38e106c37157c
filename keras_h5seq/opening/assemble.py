"""From a manifest to the one reader that serves an array."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import pickle
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq import names, notify
from keras_h5seq.cache.chunk_cache import ChunkCache
from keras_h5seq.cache.config import CacheConfig
from keras_h5seq.cache.decoded_copy import DecodedCopy
from keras_h5seq.cache.policy import is_costly
from keras_h5seq.cache.row_cache import RowCache
from keras_h5seq.formats.alignment import genes
from keras_h5seq.formats.alignment.axes import Alignment
from keras_h5seq.formats.choose import part_of
from keras_h5seq.formats.joining import joined
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.index.listing import listing
from keras_h5seq.index.locating import try_files
from keras_h5seq.index.manifest import Manifest, ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.io.cache_paths import digest_of
from keras_h5seq.io.changes import FileChangeDetector, RowGroup, detector_for
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import HDF5_ERRORS, damaged, was_raised_by_h5py
from keras_h5seq.names import is_pattern
from keras_h5seq.opening.bad_files import BadFiles, report
from keras_h5seq.opening.bulk import DatasetList, in_bulk
from keras_h5seq.opening.catalog import Catalog, KeyKind
from keras_h5seq.opening.request import ArrayRequest
from keras_h5seq.opening.select import selected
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


def assemble_all(requests: Sequence[ArrayRequest], *, is_quiet: bool = False) -> list[Contents]:
    """Arrays over the same files. They share one scan, and leave out the same bad files."""
    first = requests[0]
    outcomes = try_files(first.paths, first.locking, first.cache)
    bad: dict[File, Exception] = {}
    with Manifest([each for each in outcomes if isinstance(each, File)], first.cache) as manifest:
        queries = list({q.text: q for request in requests for q in _queries(request)}.values())
        manifest.ask_all(lambda _: queries)
        while True:
            failures = {
                number: each if isinstance(each, tuple) else (each.path, bad[each])
                for number, each in enumerate(outcomes)
                if isinstance(each, tuple) or each in bad
            }
            manifest.files = [file for file in manifest.files if file not in bad]
            known, contents = len(bad), []
            for request in requests if manifest.files else ():
                try:
                    contents.append(_assemble(request, manifest, tuple(failures)))
                except BadFiles as found:
                    bad = found.errors | bad
                except (TypeError, ValueError):
                    if not (failures and first.on_bad_files == "error"):
                        raise
            if len(bad) == known:
                break
    if failures and not (is_quiet and contents):
        report(list(failures.values()), len(outcomes), first.on_bad_files)
    return contents


def _assemble(request: ArrayRequest, manifest: Manifest, left_out: tuple[int, ...]) -> Contents:
    found, cache_config = _find(request, manifest), _cache_config(request, manifest)
    groups: list[RowGroup]
    if bulk := not _has_genes(found, manifest) and in_bulk(found, request):
        (reader, counts), kept = bulk, found
        totals = np.bincount(found.owners, counts, len(found.files)).astype(np.int64).tolist()
        groups = [
            (count, (file, file.location()[0]))
            for count, file in zip(totals, found.files, strict=True)
            if count
        ]
    else:
        options = ReadOptions(
            request.stack,
            request.axis,
            request.fields,
            request.unpack,
            request.ragged,
            cache_config,
            Alignment(len(found.keys) > 1 or isinstance(request.fields, list | tuple)),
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
        found.files,
        kept.keys,
        kept.owners,
        bounds_of(counts),
        *_choices(request, found),
        left_out=left_out,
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


def _queries(request: ArrayRequest) -> list[MetadataQuery]:
    if request.keys is not None:
        return [MetadataQuery.of(listing, key) for key in request.keys]
    fields = request.fields if isinstance(request.fields, list | tuple) else [request.fields]
    return [MetadataQuery.of(listing, None, [name for name in fields if isinstance(name, str)])]


def _find(request: ArrayRequest, manifest: Manifest) -> DatasetList:
    queries, sizes, is_glob, bad = _queries(request), [], True, dict[File, Exception]()
    keys, forms, places = list[str](), list[str](), list[Any]()
    for file in manifest.files:
        answers, before = manifest.answers[file], len(keys)
        try:
            for query in queries:
                if query.text not in answers:
                    with manifest.of(file) as scanned:
                        _ask_all(scanned, queries)
                was_matched, own_keys, own_forms, own_places = answers[query.text]
                if not own_keys and (request.stack or len(manifest.files) == 1):
                    wanted = f" {request.keys[0]!r}" if request.keys else ""
                    raise (KeyError if wanted else ValueError)(
                        f"{file.path} has no dataset{wanted}: it holds no datasets at all. Write "
                        "it again, or leave it out."
                    )
                is_glob &= was_matched or not own_keys
                keys += own_keys
                forms += own_forms
                places += own_places
        except (OSError, KeyError) as error:
            bad[file] = error
        sizes.append(len(keys) - before)
    if bad:
        raise BadFiles(bad)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return DatasetList(manifest.files, owners, keys, forms, places, is_glob)


def _ask_all(file: ScannedFile, queries: list[MetadataQuery]) -> None:
    """Where one key of a list is missing, say how many are."""
    try:
        for query in queries:
            file.ask(query)
    except KeyError as error:
        keys = [query.arguments[0] or "/" for query in queries]
        absent = [
            key
            for key in keys
            if not is_pattern(key) and not file.tree.has_link(key.strip("/") or "/")
        ]
        if len(keys) == 1 or not absent:
            raise
        count = f"{len(absent):,} of the {len(keys):,} keys {'is' if len(absent) == 1 else 'are'}"
        raise KeyError(f"{count} missing: {names.listing(absent)}. {error.args[0]}") from None


def _has_genes(found: DatasetList, manifest: Manifest) -> bool:
    """Whether these are matrices whose columns must be matched by name, going by the first."""
    if len(found.keys) < 2 or not genes.may_have_genes(found.keys[0]):
        return False
    with manifest.of(found.files[found.owners[0]]) as file:
        return genes.axis_of(found.keys[0], file) is not None


def _parts(
    found: DatasetList, manifest: Manifest, options: ReadOptions
) -> tuple[DatasetList, list[Part]]:
    """Those that have rows, and what each gives."""
    numbers, parts, columns, bad = [], [], None, dict[File, Exception]()
    with notify.progress("Preparing datasets", len(found.keys)) as advance:
        for owner, run in itertools.groupby(range(len(found.keys)), found.owners.item):
            with manifest.of(found.files[owner]) as file:
                for number in run:
                    try:
                        read = functools.partial(part_of, found.record(number), file, options)
                        part = file.file.retried(functools.partial(read, columns))
                    except HDF5_ERRORS as error:
                        cause = (
                            damaged(found.label(number), error)
                            if was_raised_by_h5py(error)
                            else error
                        )
                        if not isinstance(cause, OSError | KeyError):
                            raise
                        bad.setdefault(file.file, cause)
                        continue
                    readers = [each for each in part.readers if each.shape[0]]
                    if readers:
                        numbers.append(number)
                        parts.append(dataclasses.replace(part, readers=readers))
                        columns = columns or part.columns
                    advance(1)
    if bad:
        raise BadFiles(bad)
    if packed := [n for n, part in zip(numbers, parts, strict=True) if part.is_packed]:
        notify.warn(
            f"{found.label(packed[0])} is packed (it has scale_factor, add_offset, _Unsigned or a "
            "number that stands for missing values), and is read as stored. Pass H5Array(..., "
            "unpack=True) for the real values, or unpack=False to keep the stored ones without "
            "this warning."
        )
    return found.only(numbers), parts


def _joined(
    found: DatasetList, parts: list[Part], request: ArrayRequest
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
    if select is not None and (
        request.ragged
        or any(r.element is not None for r in readers)
        or len({each.shape[1:] for each in readers}) > 1
    ):
        readers = [selected(r, select, name(n)) for n, r in enumerate(readers)]
        select = None
    reader = joined(readers, name, ragged=request.ragged, stack=request.stack)
    return reader if select is None else selected(reader, select, name(0)), groups


def _choices(request: ArrayRequest, found: DatasetList) -> tuple[KeyKind, KeyKind]:
    files: KeyKind = "matched" if request.is_matched else "listed"
    keys: KeyKind = "listed" if len(request.keys or ()) > 1 else "single"
    return files if len(found.files) > 1 else "single", "matched" if found.is_matched else keys


def _cache_config(request: ArrayRequest, manifest: Manifest) -> CacheConfig:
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
