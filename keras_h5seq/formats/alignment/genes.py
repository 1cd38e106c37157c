"""The genes along one axis of an AnnData, 10x or loom matrix, matched by name."""

from __future__ import annotations

import collections
import re
from typing import Any

import h5py
import numpy as np

from keras_h5seq.formats.alignment.axes import Alignment, AxisLabels, Digests, order_like, reordered
from keras_h5seq.formats.fields import no_such_field
from keras_h5seq.index.attributes import text_of
from keras_h5seq.index.dataset import label_of
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.tree import Tree, is_own_dataset
from keras_h5seq.names import as_text, listing
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array

# A matrix's key, whose first group is what the key of the table of genes starts with too.
_MATRIX = re.compile(r"(.*/|raw\.|)(?:X|matrix|layers/[^/]+)")
_TENX_TABLES = ("features/id", "features/name", "genes", "gene_names")
_LOOM_TABLES = ("Accession", "var_names", "Gene")


def may_have_genes(key: str) -> bool:
    """Whether a dense dataset of this name could be such a matrix."""
    return bool(_MATRIX.fullmatch(key))


def axis_of(key: str, file: ScannedFile) -> int | None:
    """The axis of a matrix that counts genes; None if the file does not name them."""
    axis: int | None = file.ask(MetadataQuery.of(gene_axis, key))
    return axis


def picked(source: Source, key: str, file: ScannedFile, fields: Any) -> Source:
    """The gene that `fields` names, or the list of genes, along the last axis of `source`."""
    label = label_of(key, file.file.path)
    tables = file.ask(MetadataQuery.of(gene_names, key))
    axis = len(source.shape) - 1
    if isinstance(fields, list | tuple):
        return reordered(source, axis, np.array(_places(list(fields), tables, label)))
    (place,) = _places([fields], tables, label)
    return reordered(source, axis, place)


def aligned(
    source: Source, key: str, file: ScannedFile, alignment: Alignment, is_ragged: bool
) -> Source:
    """`source`, with the genes along its last axis in the order that the first matrix has."""
    label = label_of(key, file.file.path)
    digests = Digests(*file.ask(MetadataQuery.of(gene_digests, key)))
    own = AxisLabels(digests, label, file, MetadataQuery.of(gene_ids, key))
    first = alignment.first_labels("genes", own)
    if own.digests == first.digests or is_ragged:
        return source
    if own.digests.as_set != first.digests.as_set:
        theirs = set(first.values())
        ours = set(own.values())
        raise ValueError(
            f"Matrices that are joined must have the same genes, but {label} lacks "
            f"{listing(sorted(theirs - ours)) or 'none'} of those in {first.owner}, and adds "
            f"{listing(sorted(ours - theirs)) or 'none'}. Name the genes to read with `fields`."
        )
    if (order := order_like(first, own)) is None:
        raise ValueError(
            f"{label} has its genes in another order than {first.owner}, and some names come "
            "twice, so they cannot be matched. Make the names unique, or name the genes with "
            "`fields`."
        )
    return reordered(source, len(source.shape) - 1, order)


def _places(wanted: list[Any], tables: list[list[str]], label: str) -> list[int]:
    """The position of each wanted gene, which any of the tables of names may know it by."""
    places = collections.defaultdict(set)
    for names in tables:
        for place, name in enumerate(names):
            places[name].add(place)
    for name in wanted:
        if name not in places:
            raise no_such_field(name, tables[-1], label)
        if len(places[name]) > 1:
            raise ValueError(
                f"{label} has {len(places[name])} genes called {name!r}. Pick it by its id."
            )
    return [min(places[name]) for name in wanted]


# Metadata queries


def gene_axis(tree: Tree, key: str) -> int | None:
    axis, _ = _tables(tree, key)
    return axis


def gene_names(tree: Tree, key: str) -> list[list[str]]:
    """The ids, and then the symbols if the format has both."""
    _, tables = _tables(tree, key)
    return [[str(as_text(name)) for name in table.tolist()] for table in tables]


def gene_ids(tree: Tree, key: str) -> list[str]:
    return gene_names(tree, key)[0]


def gene_digests(tree: Tree, key: str) -> Digests:
    return Digests.of(gene_ids(tree, key))


def _tables(tree: Tree, key: str) -> tuple[int | None, list[Array]]:
    """The axis of the genes, and each list of their names."""
    if tenx := _vectors(tree, [f"{key}/{name}" for name in _TENX_TABLES]):
        return 1, [table[()] for table in tenx]
    matrix = _MATRIX.fullmatch(key)
    if not matrix:
        return None, []
    folder = matrix[1].removesuffix("layers/")
    if loom := _loom_names(tree, f"{folder}row_attrs"):
        return 0, loom
    if anndata := _anndata_index(tree, f"{folder}var"):
        return 1, anndata
    return None, []


def _loom_names(tree: Tree, key: str) -> list[Array]:
    """The usual lists of names in loom's group at `key`, or else any that tell genes apart."""
    if usual := _vectors(tree, [f"{key}/{name}" for name in _LOOM_TABLES]):
        return [table[()] for table in usual]
    group = tree.get(key)
    if not isinstance(group, h5py.Group):
        return []
    others = _vectors(tree, [f"{key}/{link.name}" for link in tree.links(group.id, key)])
    texts = [table[()] for table in others if table.dtype.kind in "OS"]
    return [names for names in texts if len(np.unique(names)) == len(names)]


def _anndata_index(tree: Tree, key: str) -> list[Array]:
    """The index of AnnData's table at `key`, in a list; or nothing."""
    table = tree.get(key)
    if not isinstance(table, h5py.Group):  # before AnnData 0.7, it had a record for each gene
        for records in _vectors(tree, [key]):
            if fields := records.dtype.names:
                name = "index" if "index" in fields else fields[0]
                if records.dtype[name].kind in "OS":
                    return [records.fields(name)[()]]
        return []
    name = text_of(table, "_index")
    if not name:
        return []
    index = f"{key}/{name}"
    stored = _vectors(tree, [index, f"{index}/values", f"{index}/codes"])
    categories = _vectors(
        tree, [f"{index}/categories", f"{index}/categories/values", f"{key}/__categories/{name}"]
    )
    if stored and categories:
        return [categories[0][()].take(stored[0][()], mode="wrap")]
    return [names[()] for names in stored]


def _vectors(tree: Tree, keys: list[str]) -> list[h5py.Dataset]:
    """The datasets with one axis among the objects at these keys."""
    return [node for node in map(tree.get, keys) if is_own_dataset(node) and node.ndim == 1]
