"""Finding the `Embedding` layers that get a model's inputs as they are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_h5seq.sequence import nests

# These layers make ids of other values.
_NUMBERING_LAYERS = ("Lookup", "Hashing", "Discretization", "TextVectorization")


def embeddings_by_input(model: keras.Model, names: list[str]) -> Iterator[tuple[str, Any]]:
    """The name of each input that is sure to go into an `Embedding`, with that layer."""
    if isinstance(model, keras.Sequential):
        first = next((layer for layer in model.layers if not _passes_ids_on(layer)), None)
        if isinstance(first, keras.Model):
            yield from embeddings_by_input(first, names)
        elif isinstance(first, keras.layers.Embedding):
            yield names[0], first
    elif getattr(model, "inputs", None):
        yield from _in_graph(model, names)
    elif len(names) == 1:
        # A subclass's `call` cannot be seen into, so this goes by its layers alone.
        layers = list(_layers_in(model))
        embeddings = [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
        makes_ids = any(type(layer).__name__.endswith(_NUMBERING_LAYERS) for layer in layers)
        if embeddings and embeddings[0] is layers[0] and not makes_ids:
            yield names[0], max(embeddings, key=lambda layer: layer.input_dim)


def _in_graph(model: keras.Model, names: list[str]) -> Iterator[tuple[str, Any]]:
    tensors = dict(nests.leaves(model.input, "x"))
    if tensors.keys() != set(names):
        tensors = {f"x[{tensor.name!r}]": tensor for tensor in model.inputs}
    if tensors.keys() != set(names):
        tensors = dict(zip(names, model.inputs, strict=False))
    name_of_tensor = {id(tensor): name for name, tensor in tensors.items()}
    for layer in model.layers:
        with contextlib.suppress(AttributeError, KeyError):  # it takes none of the inputs
            name = name_of_tensor[id(layer.input)]
            if isinstance(layer, keras.layers.Embedding):
                yield name, layer
            elif _passes_ids_on(layer):
                name_of_tensor[id(layer.output)] = name


def _passes_ids_on(layer: Any) -> bool:
    kinds = (keras.layers.InputLayer, keras.layers.Flatten, keras.layers.Reshape)
    return isinstance(layer, kinds)


def _layers_in(model: Any) -> Iterator[Any]:
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from _layers_in(layer)
        else:
            yield layer
