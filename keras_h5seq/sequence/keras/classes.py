"""Refusing numbers from `encode` that mean other classes than a model was trained on."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from keras_h5seq.array.lazy import Lazy
from keras_h5seq.sequence.sources import Sources


class _Encoding(NamedTuple):
    classes: list[Any]
    label: str


# By the name of a source, such as `y`: the classes of each encoded array beneath it.
Encodings = dict[tuple[str, int], _Encoding]

_trained_on: weakref.WeakKeyDictionary[keras.Model, Encodings] = weakref.WeakKeyDictionary()


def require_trained_classes(model: keras.Model, sources: Sources, kind: str) -> None:
    """Raise if the sources number classes otherwise than those on which `model` was trained."""
    encodings = _encodings_in(sources)
    if kind == "predict":  # which ignores the targets
        encodings = {key: found for key, found in encodings.items() if key[0].startswith("x")}
    _require_agreement(_trained_on.get(model, {}), encodings)


def require_same_classes(training: Sources, validation: Sources) -> None:
    _require_agreement(_encodings_in(training), _encodings_in(validation))


def note_trained_classes(model: keras.Model, sources: Sources) -> None:
    known = _trained_on.setdefault(model, {})
    for key, encoding in _encodings_in(sources).items():
        if key not in known or len(encoding.classes) > len(known[key].classes):
            known[key] = encoding


def _require_agreement(trained: Encodings, given: Encodings) -> None:
    for key in trained.keys() & given.keys():
        # One list may go on where the other ends: no number has two meanings then.
        pairs = zip(trained[key].classes, given[key].classes, strict=False)
        for number, (learnt, meant) in enumerate(pairs):
            if learnt != meant:
                raise ValueError(
                    f"In `{key[0]}`, {given[key].label}, the number {number} stands for "
                    f"{meant!r:.80}. But the model is trained on {trained[key].label}, where it "
                    f"stands for {learnt!r:.80}. Call encode(classes) with the `classes` of the "
                    "training labels."
                )


def _encodings_in(sources: Sources) -> Encodings:
    encodings = {}
    for name, source in sources.named:
        if isinstance(source, Lazy):
            for number, encoding in enumerate(_encodings_beneath(source)):
                encodings[name, number] = encoding
    return encodings


def _encodings_beneath(array: Lazy) -> Iterator[_Encoding]:
    if array.classes is not None:
        yield _Encoding(array.classes.tolist(), array.label)
        return
    for source in dict.fromkeys(array.inputs):
        if isinstance(source, Lazy):
            yield from _encodings_beneath(source)
