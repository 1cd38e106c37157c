"""Keeping workers busy on the batches that the consumer will probably ask for next."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from keras_h5seq import notify
from keras_h5seq.workers import auto
from keras_h5seq.workers.crew import Crew
from keras_h5seq.workers.job import Job, Runner, Setting, Ticket
from keras_h5seq.workers.processes import ForkDeadlock, ProcessesFailed


class ReadAhead:
    """One pass over a job. Any batch may be taken at any time; ascending order is fast.

    Args:
        kind: Equal for jobs on which `workers="auto"` should choose alike.
    """

    def __init__(self, crew: Crew, job: Job, setting: Setting, kind: object) -> None:
        self._crew, self._job, self._is_auto = crew, job, setting.count == "auto"
        self._made: dict[int, Any] = {}
        if self._is_auto:
            setting, self._made = auto.choose(crew, job, kind, setting.depth)
        self._setting, self._lock = setting, threading.Lock()
        self._tickets: dict[int, Ticket] = {}
        self._runners: list[Runner] = [] if setting.is_alone else [crew.runner(job, setting)]
        self._finalizer = weakref.finalize(self, _abandon, self._tickets, self._runners)

    def take(self, number: int) -> Any:
        if not self._runners:
            return self._made.pop(number) if number in self._made else self._job(number)
        try:
            with self._lock:
                self._request(number)
                if number in self._made:
                    return self._made.pop(number)
                ticket = self._tickets.pop(number, None)
            return self._waited_for(ticket) if ticket else self._job(number)
        except ProcessesFailed as error:
            if not (self._is_auto or isinstance(error, ForkDeadlock)):
                raise
            notify.warn(f"{error} Threads take over from the processes, with the same results.")
        with self._lock:
            self._crew.can_use_processes = False
            _abandon(self._tickets, self._runners)
            self._runners.append(self._crew.runner(self._job, self._setting))
        return self.take(number)

    def close(self) -> None:
        """Stop reading ahead. What is taken after this is made on the spot."""
        with self._lock:
            self._finalizer()

    def _request(self, first: int) -> None:
        wanted = range(first, min(first + self._setting.depth + 1, len(self._job)))
        for number in [number for number in self._tickets if number not in wanted]:
            self._tickets.pop(number).cancel()
        for runner in self._runners:
            for number in wanted:
                if number not in self._tickets and number not in self._made:
                    self._tickets[number] = runner.submit(number)

    @staticmethod
    def _waited_for(ticket: Ticket) -> Any:
        try:
            return ticket.result()
        except BaseException:
            ticket.cancel()
            raise


def _abandon(tickets: dict[int, Ticket], runners: list[Runner]) -> None:
    while tickets:
        tickets.popitem()[1].cancel()
    while runners:
        runners.pop().close()
