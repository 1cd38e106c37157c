"""The memory of all shuffle windows, on a machine of 24 GB."""

import dataclasses

import pytest

from keras_h5seq import machine
from keras_h5seq.prefetch import budget

GB = 10**9


@pytest.mark.parametrize(
    ("free", "processes", "expected"),
    [(22 * GB, 1, 6 * GB), (8 * GB, 1, 4 * GB), (2 * GB, 1, 1 * GB), (22 * GB, 8, 0.75 * GB)],
)
def test_it_grows_to_a_quarter_and_is_divided_among_processes(limit, free, processes, expected):
    limit(memory=24 * GB)
    assert budget.total_bytes(processes, free) == expected


def test_the_variable_sets_it(monkeypatch):
    monkeypatch.setenv(machine.BUDGET_VARIABLE, "1234")
    assert budget.total_bytes(8, 22 * GB) == 1234


@dataclasses.dataclass(eq=False)
class Window:
    nbytes: int
    is_in_order: bool
    is_open: bool = True

    def close(self):
        self.is_open = False
        budget.release(self)


def opened(is_in_order=False):
    window = Window(budget.bytes_for_new_window(800, is_in_order=is_in_order), is_in_order)
    budget.admit(window, 800)
    return window


def test_a_second_window_gets_half_and_validation_disturbs_neither(monkeypatch):
    monkeypatch.setattr(budget, "_open_windows", set())
    first = opened()
    second = opened()
    assert (first.nbytes, first.is_open, second.nbytes) == (700, False, 350)
    first_again = opened()
    validation = opened(is_in_order=True)
    windows = [first_again, second, validation]
    assert [(window.nbytes, window.is_open) for window in windows] == [
        (350, True),
        (350, True),
        (100, True),
    ]
