"""From the arguments of some arrays to the one reader that serves each."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Hashable, Sequence

import numpy as np

from keras_h5seq import collector
from keras_h5seq.cache.config import CacheConfig
from keras_h5seq.cache.layers import with_copies
from keras_h5seq.formats.alignment import genes
from keras_h5seq.formats.alignment.axes import Alignment
from keras_h5seq.formats.part import ReadOptions
from keras_h5seq.index.dataset import Group
from keras_h5seq.index.locating import FileFailure, try_files
from keras_h5seq.index.manifest import Manifest
from keras_h5seq.io.cache_paths import digest_of
from keras_h5seq.io.changes import FileChangeDetector, RowGroup, detector_for
from keras_h5seq.io.file import File
from keras_h5seq.opening.bad_files import BadFiles, report
from keras_h5seq.opening.bulk import in_bulk
from keras_h5seq.opening.catalog import Catalog, OrderedBy
from keras_h5seq.opening.finding import DatasetList, find_datasets, queries_for
from keras_h5seq.opening.meaning import Meaning, column_axis, units_by_position
from keras_h5seq.opening.parts import join_parts, read_parts, row_groups_of
from keras_h5seq.opening.request import ArrayRequest
from keras_h5seq.opening.select import selected
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Rows, bounds_of


@dataclasses.dataclass(frozen=True)
class Contents:
    """What opening found for one array.

    Attributes:
        forms: A digest of the shapes of all the datasets, if they may differ; else empty.
        meaning: The units, and the columns of a frame.
        columns: The labels of a frame that is read whole.
        may_name_axes: Whether a closer look at the files may find dimensions or genes.
    """

    reader: Source
    catalog: Catalog
    changes: FileChangeDetector
    cache_config: CacheConfig
    forms: str
    meaning: Meaning
    columns: list[Hashable] | None
    may_name_axes: bool


@collector.paused()
def assemble_all(requests: Sequence[ArrayRequest], *, is_quiet: bool = False) -> list[Contents]:
    """Open arrays over the same files. They share one scan, and leave out the same bad files.

    With `is_quiet`, nothing is said of the files that are left out.
    """
    first = requests[0]
    outcomes = try_files(first.paths, first.locking, first.cache, is_matched=first.is_matched)
    files = [outcome for outcome in outcomes if isinstance(outcome, File)]
    queries = {query.text: query for request in requests for query in queries_for(request)}
    errors: dict[File, Exception] = {}
    with Manifest(files, first.cache) as manifest:
        manifest.ask_all(lambda _: list(queries.values()))
        # A file that one array cannot use is left out of all, so try again until none is found.
        while True:
            failures = _failures(outcomes, errors)
            manifest.files = [file for file in files if file not in errors]
            contents, new_errors = _try_to_assemble(requests, manifest, tuple(failures))
            if not new_errors:
                break
            errors |= new_errors
    if failures and not (is_quiet and contents):
        report(list(failures.values()), len(outcomes), first.on_bad_files)
    return contents


def _failures(
    outcomes: list[File | FileFailure], errors: dict[File, Exception]
) -> dict[int, FileFailure]:
    """The files that cannot be used, by their positions among those asked for."""
    failures = {}
    for position, outcome in enumerate(outcomes):
        if isinstance(outcome, FileFailure):
            failures[position] = outcome
        elif outcome in errors:
            failures[position] = FileFailure(outcome.path, errors[outcome])
    return failures


def _try_to_assemble(
    requests: Sequence[ArrayRequest], manifest: Manifest, left_out: tuple[int, ...]
) -> tuple[list[Contents], dict[File, Exception]]:
    """The arrays that could be assembled, and the first error of each file that proved bad."""
    contents: list[Contents] = []
    errors: dict[File, Exception] = {}
    if not manifest.files:
        return contents, errors
    for request in requests:
        try:
            contents.append(_assemble(request, manifest, left_out))
        except BadFiles as bad:
            errors = bad.errors | errors
        except (TypeError, ValueError):
            # If bad files are about to be reported, they are the likelier cause.
            if not (left_out and requests[0].on_bad_files == "error"):
                raise
    return contents, errors


def _assemble(request: ArrayRequest, manifest: Manifest, left_out: tuple[int, ...]) -> Contents:
    found = find_datasets(request, manifest)
    cache_config = _cache_config(request, manifest)
    options = _read_options(request, found, cache_config)
    columns = None
    bulk = None
    if not _has_genes(found, manifest):
        bulk = in_bulk(found, request)
    if bulk:
        reader, counts = bulk
        options.alignment.note_units(None, found.record(0))
        row_groups = _row_group_for_each_file(found, counts)
    else:
        found, parts = read_parts(found, manifest, options)
        if not parts:
            wanted = f"{request.keys[0]!r} in " if request.keys else ""
            raise ValueError(
                f"{wanted}{request.place} has no rows. Check that the data was written."
            )
        counts = np.array([sum(reader.shape[0] for reader in part.readers) for part in parts])
        row_groups = row_groups_of(found, parts)
        reader = join_parts(found, parts, request)
        columns = parts[0].columns
    catalog = Catalog(
        files=found.files,
        keys=found.keys,
        owners=found.owners,
        bounds=bounds_of(counts),
        file_choice=_file_choice(request, found),
        key_choice=_key_choice(request, found),
        left_out=left_out,
    )
    if bulk and request.select is not None:
        reader = selected(reader, request.select, catalog.label)
    changes = detector_for(row_groups)
    for file in changes.files:
        file.drop_handles()
    reader = with_copies(reader, cache_config, changes.files, catalog.label)
    forms = digest_of(found.forms) if request.ragged else ""
    meaning = Meaning(units_by_position(request, options.alignment.units))
    may_name_axes = False
    if request.select is None and columns:
        meaning = dataclasses.replace(meaning, axes=(column_axis(columns),))
    elif request.select is None:
        first = found.record(0)
        is_variable = isinstance(first, Group) or "DIMENSION_LIST" in first.attrs
        may_name_axes = is_variable or genes.may_have_genes(first.key)
    return Contents(reader, catalog, changes, cache_config, forms, meaning, columns, may_name_axes)


def _row_group_for_each_file(found: DatasetList, counts: Rows) -> list[RowGroup]:
    totals = np.bincount(found.owners, counts, len(found.files)).astype(np.int64)
    row_groups: list[RowGroup] = []
    for file, total in zip(found.files, totals.tolist(), strict=True):
        if total:
            holder, _ = file.location()
            row_groups.append((total, (file, holder)))
    return row_groups


def _read_options(request: ArrayRequest, found: DatasetList, config: CacheConfig) -> ReadOptions:
    is_joined = len(found.keys) > 1 or request.has_field_list
    return ReadOptions(
        request.stack,
        request.axis,
        request.fields,
        request.unpack,
        request.ragged,
        config,
        Alignment(is_joined),
    )


def _has_genes(found: DatasetList, manifest: Manifest) -> bool:
    """Whether these are matrices whose columns must be matched by name, going by the first."""
    if len(found.keys) < 2 or not genes.may_have_genes(found.keys[0]):
        return False
    with manifest.of(found.file(0)) as file:
        return genes.axis_of(found.keys[0], file) is not None


def _file_choice(request: ArrayRequest, found: DatasetList) -> OrderedBy:
    if len(found.files) == 1:
        return "single"
    return "matched" if request.is_matched else "listed"


def _key_choice(request: ArrayRequest, found: DatasetList) -> OrderedBy:
    if found.is_matched:
        return "matched"
    return "listed" if len(request.keys or ()) > 1 else "single"


def _cache_config(request: ArrayRequest, manifest: Manifest) -> CacheConfig:
    name = ""  # only a copy that is kept needs one
    if request.cache and request.cache != "auto":
        # Pickled because the repr of a long index array leaves out its middle.
        select = pickle.dumps(request.select, protocol=4)
        options = (
            request.stack,
            request.axis,
            select,
            request.fields,
            request.unpack,
            request.ragged,
        )
        name = digest_of(([file.key for file in manifest.files], request.keys, options))
    return CacheConfig(request.cache, name, request.repack_command())
