"""What an array's values and axes mean, so that `concatenate` joins only like with like."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

from keras_h5seq.formats.alignment import genes
from keras_h5seq.formats.alignment.axes import Digests, Units, require_same_units
from keras_h5seq.formats.alignment.dimensions import Dimension, stored_dimensions
from keras_h5seq.index.dataset import Dataset, axis_first
from keras_h5seq.index.manifest import Manifest, ScannedFile
from keras_h5seq.index.queries import MetadataQuery
from keras_h5seq.opening.catalog import Catalog
from keras_h5seq.opening.request import ArrayRequest

_GENES = "genes"


@dataclasses.dataclass(frozen=True)
class Meaning:
    """What the files say of an array. Whatever they do not say is left empty.

    Attributes:
        units: Those of the stored values, by the position of their field.
        steps: The operators that have been applied to those values since.
        axes: The last axes of a sample.
    """

    units: Mapping[int, Units] = dataclasses.field(default_factory=dict)
    steps: tuple[object, ...] = ()
    axes: tuple[Dimension, ...] = ()

    def after(self, step: object) -> Meaning:
        return dataclasses.replace(self, steps=(*self.steps, step))

    def without_axes(self) -> Meaning:
        return dataclasses.replace(self, axes=())


def units_by_position(request: ArrayRequest, units: Mapping[Hashable, Units]) -> dict[int, Units]:
    """From the units of each field by its name, or of a plain dataset by None."""
    if not request.has_field_list:
        return dict(enumerate(units.values()))
    if request.select is not None:  # which may have picked among the fields
        return {}
    return {place: units[name] for place, name in enumerate(request.fields) if name in units}


def column_axis(columns: list[Hashable]) -> Dimension:
    return Dimension("", Digests.of(list(map(repr, columns))))


def stored_axes(request: ArrayRequest, catalog: Catalog) -> tuple[Dimension, ...]:
    """The named dimensions or the genes of an array's first dataset, which the others follow."""
    file = catalog.files[catalog.owners[0]]
    with Manifest([file], request.cache) as manifest, manifest.of(file) as scanned:
        return _axes_in(scanned, catalog.keys[0], request)


def _axes_in(file: ScannedFile, key: str, request: ArrayRequest) -> tuple[Dimension, ...]:
    gene_axis = genes.axis_of(key, file)
    if gene_axis is not None:
        if request.fields is not None or request.stack or request.axis % 2 == gene_axis:
            return ()
        return (Dimension(_GENES, Digests(*file.ask(MetadataQuery.of(genes.gene_digests, key)))),)
    (record,) = file.records([key])
    fields = request.fields if request.has_field_list else [request.fields]
    variable = f"{key}/{fields[0]}".lstrip("/")
    if not isinstance(record, Dataset) and file.tree.has_link(variable):
        (record,) = file.records([variable])
    if not isinstance(record, Dataset):
        return ()
    axes = tuple(stored_dimensions(record, file))
    if axes and not request.stack:
        axes = axis_first(axes, request.axis % len(axes))[1:]
    if axes and request.has_field_list:
        axes += (Dimension(""),)
    return axes


def require_alike(meanings: Sequence[Meaning], labels: Sequence[str]) -> Meaning:
    """What some arrays mean together. Raises if their units or their axes disagree."""
    first_units: dict[tuple[int, str], Units] = {}
    for meaning in meanings:
        for position, units in meaning.units.items():
            # Values that went through other operators may have been converted.
            first = first_units.setdefault((position, repr(meaning.steps)), units)
            require_same_units(first, units)
    labelled = [pair for pair in zip(meanings, labels, strict=True) if pair[0].axes]
    for meaning, label in labelled[1:]:
        first_meaning, first_label = labelled[0]
        if fault := _misfit(first_meaning.axes, meaning.axes):
            raise ValueError(
                f"{label} cannot be joined to {first_label} by position, since {fault}. Pass all "
                "the files to one H5Array, which lines them up by name, or make the parts alike "
                "with transpose(), `select` or `fields`."
            )
    return meanings[0]


def _misfit(first: Sequence[Dimension], own: Sequence[Dimension]) -> str | None:
    first_names = {axis.name for axis in first if axis.name}
    first_sets = {axis.digests.as_set for axis in first if axis.digests}
    for theirs, ours in zip(reversed(first), reversed(own), strict=False):
        if ours.name != theirs.name and ours.name in first_names:
            return f"its dimension {ours.name!r:.80} is another axis there"
        if not ours.digests or not theirs.digests or ours.digests == theirs.digests:
            continue
        if ours.digests.as_set == theirs.digests.as_set:
            return f"it has its {ours.name or 'columns'!r:.80} in another order"
        if ours.name == _GENES:
            return "it has other genes"
        if ours.name != theirs.name and ours.digests.as_set in first_sets:
            return f"its dimension {ours.name!r:.80} has the coordinates of another axis there"
    return None
