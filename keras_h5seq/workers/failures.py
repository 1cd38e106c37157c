"""Carrying an exception from a worker to the caller, with its type and its traceback."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import traceback
from typing import Any

import cloudpickle


@dataclasses.dataclass(frozen=True)
class WorkerFailure:
    """An exception in as many pickled forms as it allows, the most faithful first."""

    forms: list[bytes]
    summary: str
    trace: str

    @staticmethod
    def of(error: BaseException) -> WorkerFailure:
        # A constructor with arguments of its own breaks unpickling, so the parts go as well.
        kind = type(error)
        forms = []
        for form in (error, (kind, error.args, vars(error)), (kind, (str(error),), {})):
            for module in (pickle, cloudpickle):
                with contextlib.suppress(Exception):
                    forms.append(module.dumps(form))
                    break
        trace = "".join(traceback.format_exception(error))
        for note in getattr(error, "__notes__", ()):  # they travel with the exception
            trace = trace.replace(f"{note}\n", "")
        return WorkerFailure(forms, str(error), trace.rstrip())

    def rebuilt(self) -> BaseException:
        """The exception again, in the first form that unpickles and has the same message."""
        error: BaseException = RuntimeError(self.summary)
        for form in self.forms:
            with contextlib.suppress(Exception):
                error = _exception(pickle.loads(form))
                if str(error) == self.summary:
                    break
        # Not as its cause, which Keras drops when it shortens tracebacks.
        add_note(error, f"In the worker process: {self.trace}")
        return error


def _exception(form: Any) -> BaseException:
    if isinstance(form, BaseException):
        return form
    kind, arguments, attributes = form
    error: BaseException = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`, which Python 3.10 lacks. The same note is added only once."""
    notes = vars(error).setdefault("__notes__", [])
    if note in notes:
        return
    notes.append(note)
    has_plain_message = len(error.args) == 1 and type(error.args[0]) is str
    if not hasattr(error, "add_note") and has_plain_message:  # Python 3.10 prints no notes
        error.args = (f"{error.args[0]}\n{note}",)
