"""Listing a file's datasets, and what a shuffled read of each would cost."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import warnings
from typing import Any

import h5py
import numpy as np

from keras_h5seq import H5Array
from keras_h5seq.array.h5array import lazy_of
from keras_h5seq.cache.policy import COSTLY
from keras_h5seq.cli.families import Form, folded
from keras_h5seq.formats import netcdf, packing, steps
from keras_h5seq.formats.pandas import describe_frame
from keras_h5seq.formats.sparse import sparse_layout
from keras_h5seq.index.describe import filters_of
from keras_h5seq.index.keys import refuse_keras_model
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.tree import Tree
from keras_h5seq.index.walk import walk
from keras_h5seq.io.cache_paths import digest_of
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.io.remote.file import RemoteFile
from keras_h5seq.opening.pairing import ids_of

_PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|RIFF....WEBP", re.DOTALL)
_LARGEST_SNIFFED = 2**26


@dataclasses.dataclass
class SurveyEntry:
    """A dataset, pandas frame or sparse matrix; or `count` like ones, described by the first.

    Attributes:
        name: A glob if `count` is more than 1.
        family: Equal for entries whose datasets pair up by name.
        shape: None where there is none, or none that can be read.
        is_uniform: Whether all `count` have that shape.
        fields: The numeric columns of a record or a frame.
        decode_ratio: How many times its size one shuffled row takes to decode; 0 if read in place.
        problem: Why it cannot be read.
        kind: What its rows are: numbers, ragged, text, pictures, columns, sparse or references.
        dimensions: The names of its axes, in a netCDF file.
    """

    name: str
    count: int = 1
    family: str = ""
    shape: tuple[int, ...] | None = None
    is_uniform: bool = True
    dtype: str = ""
    is_numeric: bool = False
    chunks: tuple[int, ...] | None = None
    filters: list[str] = dataclasses.field(default_factory=list)
    fields: list[Any] = dataclasses.field(default_factory=list)
    is_packed: bool = False
    is_coordinate: bool = False
    decode_ratio: float | None = None
    problem: str | None = None
    kind: str = ""
    dimensions: list[str] = dataclasses.field(default_factory=list)

    @property
    def is_costly(self) -> bool:
        return (self.decode_ratio or 0) >= COSTLY


@dataclasses.dataclass
class Survey:
    """`members` holds the name and the shape of each dataset behind each entry."""

    file: File
    is_matlab: bool
    datasets: list[SurveyEntry]
    members: list[dict[str, tuple[int, ...] | None]]
    shown: str
    problem: str | None = None

    @property
    def path(self) -> str:
        """As `H5Array` takes it. That of a remote file shows no secrets, but carries them."""
        return self.file.url if isinstance(self.file, RemoteFile) else self.shown


def message_of(error: BaseException) -> str:
    """`str` would put a KeyError's message in quotes."""
    return str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)


def survey(file: File, shown: str) -> Survey:
    """Raises only if the file cannot be opened or walked."""
    found = Survey(file, False, [], [], shown)
    with contextlib.closing(ScannedFile(file, {})) as scanned:
        tree = scanned.tree
        try:
            refuse_keras_model(tree)
        except ValueError as error:
            found.problem = str(error)
        forms = _forms_in(tree)
        for pattern, names in folded(forms).items():
            entry = SurveyEntry(
                pattern, len(names), digest_of([sorted(m.words) for m in ids_of(names)])[:8]
            )
            entry.is_uniform = len({forms[name][1] for name in names}) == 1
            with contextlib.suppress(*HDF5_ERRORS):  # opening it gives the reason in plain words
                _describe(entry, scanned, names[0], forms[names[0]])
            if found.problem is None:
                _try_reading(entry, found, names[0])
            found.datasets.append(entry)
            found.members.append({name: forms[name][1] for name in names})
    found.is_matlab = b"".join(file.pieces(np.array([0]), np.array([6]))) == b"MATLAB"
    return found


def is_picture(row: Any) -> bool:
    return bool(_PICTURE.match(row if isinstance(row, bytes) else np.asarray(row).tobytes()))


def _forms_in(tree: Tree) -> dict[str, Form]:
    """A sparse matrix stands in the place of its parts."""
    names, matrices = walk(tree), dict[str, Form]()
    for group, _, leaf in (name.rpartition("/") for name in names):
        with contextlib.suppress(*HDF5_ERRORS):
            if leaf in ("indptr", "jc") and (layout := sparse_layout(tree, group or "/")):
                matrices[group or "/"] = "sparse", tuple(layout[0])
    forms = {}
    for name in names:
        group, _, leaf = name.rpartition("/")
        if (group or "/") in matrices and leaf in (
            "data",
            "indices",
            "indptr",
            "shape",
            "ir",
            "jc",
        ):
            forms[f"{group}\0"] = matrices[group or "/"]
        else:
            forms[name] = _form_of(tree.open(name))
    # What else lies in a matrix's group, such as 10x's barcodes, is no sample and no label.
    inside = tuple(f"{group}/" for group in matrices)
    return {
        name.rstrip("\0") or "/": form
        for name, form in forms.items()
        if not name.startswith(inside)
    }


def _form_of(identifier: Any) -> Form:
    if not isinstance(identifier, h5py.h5d.DatasetID):
        return "frame" if identifier else "broken", None
    try:
        dtype, shape = identifier.dtype, identifier.shape
    except HDF5_ERRORS:
        return "unknown", identifier.shape
    if any(
        h5py.h5a.exists(identifier, name_id) for name_id in (b"DIMENSION_LIST", b"_Netcdf4Dimid")
    ):
        return "variable", shape
    is_opaque = dtype.kind == "V" and not dtype.names and shape == ()
    if is_opaque or (dtype == np.uint8 and len(shape or ()) == 1):
        return "bytes", shape
    return dtype.name if dtype.kind in "biuf" else dtype.kind, shape


def _describe(entry: SurveyEntry, file: ScannedFile, key: str, form: Form) -> None:
    node = file.tree.get(key)
    if isinstance(node, h5py.Dataset):
        _describe_dataset(entry, node)
    elif form[0] == "sparse":
        _describe_dataset(entry, file.tree.get(f"{key}/data"))
        entry.shape, entry.dtype, entry.kind = form[1], f"sparse {entry.dtype}".strip(), "sparse"
        entry.fields, entry.chunks = [], None
    elif node is not None:
        group = file.group(key)
        frame = describe_frame(group, f"{key!r} in {file.file.path}")
        blocks = [(name, block) for name, block, _ in frame.columns if not block.is_pickled]
        if blocks:
            _describe_dataset(entry, group[blocks[0][1].dataset])
        entry.shape = (frame.num_rows, len(frame.columns))
        entry.dtype = "pandas frame"
        entry.kind = "columns"
        entry.fields = [n for n, b in blocks if b.dtype_from(group[b.dataset].dtype).kind in "biuf"]


def _describe_dataset(entry: SurveyEntry, dataset: h5py.Dataset | None) -> None:
    if dataset is None:
        return
    entry.shape, entry.chunks = dataset.shape, dataset.chunks
    listed = filters_of(dataset.id.get_create_plist())
    names = [re.split(r"[;:,]", each.name)[0] or str(each.number) for each in listed]
    entry.filters = ["gzip" if name == "deflate" else name for name in names]
    entry.filters += ["virtual"] * dataset.is_virtual
    dtype, element = dataset.dtype, h5py.check_vlen_dtype(dataset.dtype)
    if dtype.names:
        entry.dtype, entry.kind = f"record of {len(dtype.names)}", "columns"
        entry.fields = [name for name in dtype.names if dtype[name].base.kind in "biuf"]
    elif h5py.check_string_dtype(dtype):
        entry.dtype, entry.kind = "string", "text"
    elif h5py.check_ref_dtype(dtype):
        entry.dtype = entry.kind = "references"
        if dataset.file[dataset[(0,) * dataset.ndim]].attrs.get("MATLAB_class") == b"char":
            entry.dtype = "MATLAB text"
    elif dataset.attrs.get("MATLAB_class") == b"char":
        entry.dtype = "MATLAB text"
    else:
        entry.dtype = str(dtype) if element is None else f"ragged {element}"
        entry.kind = "numbers" if element is None else "ragged"
    if steps.ATTRIBUTE in dataset.attrs:
        entry.kind, entry.fields = "ragged", []
    entry.is_packed = packing.is_packed(dataset.attrs, dataset.dtype)
    entry.is_coordinate = dataset.is_scale
    if netcdf.is_bare_dimension(dataset.attrs.get("NAME")):
        entry.dtype, entry.kind = "dimension", "dimension"
    if "DIMENSION_LIST" in dataset.attrs:
        scales = [
            dataset.file[each[0]].name if len(each) else ""
            for each in dataset.attrs["DIMENSION_LIST"]
        ]
        entry.dimensions = [str(name).rpartition("/")[2] for name in scales]


def _try_reading(entry: SurveyEntry, found: Survey, key: str) -> None:
    if entry.kind == "dimension":
        return
    is_whole = entry.shape == () or (entry.dtype == "uint8" and len(entry.shape or ()) == 1)
    options: dict[str, Any] = {"unpack": False, "cache": False, "locking": found.file.locking}
    try:
        array = H5Array(
            found.path,
            key,
            fields=entry.fields or None,
            stack=entry.shape == (),
            ragged=entry.kind == "references",
            **options,
        )
        lazy = lazy_of(array)
        stored = lazy.dtype if lazy.element is None else lazy.element
        may_be_picture = stored.kind in "OSV" or (stored.itemsize == 1 and array.ndim <= 2)
        if (
            may_be_picture
            and lazy.cost <= _LARGEST_SNIFFED
            and entry.kind in ("numbers", "ragged", "text")
        ):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that there is no decoded copy
                head = array[: 16 if is_whole else 1]
            entry.kind = (
                "pictures"
                if is_picture(head if is_whole and head.dtype != object else head[0])
                else entry.kind
            )
    except HDF5_ERRORS as error:
        entry.problem = message_of(error)
        return
    is_empty = 0 in array.shape or (entry.kind == "references" and not array.shapes.all(1).any())
    entry.is_numeric = stored.kind in "biufc" and not is_empty and entry.dtype != "MATLAB text"
    # What variable-length rows decode is only their addresses.
    entry.decode_ratio = 0 if array.dtype.hasobject else round(lazy.waste, 1)
