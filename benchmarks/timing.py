"""Taking turns on the clock, and judging ratios against their targets."""

import dataclasses
import os
import statistics
import time

ROUNDS = 7
SECONDS_A_TURN = 0.25


@dataclasses.dataclass
class Result:
    """Rows per second by contender, and the least `loader / contender` ratio wanted of each."""

    case: str
    rates: dict
    targets: dict
    unit: str = "rows"

    def ratio(self, other):
        return self.rates["loader"] / self.rates[other]

    def __str__(self):
        lines = [f"{self.case}: {self.rates['loader']:,.0f} {self.unit}/s"]
        for other, rate in self.rates.items():
            if other == "loader":
                continue
            line = f"    {self.ratio(other):12,.2f} x {other} ({rate:,.0f} {self.unit}/s)"
            if target := self.targets.get(other):
                line += (
                    f", target {target:.2f}: {'met' if self.ratio(other) >= target else 'MISSED'}"
                )
            lines.append(line)
        return "\n".join(lines)


def race(contenders, before_each=None, rounds=ROUNDS):
    """The median rows per second of each contender, a function that reads a batch and counts it."""
    rates = rates_by_turn(contenders, before_each, rounds)
    return {name: statistics.median(values) for name, values in rates.items()}


def rates_by_turn(contenders, before_each=None, rounds=ROUNDS, seconds_a_turn=None):
    """The rows per second of each contender in each round.

    They take turns, so that a change in the machine's speed falls on all alike.
    """
    seconds_a_turn = seconds_a_turn or SECONDS_A_TURN  # which `--smoke` shortens
    rates = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, read in contenders.items():
            if before_each:
                before_each()
            rows = 0
            began = time.perf_counter()
            while (elapsed := time.perf_counter() - began) < seconds_a_turn:
                rows += read()
            rates[name].append(rows / elapsed)
    return rates


def relay(count, contenders, before_each=None, rounds=3):
    """As `race`, for functions that each go through all `count` rows."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            if before_each:
                before_each()
            times[name].append(seconds(run))
    return {name: count / statistics.median(values) for name, values in times.items()}


def drain(batches):
    for _ in batches:
        pass


def seconds(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def read_in_order(paths):
    buffer = bytearray(2**22)
    for path in paths:
        with open(path, "rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def evict(path):
    """Drop a file from the page cache. Pages that are mapped stay, so close its loaders first."""
    with open(path, "rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
