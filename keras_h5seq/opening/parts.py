"""Making a reader for each dataset by its format's conventions, and joining those readers."""

from __future__ import annotations

import dataclasses
import functools
import itertools

from keras_h5seq import notify
from keras_h5seq.formats.joining import joined
from keras_h5seq.formats.part import Part, ReadOptions
from keras_h5seq.formats.tables import part_of
from keras_h5seq.index.manifest import Manifest
from keras_h5seq.io.changes import RowGroup
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import HDF5_ERRORS, damaged, was_raised_by_h5py
from keras_h5seq.opening.bad_files import BadFiles
from keras_h5seq.opening.finding import DatasetList
from keras_h5seq.opening.request import ArrayRequest
from keras_h5seq.opening.select import selected
from keras_h5seq.readers.source import Source


def read_parts(
    found: DatasetList, manifest: Manifest, options: ReadOptions
) -> tuple[DatasetList, list[Part]]:
    """Those of the objects that have rows, and the part that each gives. Raises `BadFiles`."""
    parts: dict[int, Part] = {}
    errors: dict[File, Exception] = {}
    with notify.progress("Preparing datasets", len(found.keys)) as advance:
        for owner, numbers in itertools.groupby(range(len(found.keys)), found.owners.item):
            with manifest.of(found.files[owner]) as scanned:
                for number in numbers:
                    try:
                        record = found.record(number)
                        read = functools.partial(part_of, record, scanned, options)
                        part = scanned.file.retried(read)
                    except HDF5_ERRORS as error:
                        if was_raised_by_h5py(error):
                            errors.setdefault(scanned.file, damaged(found.label(number), error))
                        elif isinstance(error, OSError | KeyError):
                            errors.setdefault(scanned.file, error)
                        else:
                            raise
                        continue
                    readers = [reader for reader in part.readers if reader.shape[0]]
                    if readers:
                        parts[number] = dataclasses.replace(part, readers=readers)
                        if part.columns and not options.expected_columns:
                            options = dataclasses.replace(options, expected_columns=part.columns)
                    advance(1)
    if errors:
        raise BadFiles(errors)
    return found.only(list(parts)), list(parts.values())


def row_groups_of(found: DatasetList, parts: list[Part]) -> list[RowGroup]:
    """The files that the rows of each reader depend on."""
    return [
        (reader.shape[0], (found.file(number), *reader.files))
        for number, part in enumerate(parts)
        for reader in part.readers
    ]


def join_parts(found: DatasetList, parts: list[Part], request: ArrayRequest) -> Source:
    """One reader for all the parts, with `select` applied."""
    readers = []
    origins = []  # of each reader: its part's number, and its first row in that part
    for number, part in enumerate(parts):
        first_row = 0
        for reader in part.readers:
            readers.append(reader)
            origins.append((number, first_row))
            first_row += reader.shape[0]

    def name(position: int) -> str:
        number, first_row = origins[position]
        if len(parts[number].readers) > 1:
            return f"row {first_row:,} of {found.label(number)}"
        return found.label(number)

    select = request.select
    if select is None:
        return joined(readers, name, ragged=request.ragged, stack=request.stack)
    is_ragged = request.ragged or any(reader.is_ragged for reader in readers)
    if is_ragged or len({reader.shape[1:] for reader in readers}) > 1:
        # Samples that differ in shape may be alike once `select` has cut them.
        readers = [selected(reader, select, name(n)) for n, reader in enumerate(readers)]
        return joined(readers, name, ragged=request.ragged, stack=request.stack)
    whole = joined(readers, name, ragged=request.ragged, stack=request.stack)
    return selected(whole, select, name(0))
