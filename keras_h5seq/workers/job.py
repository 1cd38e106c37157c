"""What workers are given to do, and how a result is collected."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, Protocol


@dataclasses.dataclass(frozen=True)
class Setting:
    """The workers wanted, and `depth`, the most batches they may have made or begun ahead."""

    count: int | Literal["auto"]
    is_processes: bool
    depth: int

    @property
    def is_alone(self) -> bool:
        return self.count == 0 or (self.count == 1 and not self.is_processes)


class Job(Protocol):
    """So many numbered batches, each a pure function of its number."""

    def __len__(self) -> int: ...

    def __call__(self, number: int, /) -> Any: ...

    def describe(self, number: int, /) -> str:
        """The batch and its rows, for messages."""

    def start_method(self) -> str | None:
        """How processes must be started for it; None for the program's own choice."""


class BatchFuture(Protocol):
    def result(self) -> Any: ...

    def cancel(self) -> object: ...


class Runner(Protocol):
    """Workers at the service of one job."""

    def submit(self, number: int) -> BatchFuture: ...

    def close(self) -> None: ...
