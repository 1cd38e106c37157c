"""The genes along one axis of an AnnData, 10x or loom matrix, matched by name."""

from __future__ import annotations

import collections
import re
from typing import Any

import h5py
import numpy as np

from keras_h5seq.formats.alignment.axes import AxisLabels, order_like, reordered
from keras_h5seq.formats.fields import no_such_field
from keras_h5seq.formats.part import ReadOptions
from keras_h5seq.index.dataset import label_of
from keras_h5seq.index.manifest import ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.index.tree import Tree
from keras_h5seq.io.cache_paths import digest_of
from keras_h5seq.names import decoded, listing
from keras_h5seq.readers.source import Source

# A matrix's key, whose first group is the folder that holds the table of genes too.
_MATRIX = re.compile(r"(.*/|)(?:X|matrix|layers/[^/]+)")


def may_have_genes(key: str) -> bool:
    """Whether a dense dataset of this name could be such a matrix."""
    return bool(_MATRIX.fullmatch(key))


def axis_of(key: str, file: ScannedFile) -> int | None:
    """The axis of a matrix that counts genes; None if the file does not name them."""
    axis: int | None = file.ask(MetadataQuery.of(gene_axis, key))
    return axis


def aligned(source: Source, key: str, file: ScannedFile, options: ReadOptions) -> Source:
    """The genes of `options.fields`, or else those of the first file, along the last axis."""
    label, axis = label_of(key, file.file.path), len(source.shape) - 1
    if options.fields is not None:
        places = _places(options.field_names, file.ask(MetadataQuery.of(gene_names, key)), label)
        return reordered(
            source,
            axis,
            np.array(places) if isinstance(options.fields, list | tuple) else places[0],
        )
    digests = file.ask(MetadataQuery.of(gene_digests, key))
    own = AxisLabels(digests, label, file, MetadataQuery.of(gene_ids, key))
    first = options.alignment.first_labels("genes", own)
    if own.digests == first.digests or options.ragged:
        return source
    if own.digests[1] != first.digests[1]:
        theirs, ours = set(first.values()), set(own.values())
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
    return reordered(source, axis, order)


def _places(wanted: list[Any], tables: list[list[str]], label: str) -> list[int]:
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


def gene_axis(tree: Tree, key: str) -> int | None:
    return _tables(tree, key)[0]


def gene_names(tree: Tree, key: str) -> list[list[str]]:
    """The ids, and then the symbols if the format has both."""
    return [
        [decoded(each) if isinstance(each, bytes) else str(each) for each in table[()].tolist()]
        for table in _tables(tree, key)[1]
    ]


def gene_ids(tree: Tree, key: str) -> list[str]:
    return gene_names(tree, key)[0]


def gene_digests(tree: Tree, key: str) -> list[str]:
    ids = gene_ids(tree, key)
    return [digest_of(ids), digest_of(sorted(ids))]


def _tables(tree: Tree, key: str) -> tuple[int | None, list[Any]]:
    """The axis of the genes, and the datasets that name them."""

    def found(*keys: str) -> list[Any]:
        nodes = (tree.get(each) for each in keys)
        return [
            e
            for e in nodes
            if isinstance(e, h5py.Dataset) and e.ndim == 1 and not (e.is_virtual or e.external)
        ]

    if tenx := found(
        *(f"{key}/{name}" for name in ("features/id", "features/name", "genes", "gene_names"))
    ):
        return 1, tenx
    if not (matrix := _MATRIX.fullmatch(key)):
        return None, []
    folder = matrix[1].removesuffix("layers/")
    if loom := found(f"{folder}row_attrs/Accession", f"{folder}row_attrs/Gene"):
        return 0, loom
    var = tree.get(f"{folder}var")
    if isinstance(var, h5py.Group) and isinstance(name := var.attrs.get("_index"), str | bytes):
        index = f"{folder}var/{name if isinstance(name, str) else decoded(name)}"
        tables = found(index, f"{index}/values")
    else:  # before AnnData 0.7, a record for each gene
        tables = [
            each.fields("index")
            for each in found(f"{folder}var")
            if "index" in (each.dtype.names or ())
        ]
    return (1, tables) if tables else (None, [])
