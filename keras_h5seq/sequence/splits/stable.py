"""Splits in which a group's side follows from its value alone, whatever other rows there are."""

from __future__ import annotations

import hashlib
import os
from typing import Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.names import as_text, encoded
from keras_h5seq.rows import Array, Rows
from keras_h5seq.sequence.sources import Sources


def scores_of(sources: Sources, groups: Any, rows: Rows, seed: int) -> Array:
    """For each row, a number from 0 up to 1 that is a hash of its group and of the seed.

    Users' validation sets depend on these numbers, so they never change.
    """
    if isinstance(groups, str):
        catalog, numbers = sources.origins(rows, "groups", groups)
        names = [os.path.basename(file.path.partition("::")[0]) for file in catalog.files]
        if groups == "dataset":
            pairs = zip(catalog.owners.tolist(), catalog.keys, strict=True)
            names = [f"{names[owner]}:/{key.lstrip('/')}" for owner, key in pairs]
    else:
        values = arguments.one_per_row("groups", groups, len(rows))
        numbers = arguments.codes_of("groups", values, len(rows))
        firsts = np.full(numbers.max() + 1, len(rows))
        np.minimum.at(firsts, numbers, np.arange(len(rows)))
        names = _spell(values[firsts])
    scores: Array = np.array([_score(name, seed) for name in names])[numbers]
    return scores


def _spell(values: Array) -> list[str]:
    """The values as text that does not depend on their type: 7, 7.0, "7" and b"7" are alike."""
    if values.dtype.kind in "Mm":
        values = values.astype(f"{values.dtype.kind}8[ns]").astype(np.int64)
    plain = map(as_text, values.tolist())
    return [
        str(int(each) if isinstance(each, float) and each.is_integer() else each) for each in plain
    ]


def _score(name: str, seed: int) -> float:
    digest = hashlib.blake2b(encoded(f"{seed}:{name}"), digest_size=6).digest()
    return int.from_bytes(digest, "big") / 2**48
