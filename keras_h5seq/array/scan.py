"""Looking through the files once, to build the one reader that serves an array."""

from __future__ import annotations

import dataclasses
import os
import pickle
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.catalog import Catalog
from keras_h5seq.array.fields import common_dtype
from keras_h5seq.array.keys import match_keys, open_node, refuse_keras_model
from keras_h5seq.array.parts import Part, dataset_part, frame_part
from keras_h5seq.array.request import Request
from keras_h5seq.array.select import selected
from keras_h5seq.storage.cache import Cache, is_costly
from keras_h5seq.storage.composed import join
from keras_h5seq.storage.copies import kept_place, private_place
from keras_h5seq.storage.files import file_of
from keras_h5seq.storage.guard import Guard
from keras_h5seq.storage.opening import HDF5_ERRORS, damaged, open_hdf5
from keras_h5seq.storage.reader import Reader
from keras_h5seq.storage.stored import Address


@dataclasses.dataclass(frozen=True)
class Contents:
    reader: Reader
    catalog: Catalog
    guard: Guard
    cache: Cache | None
    piece_key: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)


@dataclasses.dataclass(frozen=True)
class _Found:
    owner: int
    address: Address
    is_matched: bool
    part: Part

    @property
    def label(self) -> str:
        return self.address.label


def scan(request: Request) -> Contents:
    with notify.progress("Scanning files", len(request.paths) * 1000) as advance:
        found = list(_find_all(request, advance))
    if not found:
        wanted = f"{request.keys[0]!r} in " if request.keys else ""
        raise ValueError(f"{wanted}{request.place} has no rows. Check that the data was written.")
    if packed := next((each for each in found if each.part.is_packed), None):
        notify.warn(
            f"{packed.label} is packed (it has scale_factor, add_offset or _Unsigned), and is read "
            "as stored. Pass H5Array(..., unpack=True) for the real values, or unpack=False to "
            "keep the stored ones without this warning."
        )

    readers = [each.part.reader for each in found]
    catalog = Catalog(
        paths=request.paths,
        keys=[each.address.key for each in found],
        owners=np.array([each.owner for each in found], dtype=np.int64),
        bounds=np.cumsum([0, *(reader.shape[0] for reader in readers)], dtype=np.int64),
        is_matched=(request.is_matched or len(request.paths) == 1)
        and (found[0].is_matched or len(request.keys or ()) <= 1),
    )
    reader = join(readers, _joint_dtype(found, request))
    if request.select is not None:
        reader = selected(reader, request.select, catalog.label)
    guard = Guard((count, (e.address.file, *files)) for e in found for count, files in e.part.zones)
    for file in guard.files:
        file.close()
    return Contents(reader, catalog, guard, _cache_for(reader, request, catalog, guard))


def _find_all(request: Request, advance: Callable[[int], None]) -> Iterator[_Found]:
    """The parts that have rows. `advance` counts a thousand for each file."""
    columns = None
    for owner, path in enumerate(request.paths):
        with open_hdf5(path, request.locking) as root:
            file = file_of(root, request.locking)
            keys: list[str] = []
            key, is_matched = "/", False
            try:
                # pandas writes nothing at all for an empty table.
                if len(root) or len(request.paths) == 1:
                    refuse_keras_model(root, path)
                    keys, is_matched = match_keys(root, path, request.keys)
                for number, key in enumerate(keys):
                    node, address = open_node(root, path, key), Address(file, key)
                    if isinstance(node, h5py.Dataset):
                        part = dataset_part(node, address, request)
                    else:
                        part = frame_part(node, address, request, columns)
                    if part:
                        columns = columns or part.columns
                        yield _Found(owner, address, is_matched, part)
                    advance((number + 1) * 1000 // len(keys) - number * 1000 // len(keys))
            except HDF5_ERRORS as error:
                if _was_raised_by_h5py(error):
                    raise damaged(f"{key!r} in {path}", error) from error
                raise


def _was_raised_by_h5py(error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return bool(trace and trace.tb_frame.f_globals.get("__name__", "").startswith("h5py"))


def _joint_dtype(found: list[_Found], request: Request) -> np.dtype[Any]:
    first = found[0]
    dtype = first.part.reader.dtype
    for other in found:
        shapes = first.part.reader.shape[1:], other.part.reader.shape[1:]
        if shapes[0] != shapes[1]:
            remedy = (
                "If each holds several samples, leave out stack=True; otherwise pad them alike."
                if request.stack
                else "Leave out the odd one, or if samples lie along another axis, pass "
                "H5Array(..., axis=-1)."
            )
            raise ValueError(
                f"All samples must have the same shape, but those of {first.label} have "
                f"{shapes[0]} and those of {other.label} have {shapes[1]}. {remedy}"
            )
        joint = common_dtype([dtype, other.part.reader.dtype])
        if joint is None:
            raise TypeError(
                f"Datasets that are joined must have types that mix, but {first.label} holds "
                f"{dtype} and {other.label} holds {other.part.reader.dtype}. Leave out the odd "
                "one, or pick the columns they share with `fields`."
            )
        dtype = joint
    return dtype


def _cache_for(reader: Reader, request: Request, catalog: Catalog, guard: Guard) -> Cache | None:
    if not is_costly(reader):
        return None
    place = None
    if request.cache == "auto":
        place = private_place()
    elif request.cache:
        # Pickled because the repr of a long index array leaves out its middle.
        select = pickle.dumps(request.select, protocol=4)
        options = request.stack, request.axis, select, request.fields, bool(request.unpack)
        # The change time also catches a rewrite that kept the size and the modification time.
        versions = [(file.path, file.stamp, os.stat(file.path).st_ctime_ns) for file in guard.files]
        what = ascii((request.paths, catalog.keys, options))
        place = kept_place(request.cache, what, ascii(versions))
    key = request.keys[0] if request.keys else catalog.keys[0]
    return Cache(reader, place, catalog.label, request.repack_command(key))
