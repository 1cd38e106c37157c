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
from keras_h5seq.formats import netcdf, steps
from keras_h5seq.formats.pandas import describe_frame
from keras_h5seq.formats.sparse import sparse_layout
from keras_h5seq.index.dataset import Filter
from keras_h5seq.index.describe import filters_of
from keras_h5seq.index.keys import refuse_keras_model
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.tree import ObjectID, Tree
from keras_h5seq.index.walk import walk
from keras_h5seq.io.cache_paths import digest_of
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import HDF5_ERRORS
from keras_h5seq.opening.pairing import ids_of

_PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|RIFF....WEBP", re.DOTALL)
# The first row is looked at for a picture only if that decodes no more than this.
_LARGEST_SNIFFED = 2**26
_SPARSE_PARTS = ("data", "indices", "indptr", "shape", "ir", "jc")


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
    """One file. `members` holds the name and the shape of each dataset behind each entry."""

    file: File
    is_matlab: bool
    datasets: list[SurveyEntry]
    members: list[dict[str, tuple[int, ...] | None]]
    shown: str
    problem: str | None = None

    @property
    def path(self) -> str:
        """The file as `H5Array` takes it. A remote file's shows no secrets, but carries them."""
        return self.file.url or self.shown


def message_of(error: BaseException) -> str:
    """An error's message, without the quotes that `str` gives a `KeyError`."""
    if isinstance(error, KeyError) and error.args:
        return str(error.args[0])
    return str(error)


def survey_of(file: File, shown: str) -> Survey:
    """Describe a file under the name `shown`. Raises only if it cannot be opened or walked."""
    survey = Survey(file, is_matlab=False, datasets=[], members=[], shown=shown)
    with contextlib.closing(ScannedFile(file, {})) as scanned:
        try:
            refuse_keras_model(scanned.tree)
        except ValueError as error:
            survey.problem = str(error)
        forms = _forms_in(scanned.tree)
        for pattern, names in folded(forms).items():
            shapes = {name: forms[name].shape for name in names}
            family = digest_of([sorted(name_id.words) for name_id in ids_of(names)])[:8]
            entry = SurveyEntry(pattern, len(names), family)
            entry.is_uniform = len(set(shapes.values())) == 1
            with contextlib.suppress(*HDF5_ERRORS):  # reading it gives the reason in plain words
                _describe(entry, scanned, names[0], forms[names[0]])
            if survey.problem is None and entry.kind != "dimension":
                _try_reading(entry, survey, names[0])
            survey.datasets.append(entry)
            survey.members.append(shapes)
    (head,) = file.pieces(np.array([0]), np.array([len(b"MATLAB")]))
    survey.is_matlab = head == b"MATLAB"
    return survey


def is_picture(row: Any) -> bool:
    """Whether a row starts as a JPEG, PNG or WebP file does."""
    if not isinstance(row, bytes):
        row = np.asarray(row).tobytes()
    return bool(_PICTURE.match(row))


def _forms_in(tree: Tree) -> dict[str, Form]:
    """The form of each dataset and frame. A sparse matrix stands in the place of its parts."""
    names = walk(tree)
    matrices = {}
    for name in names:
        group, leaf = _group_and_leaf(name)
        with contextlib.suppress(*HDF5_ERRORS):
            if leaf in ("indptr", "jc") and (layout := sparse_layout(tree, group)):
                matrices[group] = Form("sparse", tuple(layout.shape))
    # What else lies in a matrix's group, such as 10x's barcodes, is no sample and no label.
    inside_matrices = tuple(f"{group}/" for group in matrices)
    forms = {}
    for name in names:
        group, leaf = _group_and_leaf(name)
        if group in matrices and leaf in _SPARSE_PARTS:
            if not group.startswith(inside_matrices):
                forms[group] = matrices[group]
        elif not name.startswith(inside_matrices):
            forms[name] = _form_of(tree.open(name))
    return forms


def _group_and_leaf(name: str) -> tuple[str, str]:
    group, _, leaf = name.rpartition("/")
    return group or "/", leaf


def _form_of(identifier: ObjectID) -> Form:
    if identifier is None:
        return Form("broken", None)
    if not isinstance(identifier, h5py.h5d.DatasetID):
        return Form("frame", None)
    shape = identifier.shape
    try:
        dtype = identifier.dtype
    except HDF5_ERRORS:
        return Form("unknown", shape)
    if any(h5py.h5a.exists(identifier, mark) for mark in (b"DIMENSION_LIST", b"_Netcdf4Dimid")):
        return Form("variable", shape)
    is_opaque = dtype.kind == "V" and not dtype.names and shape == ()
    if is_opaque or (dtype == np.uint8 and len(shape or ()) == 1):
        return Form("bytes", shape)
    if dtype.kind in "biuf":
        return Form(dtype.name, shape)
    return Form(dtype.kind, shape)


def _describe(entry: SurveyEntry, file: ScannedFile, key: str, form: Form) -> None:
    """Fill in what the metadata of the object at `key` says."""
    node = file.tree.get(key)
    if isinstance(node, h5py.Dataset):
        _describe_dataset(entry, node)
    elif form.kind == "sparse":
        data = file.tree.get(f"{key}/data")
        if data is not None:
            _describe_dataset(entry, data)
        entry.shape = form.shape
        entry.dtype = f"sparse {entry.dtype}".strip()
        entry.kind = "sparse"
        entry.fields = []
        entry.chunks = None
    elif node is not None:
        _describe_frame(entry, file.group(key), f"{key!r} in {file.file.path}")


def _describe_frame(entry: SurveyEntry, group: h5py.Group, label: str) -> None:
    frame = describe_frame(group, label)
    readable = [column for column in frame.columns if not column.block.is_pickled]
    if readable:
        _describe_dataset(entry, group[readable[0].block.dataset])
    entry.shape = (frame.num_rows, len(frame.columns))
    entry.dtype = "pandas frame"
    entry.kind = "columns"
    entry.fields = [
        name
        for name, block, _ in readable
        if block.dtype_from(group[block.dataset].dtype).kind in "biuf"
    ]


def _describe_dataset(entry: SurveyEntry, dataset: h5py.Dataset) -> None:
    entry.shape = dataset.shape
    entry.chunks = dataset.chunks
    entry.filters = list(map(_filter_name, filters_of(dataset.id.get_create_plist())))
    if dataset.is_virtual:
        entry.filters.append("virtual")
    _describe_type(entry, dataset)
    if steps.ATTRIBUTE in dataset.attrs:
        entry.kind = "ragged"
        entry.fields = []
    entry.is_coordinate = dataset.is_scale
    if netcdf.is_bare_dimension(dataset.attrs.get("NAME")):
        entry.dtype = entry.kind = "dimension"
    paths = [
        str(dataset.file[references[0]].name) if len(references) else ""
        for references in dataset.attrs.get("DIMENSION_LIST", ())
    ]
    entry.dimensions = [path.rpartition("/")[2] for path in paths]


def _filter_name(step: Filter) -> str:
    name = re.split(r"[;:,]", step.name)[0]
    if name == "deflate":
        return "gzip"
    return name or str(step.number)


def _describe_type(entry: SurveyEntry, dataset: h5py.Dataset) -> None:
    dtype = dataset.dtype
    element = h5py.check_vlen_dtype(dtype)
    if dtype.names:
        entry.kind = "columns"
        entry.dtype = f"record of {len(dtype.names)}"
        entry.fields = [name for name in dtype.names if dtype[name].base.kind in "biuf"]
    elif h5py.check_string_dtype(dtype):
        entry.kind = "text"
        entry.dtype = "string"
    elif h5py.check_ref_dtype(dtype):
        entry.dtype = entry.kind = "references"
        first_target = dataset.file[dataset[(0,) * dataset.ndim]]
        if first_target.attrs.get("MATLAB_class") == b"char":
            entry.dtype = "MATLAB text"
    elif dataset.attrs.get("MATLAB_class") == b"char":
        entry.dtype = "MATLAB text"
    elif element is not None:
        entry.kind = "ragged"
        entry.dtype = f"ragged {element}"
    else:
        entry.kind = "numbers"
        entry.dtype = str(dtype)


def _try_reading(entry: SurveyEntry, survey: Survey, key: str) -> None:
    """Fill in what only opening the object as an array shows, or else why that fails."""
    try:
        array = H5Array(
            survey.path,
            key,
            fields=entry.fields or None,
            stack=entry.shape == (),
            ragged=entry.kind == "references",
            unpack=False,
            cache=False,
            locking=survey.file.locking,
        )
        if entry.kind in ("numbers", "ragged", "text") and _holds_pictures(array, entry):
            entry.kind = "pictures"
    except HDF5_ERRORS as error:
        entry.problem = message_of(error)
        return
    lazy = lazy_of(array)
    is_empty = 0 in array.shape
    if entry.kind == "references":
        is_empty = is_empty or not array.shapes.all(axis=1).any()
    holds_numbers = lazy.value_dtype.kind in "biufc" and entry.dtype != "MATLAB text"
    entry.is_numeric = holds_numbers and not is_empty
    # What variable-length rows decode is only their addresses.
    entry.decode_ratio = 0 if array.dtype.hasobject else round(lazy.waste, 1)


def _holds_pictures(array: H5Array, entry: SurveyEntry) -> bool:
    """Whether the first row is an encoded picture, or the whole dataset is one."""
    lazy = lazy_of(array)
    dtype = lazy.value_dtype
    holds_bytes = dtype.kind in "OSV" or (dtype.itemsize == 1 and array.ndim <= 2)
    if not holds_bytes or lazy.cost > _LARGEST_SNIFFED:
        return False
    is_one_sample = entry.shape == () or (entry.dtype == "uint8" and len(entry.shape or ()) == 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no decoded copy
        if is_one_sample and not array.dtype.hasobject:
            return is_picture(array[:16])
        return is_picture(array[0])
