"""One line of the scoreboard, and its verdict."""

import dataclasses
import operator
import statistics

import keras_h5seq
from benchmarks import releases

NOW = "now"
# The present code may take this many times as long as a release.
TOLERANCE = 1.1


class Unfinished(float):
    """The ratio that a run had reached when it was stopped. Its true ratio is higher."""


@dataclasses.dataclass(frozen=True)
class Score:
    """A ratio for the present code, under the name `NOW`, and for each release that ran.

    Attributes:
        is_speed: Whether the ratios are of speeds, so that higher is better. Else they are times.
    """

    case: str
    ratios: dict
    target: float | None = None
    is_speed: bool = False

    def faults(self):
        ours = self._as_time(self.ratios[NOW])
        faults = []
        if self.target is not None and ours > self._as_time(self.target):
            faults.append("misses its target")
        for commit, theirs in self.ratios.items():
            if ours > TOLERANCE * self._as_time(theirs):
                faults.append(f"slower than {commit}")
        return faults

    def table_line(self, commits):
        figures = [_text_of(self.ratios.get(name)) for name in (NOW, *commits)]
        verdict = ", ".join(f"**{fault}**" for fault in self.faults())
        return _line_of([self.case, *figures, self._target_text(), verdict or "ok"])

    def _as_time(self, ratio):
        return 1 / ratio if self.is_speed else ratio

    def _target_text(self):
        if self.target is None:
            return ""
        sign = "≥" if self.is_speed else "≤"
        return f"{sign} {self.target:g}"


def packages_for(commits):
    """The present package and each release, by name."""
    return {NOW: keras_h5seq} | {commit: releases.package_at(commit) for commit in commits}


def ratios_to(base, figures, names):
    return {name: figures[name] / base for name in names}


def paired_ratios(base, figures, names):
    """For each name, the median over the rounds of its figure over `base`'s in the same round.

    The machine's speed drifts by more than the closest targets allow. A ratio within one round is
    free of that drift, where a ratio of two medians is not.
    """
    return {
        name: statistics.median(map(operator.truediv, figures[name], figures[base]))
        for name in names
    }


def table_head(commits):
    yield _line_of(["case", NOW, *commits, "target", "verdict"])
    yield "|---|" + "---:|" * (2 + len(commits)) + "---|"


def _text_of(ratio):
    if ratio is None:
        return ""
    if isinstance(ratio, Unfinished):
        return f"over {ratio:.1f}"
    return f"{ratio:.2f}"


def _line_of(cells):
    return f"| {' | '.join(cells)} |"
