"""Finding, in a manifest, the datasets and groups that an array's keys stand for."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import numpy as np

from keras_h5seq import names
from keras_h5seq.index.dataset import Dataset, Group, label_of
from keras_h5seq.index.descriptions import Location, is_self_contained, record_of
from keras_h5seq.index.listing import Listing, list_objects
from keras_h5seq.index.manifest import Manifest, ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.io.file import File
from keras_h5seq.opening.bad_files import BadFiles
from keras_h5seq.opening.request import ArrayRequest
from keras_h5seq.rows import Rows


@dataclasses.dataclass(frozen=True)
class DatasetList:
    """The objects that an array's keys stand for: `keys[n]` in `files[owners[n]]`.

    Attributes:
        is_matched: Whether globs chose all of them.
    """

    files: list[File]
    owners: Rows
    keys: list[str]
    forms: list[str]
    locations: list[Location]
    is_matched: bool

    def file(self, number: int) -> File:
        return self.files[int(self.owners[number])]

    def record(self, number: int) -> Dataset | Group:
        key = self.keys[number]
        return record_of(self.file(number), key, self.forms[number], self.locations[number])

    def label(self, number: int) -> str:
        return label_of(self.keys[number], self.file(number).path)

    def only(self, numbers: list[int]) -> DatasetList:
        return dataclasses.replace(
            self,
            owners=self.owners[numbers],
            keys=[self.keys[number] for number in numbers],
            forms=[self.forms[number] for number in numbers],
            locations=[self.locations[number] for number in numbers],
        )


def queries_for(request: ArrayRequest) -> list[MetadataQuery]:
    """What the scan must find out about each file."""
    if request.keys is not None:
        return [MetadataQuery.of(list_objects, key) for key in request.keys]
    fields = request.fields if request.has_field_list else [request.fields]
    return [
        MetadataQuery.of(list_objects, None, [name for name in fields if isinstance(name, str)])
    ]


def find_datasets(request: ArrayRequest, manifest: Manifest) -> DatasetList:
    """The objects of all files, file by file. Raises `BadFiles` if some files lack theirs."""
    queries = queries_for(request)
    keys: list[str] = []
    forms: list[str] = []
    locations: list[Location] = []
    counts = []
    is_matched = True
    errors: dict[File, Exception] = {}
    for file in manifest.files:
        count_before = len(keys)
        try:
            for query in queries:
                if query.text not in manifest.answers[file]:
                    with manifest.of(file) as scanned:
                        _ask_all(scanned, queries)
                listing: Listing = manifest.answers[file][query.text]
                if not listing.keys and (request.stack or len(manifest.files) == 1):
                    raise _holds_nothing(file, request)
                if listing.keys and not listing.is_matched:
                    is_matched = False
                keys += listing.keys
                forms += listing.forms
                locations += listing.locations
        except (OSError, KeyError) as error:
            errors[file] = error
        counts.append(len(keys) - count_before)
    if errors:
        raise BadFiles(errors)
    owners = np.repeat(np.arange(len(counts)), counts)
    found = DatasetList(manifest.files, owners, keys, forms, locations, is_matched)
    if len(keys) > 1 and not request.stack and not all(map(is_self_contained, locations)):
        records = map(found.record, range(len(keys)))
        datasets = [record for record in records if isinstance(record, Dataset)]
        require_no_index_beside_sources(datasets)
    return found


def require_no_index_beside_sources(datasets: list[Dataset]) -> None:
    """Raise if a virtual dataset or an external link leads to another of these datasets."""
    by_storage = {_storage_of(dataset): dataset for dataset in datasets if not _is_link(dataset)}
    for dataset in datasets:
        targets = _sources_of(dataset)
        if _is_link(dataset):
            targets.append(dataset)
        for target in targets:
            if twin := by_storage.get(_storage_of(target)):
                raise ValueError(
                    f"{dataset.label} is only an index of other datasets, and {twin.label} is one "
                    "of those, so its rows would come twice. Pass the index alone, or its sources "
                    "alone."
                )


def _is_link(dataset: Dataset) -> bool:
    holder, _ = dataset.origin.location()
    return dataset.file.key != holder.key


def _sources_of(dataset: Dataset) -> list[Dataset]:
    """The datasets that a virtual dataset maps, at any depth."""
    mapped = [source.dataset for source in dataset.sources]
    return mapped + [inner for source in mapped for inner in _sources_of(source)]


def _storage_of(dataset: Dataset) -> Hashable:
    """Equal for all the names of one dataset, in whichever file."""
    place: object = dataset.offset
    if dataset.index is not None and len(dataset.index.offsets):
        place = int(dataset.index.offsets[0])
    return dataset.file.identity, place or dataset.key.strip("/")


def _holds_nothing(file: File, request: ArrayRequest) -> Exception:
    rest = "it holds no datasets at all. Write it again, or leave it out."
    if request.keys:
        return KeyError(f"{file.path} has no dataset {request.keys[0]!r}: {rest}")
    return ValueError(f"{file.path} has no dataset: {rest}")


def _ask_all(file: ScannedFile, queries: list[MetadataQuery]) -> None:
    """Run the queries on one file. Where a key of a list is missing, say how many are."""
    try:
        for query in queries:
            file.ask(query)
    except KeyError as error:
        keys = [query.arguments[0] or "/" for query in queries]
        absent = [
            key
            for key in keys
            if not names.is_pattern(key) and not file.tree.has_link(key.strip("/") or "/")
        ]
        if len(keys) == 1 or not absent:
            raise
        verb = "is" if len(absent) == 1 else "are"
        raise KeyError(
            f"{len(absent):,} of the {len(keys):,} keys {verb} missing: {names.listing(absent)}. "
            f"{error.args[0]}"
        ) from None
