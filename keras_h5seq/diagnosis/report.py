"""A one-minute diagnosis of why a model is not learning."""

from __future__ import annotations

import dataclasses
import os
import textwrap
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import keras
import numpy as np

from keras_h5seq import H5Sequence, arguments
from keras_h5seq.diagnosis import data_checks, loader_checks, model_checks, row_tests
from keras_h5seq.diagnosis.damage import Damage
from keras_h5seq.diagnosis.embeddings import embeddings_by_input
from keras_h5seq.diagnosis.held_out import classes_left_out
from keras_h5seq.diagnosis.row_tests import RowTest
from keras_h5seq.diagnosis.sample import Sample, all_rows, batches_per_second, take_sample
from keras_h5seq.names import counted
from keras_h5seq.order.members import pick, take
from keras_h5seq.rows import Array, Rows
from keras_h5seq.sequence.core import core_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CLASSES_LISTED = 12


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. Print it.

    Attributes:
        problems: One message for each, with its remedy; empty for healthy data.
        bad_rows: The positions in the view, ascending, of the rows that cannot be read or that hold
            a value that training cannot take. With `full`, that is all such rows.
    """

    problems: list[str]
    bad_rows: Rows
    _facts: list[str]
    _sample: Sample
    _classes: dict[str, Array]

    def __repr__(self) -> str:
        verdict = "No problems found."
        if self.problems:
            verdict = f"{counted(len(self.problems), 'problem')}:"
        wrapper = textwrap.TextWrapper(
            width=100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        items = [wrapper.fill(f"- {problem}") for problem in self.problems]
        return "\n".join([*self._facts, "", verdict, *items])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """A matplotlib figure of some samples, the value ranges and the class counts.

        A notebook shows it. With a `path`, it is saved there too.
        """
        try:
            from keras_h5seq.diagnosis.plot import draw
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "Plotting needs matplotlib. Install it with: pip install matplotlib"
            ) from error
        figure = draw(self._sample, self._classes)
        if path is not None:
            figure.savefig(os.path.expanduser(path), dpi=110)
        return figure


def check(loader: H5Sequence, model: keras.Model | None = None, *, full: bool = False) -> Report:
    """Examine a bounded random sample of what `loader` gives, after `preprocess`.

    ```python
    print(check(loader, model))
    ```

    Args:
        loader: It is left as it was.
        model: A Keras model whose inputs, outputs and loss the batches should fit.
        full: Whether to read and test every row too, to find all that are bad.
    """
    if not isinstance(loader, H5Sequence):
        raise TypeError(
            f"`loader` must be an H5Sequence, but got a {type(loader).__name__}. Wrap arrays as "
            "H5Sequence(x=..., y=...)."
        )
    row_order = core_of(loader).row_order
    damage = Damage(core_of(loader).sources, pick(row_order.members, row_order.partition))
    full = arguments.flag("full", full)
    with np.errstate(all="ignore"):
        sample = take_sample(loader, damage)
        facts = [repr(loader), f"Sampled {len(sample.rows):,} rows.", *_facts_of(sample)]
        tests = [test for name in sample.arrays for test in row_tests.finite(name)]
        if full:
            tests += [test for name in sample.joined_samples for test in row_tests.finite(name)]
        heads: dict[str, model_checks.Head] = {}
        misfits: list[str] = []
        if model is not None:
            id_counts: dict[str, int] = {}
            for name, layer in embeddings_by_input(model, list(sample.part("x"))):
                id_counts[name] = min(layer.input_dim, id_counts.get(name, layer.input_dim))
                tests.append(row_tests.embedded_ids(name, layer.name, layer.input_dim))
            heads, misfits = model_checks.examine(model, sample, id_counts)
        problems = list(data_checks.unwritten(sample))
        if not full:
            problems += data_checks.joined_samples_not_finite(sample)

        for name, x in sample.part("x").items():
            if model is None and data_checks.looks_like_ids(x):
                facts.append(f"`{name}` is taken for ids to embed; if it is not, scale it.")
            elif data_checks.is_centred_for_imagenet(x):
                facts.append(f"`{name}` is taken for pictures as ResNet and VGG need them.")
            elif model is None or not model_checks.scales_its_inputs(model):
                problems += data_checks.unscaled(name, x)
            problems += data_checks.constant(name, x)

        classes = {}
        for name, y in sample.part("y").items():
            head = heads.get(name)
            found = None
            if not (head and head.is_regression):
                found = data_checks.classes_in(y)
            tests += _label_tests(name, y, found, head)
            problems += _label_problems(loader, sample, name, found, head)
            if found is not None:
                classes[name] = found
                facts.append(_balance(name, found))
                problems += classes_left_out(loader, name, found)

        for name, weights in sample.part("s").items():
            tests.append(row_tests.weights(name))
            problems += data_checks.all_zero(name, weights)
        problems += loader_checks.jumps_in_time(loader)
        problems += loader_checks.scaling_only_in_training(loader, sample)
        failures = _failures_of(tests, loader, sample, damage, full)
    rate = batches_per_second(loader)
    facts.append(f"Speed: {rate:,.1f} batches per second on one thread, with `preprocess`.")
    bad_rows = np.unique(np.concatenate([damage.positions, *(test.positions for test in tests)]))
    problems = [*damage.problems(full), *failures, *problems, *misfits]
    return Report(problems, bad_rows, facts, sample, classes)


def _facts_of(sample: Sample) -> Iterator[str]:
    for name, values in sample.arrays.items():
        yield _describe(name, values, sample.is_real.get(name))
    for name in sample.joined_samples:
        yield f"`{name}` has no row for each sample, so it is checked only for NaN and infinity."


def _failures_of(
    tests: list[RowTest], loader: H5Sequence, sample: Sample, damage: Damage, is_full: bool
) -> list[str]:
    """Run the tests on the sample, or on all rows. Returns a message for each that fails."""
    blocks: Iterable[tuple[Rows, dict[str, Array]]] = [(sample.positions, sample.arrays)]
    if is_full:
        blocks = all_rows(loader, damage)
    for positions, arrays in blocks:
        for test in tests:
            test.run(arrays, positions)

    def locate(name: str, position: int) -> str:
        return sample.locate(name, int(take(damage.members, np.array([position]))[0]))

    return [problem for test in tests for problem in test.problems(locate, is_full)]


def _label_tests(
    name: str, y: Array, classes: Array | None, head: model_checks.Head | None
) -> Iterator[RowTest]:
    should_be_one_hot = head.is_one_hot if head else classes is not None
    if _is_wide(y) and should_be_one_hot:
        yield row_tests.one_hot(name)
    if head:
        yield from model_checks.label_tests(name, y, head)


def _is_wide(y: Array) -> bool:
    return y.ndim > 1 and y.shape[-1] > 1


def _label_problems(
    loader: H5Sequence,
    sample: Sample,
    name: str,
    classes: Array | None,
    head: model_checks.Head | None,
) -> Iterator[str]:
    y = sample.arrays[name]
    if classes is None:
        if y.dtype.kind == "f" or (head and head.is_regression):
            yield from data_checks.unscaled(name, y)
        return
    if not _is_wide(y):
        yield from data_checks.counts_from_one(name, classes)
    row_order = core_of(loader).row_order
    has_sample_weights = len(sample.batch) >= 3
    may_be_evened_out = has_sample_weights or row_order.draw or row_order.mix
    if not may_be_evened_out:
        yield from data_checks.imbalanced(name, classes)
    trains_unshuffled = loader.training and not (row_order.is_random or row_order.is_ordered)
    if trains_unshuffled and data_checks.is_sorted(classes):
        yield (
            f"The labels in `{name}` are sorted and shuffling is off, so each batch holds few "
            "classes and the model will forget the others. Pass shuffle=True to the loader."
        )


def _describe(name: str, values: Array, is_real: Array | None) -> str:
    """One line on an array's shape, type and range. `is_real` marks what is not padding."""
    is_kept = np.isfinite(values)
    if is_real is not None:
        is_kept &= is_real
    kept = values[is_kept]
    form = f"{name}: {values.shape[1:]} {values.dtype}"
    if not kept.size:
        return f"{form}, no finite values"
    return (
        f"{form}, from {float(kept.min()):.4g} to {float(kept.max()):.4g}, mean "
        f"{kept.mean(dtype=np.float64):.4g}, deviation {kept.std(dtype=np.float64):.4g}"
    )


def _balance(name: str, classes: Array) -> str:
    distinct, counts = np.unique(classes, return_counts=True)
    shares = counts / len(classes)
    if len(distinct) > _CLASSES_LISTED:
        text = f"{len(distinct):,} classes, from {shares.min():.2%} to {shares.max():.2%} each"
    else:
        pairs = zip(distinct, shares, strict=True)
        text = ", ".join(f"{label}: {share:.1%}" for label, share in pairs)
    if data_checks.is_sorted(classes):
        text += " (stored sorted)"
    return f"Class balance of {name}: {text}"
