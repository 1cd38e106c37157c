"""Whether batches fit a model's inputs, outputs and loss. The model is left as it was."""

from __future__ import annotations

import dataclasses
import itertools
import random
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_h5seq.diagnosis import row_tests
from keras_h5seq.diagnosis.row_tests import RowTest
from keras_h5seq.diagnosis.sample import Sample
from keras_h5seq.rows import Array
from keras_h5seq.sequence import nests

_SCALERS = ("Normalization", "Rescaling", "Embedding", "Lookup", "CategoryEncoding", "Hashing")
_REGRESSIONS = ("mean", "mse", "mae", "mape", "msle", "huber", "logcosh", "poisson")
_ROWS_TRIED = 8


@dataclasses.dataclass(frozen=True)
class Head:
    """One output of the model, and its loss's name in lower case without underscores."""

    loss: str
    from_logits: bool
    ignored_class: int | None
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


def scales_its_inputs(model: keras.Model) -> bool:
    """Whether a layer that takes raw values comes before the first that has a kernel."""
    for layer in getattr(model, "layers", []):
        kind = type(layer).__name__
        if kind.endswith(_SCALERS) or scales_its_inputs(layer):
            return True
        if kind.startswith(("Dense", "Conv", "LSTM", "GRU", "SimpleRNN", "Bidirectional")):
            return False
    return False


def examine(
    model: keras.Model, sample: Sample, id_counts: Mapping[str, int]
) -> tuple[dict[str, Head], list[str]]:
    """The head for each array of `y`, and the problems found on the way.

    `id_counts` has the inputs that are embedded. Their ids are kept in range, so the model runs.
    """
    x = _with_ids_in_range(sample.batch[0], id_counts)
    if not sample.joined_samples:
        x = nests.mapped(lambda leaf: leaf[:_ROWS_TRIED], x)
    problems = []
    outputs = None
    try:
        outputs = _predict(model, x)
    except Exception as error:  # each backend has its own
        problems.append(_input_misfit(model, x, error))

    losses = getattr(model, "loss", None)
    if losses is None:
        return {}, problems
    targets = [name for name, _ in nests.batch_leaves(sample.batch) if name.startswith("y")]
    if not targets:
        return {}, [*problems, "The model has a loss, but the loader has no targets. Pass `y`."]
    names = getattr(model, "output_names", None) or []
    outputs_by_target = _for_each_target(outputs, names, targets)
    if outputs is not None and not outputs_by_target:
        problems.append(
            f"The loader gives the targets {targets}, which do not match the model's outputs "
            f"{names or [name for name, _ in nests.leaves(outputs, 'output')]}. Pass `y` in the "
            "same structure."
        )
    if isinstance(losses, tuple | list | Mapping):
        losses_by_target = _for_each_target(losses, names, targets)
    else:
        losses_by_target = dict.fromkeys(targets, losses)
    heads = {
        name: _head_of(loss, outputs_by_target.get(name))
        for name, loss in losses_by_target.items()
        if name in sample.arrays
    }
    weights = sample.part("s")
    for name, head in heads.items():
        problems += _misfits(name, sample.arrays[name], head)
        # Each target has weights of its own name, or all share one array.
        for weights_name in {f"sample_weight{name[1:]}", "sample_weight"} & weights.keys():
            problems += _weight_misfits(weights_name, weights[weights_name], head)
    return heads, problems


def _head_of(loss: Any, output: Array | None) -> Head:
    from_logits = getattr(loss, "from_logits", False)
    ignored_class = None
    if isinstance(loss, keras.losses.SparseCategoricalCrossentropy):
        ignored_class = loss.get_config()["ignore_class"]
    return Head(_name_of(loss), from_logits, ignored_class, output)


def label_tests(name: str, y: Array, head: Head) -> Iterator[RowTest]:
    """The tests of the values that the loss can take."""
    if head.is_binary:
        yield row_tests.binary_targets(name)
    output = head.output
    if head.is_sparse and output is not None and not _shape_misfit(name, y, output, head):
        yield row_tests.sparse_labels(name, output.shape[-1], head.ignored_class)


def _weight_misfits(name: str, weights: Array, head: Head) -> Iterator[str]:
    is_known = head.is_sparse or head.is_one_hot or head.is_binary or head.is_regression
    if head.output is None or head.output.ndim < 2 or not is_known:
        return
    # Keras's own loss is asked, on a number of rows that no other axis could be mistaken for.
    loss_shape = head.output.shape[1:-1]
    count = next(n for n in itertools.count(2) if n not in (*loss_shape, *weights.shape[1:]))
    zeros = np.zeros((count, *loss_shape, 1), np.float32)
    some_weights = np.ones((count, *weights.shape[1:]), np.float32)
    try:
        weighted = keras.losses.MeanSquaredError(reduction=None)(zeros, zeros, some_weights)
        fits = tuple(weighted.shape) in (zeros.shape[:-1], zeros.shape)
    except Exception:  # each backend has its own
        fits = False
    if not fits:
        yield (
            f"`{name}` has rows of shape {weights.shape[1:]}, but the loss has a value for each "
            f"place in rows of shape {loss_shape}. Give the weights that shape, or one with "
            "axes of length 1 where a weight holds for all places."
        )


def _with_ids_in_range(x: Any, id_counts: Mapping[str, int]) -> Any:
    inputs = []
    for name, values in nests.leaves(x, "x"):
        if name in id_counts:
            values = values * ((values >= 0) & (values < id_counts[name]))
        inputs.append(values)
    return nests.mapped(lambda _: inputs.pop(0), x)


def _input_misfit(model: keras.Model, x: Any, error: Exception) -> str:
    shapes = nests.mapped(lambda leaf: str((None, *leaf.shape[1:])), x)
    wanted = "the model's input"
    if inputs := getattr(model, "inputs", None):
        wanted += " of " + ", ".join(str(tensor.shape) for tensor in inputs)
    cause = re.sub(r"\x1b\[\d+m|\s+", " ", str(error)).strip()  # on one line, without colours
    return (
        f"`x` has shape {shapes}, which does not fit {wanted}. Change the Input, or reshape in "
        f"`preprocess`. Keras says: {cause:.300}"
    )


def _predict(model: keras.Model, x: Any) -> Any:
    """The model's outputs for `x`; None if that cannot be known without building the model."""
    if model.built:
        return model.predict_on_batch(x)
    # A twin is called, since calling builds a model. Making its layers draws seeds from `random`.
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
    values = list(found.values())
    if set(found) == set(by_output):
        values = [found[name] for name in by_output]
    if set(by_output) == set(targets):
        return dict(zip(by_output, values, strict=True))
    return dict(zip(targets, values, strict=True))


def _name_of(loss: Any) -> str:
    if not isinstance(loss, str):
        loss = getattr(loss, "__name__", type(loss).__name__)
    return str(loss).lower().replace("_", "")


def _misfits(name: str, y: Array, head: Head) -> Iterator[str]:
    output = head.output
    if output is None:
        return
    if misfit := _shape_misfit(name, y, output, head):
        yield misfit
    needs_probabilities = "crossentropy" in head.loss and not head.from_logits
    if needs_probabilities and (output.min() < 0 or output.max() > 1):
        yield (
            f"The loss for `{name}` needs probabilities, but the model's output runs from "
            f"{output.min():.3g} to {output.max():.3g}. End the model with a softmax or sigmoid, "
            "or build the loss with from_logits=True."
        )


def _shape_misfit(name: str, y: Array, output: Array, head: Head) -> str | None:
    """What keeps the loss from comparing the targets with the outputs, if anything does."""
    y_shape = y.shape[1:]
    output_shape = output.shape[1:]
    shapes = f"`{name}` has rows of shape {y_shape} and the model's output has {output_shape}"
    has_one_unit = output_shape[-1:] == (1,)
    has_label_for_scores = y_shape in (output_shape[:-1], (*output_shape[:-1], 1))
    if head.is_sparse:
        if y_shape == output_shape and not has_one_unit:
            return f"{shapes}: one-hot labels need categorical_crossentropy, not the sparse loss."
        if not output_shape or not has_label_for_scores:
            return f"{shapes}, but the sparse loss needs one label for each row of class scores."
        return None
    if head.is_one_hot and y_shape != output_shape and has_label_for_scores:
        return (
            f"{shapes}: integer labels need sparse_categorical_crossentropy, or one-hot encoding."
        )
    if head.is_one_hot and has_one_unit:
        return f"{shapes}: with one output, use binary_crossentropy and a sigmoid."
    needs_same_shape = head.is_one_hot or head.is_binary or head.is_regression
    is_same_shape = output_shape in (y_shape, (*y_shape, 1)) or y_shape == (*output_shape, 1)
    if needs_same_shape and not is_same_shape:
        return f"{shapes}, but the loss needs the same shape. Change the last layer, or `y`."
    return None
