"""Whether batches fit a model's inputs, outputs and loss. The model is left as it was."""

from __future__ import annotations

import dataclasses
import random
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_h5seq.diagnosis.sample import Sample
from keras_h5seq.rows import Array
from keras_h5seq.sequence import nests

_SCALERS = ("Normalization", "Rescaling", "Embedding", "Lookup", "CategoryEncoding", "Hashing")
_REGRESSIONS = ("mean", "mse", "mae", "mape", "msle", "huber", "logcosh", "poisson")


@dataclasses.dataclass(frozen=True)
class Head:
    """One output of the model, and its loss's name in lower case without underscores."""

    loss: str
    from_logits: bool
    output: Array | None

    @property
    def is_sparse(self) -> bool:
        return self.loss.startswith("sparsecategorical")

    @property
    def is_one_hot(self) -> bool:
        return self.loss.startswith("categorical")

    @property
    def is_binary(self) -> bool:
        return self.loss.startswith("binary") or self.loss == "bce"

    @property
    def is_regression(self) -> bool:
        return self.loss.startswith(_REGRESSIONS)


def scales_its_inputs(model: Any) -> bool:
    """Whether a layer that takes raw values comes before the first that has a kernel."""
    for layer in getattr(model, "layers", []):
        kind = type(layer).__name__
        if kind.endswith(_SCALERS) or scales_its_inputs(layer):
            return True
        if kind.startswith(("Dense", "Conv", "LSTM", "GRU", "SimpleRNN", "Bidirectional")):
            return False
    return False


def examine(model: Any, sample: Sample) -> tuple[dict[str, Head], list[str]]:
    """The head for each array of `y`, and the problems found on the way."""
    x = nests.mapped(lambda leaf: leaf[:8], sample.batch[0])
    problems, outputs = [], None
    try:
        outputs = _predicted(model, x)
    except Exception as error:  # each backend has its own
        shapes = nests.mapped(lambda leaf: str((None, *leaf.shape[1:])), x)
        wanted = ", ".join(str(each.shape) for each in getattr(model, "inputs", None) or [])
        cause = re.sub(r"\x1b\[\d+m|\s+", " ", str(error)).strip()
        problems.append(
            f"`x` has shape {shapes}, which does not fit the model's input"
            f"{f' of {wanted}' if wanted else ''}. Change the Input, or reshape in "
            f"`preprocess`. Keras says: {cause:.300}"
        )

    losses, y = getattr(model, "loss", None), sample.batch[1:2]
    targets = dict(nests.leaves(y[0], "y")) if y else {}
    if losses is None:
        return {}, problems
    if not targets:
        return {}, [*problems, "The model has a loss, but the loader has no targets. Pass `y`."]
    names = getattr(model, "output_names", None) or []
    outputs_by_name = _for_each_target(outputs, names, list(targets))
    if outputs is not None and not outputs_by_name:
        problems.append(
            f"The loader gives the targets {list(targets)}, which do not match the model's outputs "
            f"{names or [name for name, _ in nests.leaves(outputs, 'output')]}. Pass `y` in the "
            "same structure."
        )
    if isinstance(losses, tuple | list | Mapping):
        losses_by_name = _for_each_target(losses, names, list(targets))
    else:
        losses_by_name = dict.fromkeys(targets, losses)
    heads = {
        name: Head(_name_of(loss), getattr(loss, "from_logits", False), outputs_by_name.get(name))
        for name, loss in losses_by_name.items()
        if name in sample.arrays
    }
    for name, head in heads.items():
        problems += _misfits(name, sample.arrays[name], head)
    return heads, problems


def _predicted(model: Any, x: Any) -> Any:
    if model.built:
        return model.predict_on_batch(x)
    # Calling would build it, and making layers draws their seeds from `random`.
    state = random.getstate()
    try:
        try:
            twin = type(model).from_config(model.get_config())
        except (NotImplementedError, TypeError, ValueError):
            return None
        return twin.predict_on_batch(x)
    finally:
        random.setstate(state)


def _for_each_target(nest: Any, output_names: list[str], targets: list[str]) -> dict[str, Any]:
    """Outputs or losses under the names of the targets they go with; empty if they do not pair."""
    found = dict(nests.leaves(nest, "y"))
    if len(found) != len(targets):
        return {}
    if set(found) == set(targets):
        return found
    by_output = [f"y[{name!r}]" for name in output_names]
    values = [found[name] for name in by_output] if set(found) == set(by_output) else found.values()
    if set(by_output) == set(targets):
        return dict(zip(by_output, values, strict=True))
    return dict(zip(targets, values, strict=True))


def _name_of(loss: Any) -> str:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return name.lower().replace("_", "")


def _misfits(name: str, y: Array, head: Head) -> Iterator[str]:
    output = head.output
    if head.is_binary and (y.min() < 0 or y.max() > 1):
        yield (
            f"binary_crossentropy needs targets from 0 to 1, but `{name}` runs from {y.min():g} to "
            f"{y.max():g}. Renumber two classes as 0 and 1; for more, use "
            "sparse_categorical_crossentropy."
        )
    if output is None:
        return
    got, made = y.shape[1:], output.shape[1:]
    shapes = f"`{name}` has rows of shape {got} and the model's output has {made}"
    is_like_for_like = head.is_one_hot or head.is_binary or head.is_regression
    if head.is_sparse:
        if got == made and made[-1:] != (1,):
            yield f"{shapes}: one-hot labels need categorical_crossentropy, not the sparse loss."
        elif not made or got not in (made[:-1], (*made[:-1], 1)):
            yield f"{shapes}, but the sparse loss needs one label for each row of class scores."
        elif y.min() < 0 or y.max() >= made[-1] or (y != np.round(y.astype(float))).any():
            yield (
                f"The model's output has {made[-1]} classes, so labels must be integers from 0 "
                f"to {made[-1] - 1}, but `{name}` runs from {y.min():g} to {y.max():g}. Renumber "
                "them in `preprocess`, or widen the last layer."
            )
    elif head.is_one_hot and got != made and got in (made[:-1], (*made[:-1], 1)):
        yield f"{shapes}: integer labels need sparse_categorical_crossentropy, or one-hot encoding."
    elif head.is_one_hot and made[-1:] == (1,):
        yield f"{shapes}: with one output, use binary_crossentropy and a sigmoid."
    elif is_like_for_like and made not in (got, (*got, 1)) and got != (*made, 1):
        yield f"{shapes}, but the loss needs the same shape. Change the last layer, or `y`."
    needs_probabilities = "crossentropy" in head.loss and not head.from_logits
    if needs_probabilities and (output.min() < 0 or output.max() > 1):
        yield (
            f"The loss for `{name}` needs probabilities, but the model's output runs from "
            f"{output.min():.3g} to {output.max():.3g}. End the model with a softmax or sigmoid, "
            "or build the loss with from_logits=True."
        )
