"""One line of the scoreboard: who takes turns on the clock, and the ratio that comes of it."""

import contextlib
import dataclasses
import operator
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.scoreboard import process

NOW = "now"
# Ratios within a tenth of one another cannot be told apart.
TOLERANCE = 1.1
SECONDS_A_TURN = 0.1


@dataclasses.dataclass(frozen=True)
class Race:
    """Contenders, as `process.started` takes them.

    Attributes:
        rivals: What a user would call instead. The quickest of them counts.
        target: The highest ratio wanted, if any.
    """

    title: str
    ours: Callable
    rivals: Sequence[Callable]
    target: float | None = None
    backend: str = "tensorflow"
    rounds: int = 7


def calls(function, *arguments, **options):
    """Turns of as many calls as fit in `SECONDS_A_TURN`. Each gives the seconds of one call."""
    while True:
        count = 0
        began = time.perf_counter()
        while (elapsed := time.perf_counter() - began) < SECONDS_A_TURN:
            function(*arguments, **options)
            count += 1
        yield elapsed / count


def ratios_of(race, server_address, releases, rounds):
    """Our time over the best rival's: for the present code, and for each release by its name."""
    versions = {NOW: None, **releases}
    contenders = [(race.ours, folder) for folder in versions.values()]
    contenders += [(rival, None) for rival in race.rivals]
    with contextlib.ExitStack() as stack:
        takers = [
            stack.enter_context(process.started(contender, server_address, folder))
            for contender, folder in contenders
        ]
        with ThreadPoolExecutor() as pool:  # a first turn, which sets up and is not counted
            list(pool.map(lambda take_turn: take_turn(), takers))
        times = [[] for _ in takers]
        turns = list(zip(takers, times, strict=True))
        for _ in range(rounds):
            # On a cold disk, a turn's place in the round changes its time by up to a third.
            random.shuffle(turns)
            for take_turn, taken in turns:
                taken.append(take_turn())
    best_rival = min(times[len(versions) :], key=statistics.median)
    ratios = [paired_ratio(ours, best_rival) for ours in times[: len(versions)]]
    return dict(zip(versions, ratios, strict=True))


def paired_ratio(ours, theirs):
    """The median of the ratios within each round, which are free of the machine's drift."""
    return statistics.median(map(operator.truediv, ours, theirs))


def table_head(commits):
    yield _line_of(["case", NOW, *commits, "target", "verdict"])
    yield "|---|" + "---:|" * (2 + len(commits)) + "---|"


def table_line(title, ratios, target):
    faults = []
    if target and ratios[NOW] > TOLERANCE * target:
        faults.append("**misses its target**")
    for commit, theirs in ratios.items():
        if ratios[NOW] > TOLERANCE * theirs:
            faults.append(f"**slower than {commit}**")
    figures = [f"{ratio:.2f}" for ratio in ratios.values()]
    return _line_of([title, *figures, f"{target:g}" if target else "", ", ".join(faults) or "ok"])


def _line_of(cells):
    return f"| {' | '.join(cells)} |"
