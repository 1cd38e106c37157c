"""A one-minute diagnosis of why a model is not learning."""

from __future__ import annotations

import dataclasses
import os
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

import keras
import numpy as np

from keras_h5seq import H5Sequence, arguments
from keras_h5seq.diagnosis import data_checks, model_checks
from keras_h5seq.diagnosis.damage import Damage
from keras_h5seq.diagnosis.held_out import classes_left_out
from keras_h5seq.diagnosis.sample import Sample, batches_per_second, take_sample
from keras_h5seq.names import counted
from keras_h5seq.order.members import pick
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
        bad_rows: The positions in the view that cannot be read, ascending; all of them if `full`.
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
        full: Whether to read every row too, to find all that are damaged.
    """
    if not isinstance(loader, H5Sequence):
        raise TypeError(
            f"`loader` must be an H5Sequence, but got a {type(loader).__name__}. Wrap arrays as "
            "H5Sequence(x=..., y=...)."
        )
    row_order = core_of(loader).row_order
    damage = Damage(core_of(loader).sources, pick(row_order.members, row_order.partition))
    if arguments.flag("full", full):
        damage.read_all()
    with np.errstate(all="ignore"):
        sample = take_sample(loader, damage)
        facts = [repr(loader), f"Sampled {len(sample.rows):,} rows."]
        facts += [
            _describe(name, values, sample.is_real.get(name))
            for name, values in sample.arrays.items()
        ]
        facts += [
            f"`{name}` has no row for each sample, so it is checked only for NaN and infinity."
            for name in sample.joined_samples
        ]
        heads: dict[str, model_checks.Head] = {}
        misfits: list[str] = []
        if model is not None:
            heads, misfits = model_checks.examine(model, sample)
        problems = [
            *damage.problems(full),
            *data_checks.not_finite(sample),
            *data_checks.unwritten(sample),
        ]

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
            problems += _label_problems(loader, sample, name, found, head)
            if found is not None:
                classes[name] = found
                facts.append(_balance(name, found))
                problems += classes_left_out(loader, name, found)
    rate = batches_per_second(loader)
    facts.append(f"Speed: {rate:,.1f} batches per second on one thread, with `preprocess`.")
    return Report([*problems, *misfits], damage.positions, facts, sample, classes)


def _label_problems(
    loader: H5Sequence,
    sample: Sample,
    name: str,
    classes: Array | None,
    head: model_checks.Head | None,
) -> Iterator[str]:
    y = sample.arrays[name]
    is_wide = y.ndim > 1 and y.shape[-1] > 1
    should_be_one_hot = head.is_one_hot if head else classes is not None
    if is_wide and should_be_one_hot:
        yield from data_checks.not_one_hot(sample, name)
    if classes is None:
        if y.dtype.kind == "f" or (head and head.is_regression):
            yield from data_checks.unscaled(name, y)
        return
    if not is_wide:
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
