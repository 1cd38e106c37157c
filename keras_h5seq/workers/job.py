"""What workers are given to do, and how a result is collected."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, Protocol

from keras_h5seq.names import counted


class ProcessesFailed(RuntimeError):
    """Processes cannot do this job at all, where threads could."""


class NeedsThreads(ProcessesFailed):
    """The job would hang or repeat its draws in processes, so threads take over unasked."""


@dataclasses.dataclass(frozen=True)
class Workers:
    """The workers wanted, and `depth`, the most batches they may have made or begun ahead."""

    count: int | Literal["auto"]
    is_processes: bool
    depth: int

    def __str__(self) -> str:
        if self.count == "auto":
            return "automatic workers"
        if self.is_alone:
            return "no workers"
        if self.is_processes:
            return counted(self.count, "process", "processes")
        return counted(self.count, "thread")

    @property
    def is_alone(self) -> bool:
        """Whether the consumer makes each batch itself."""
        return self.count == 0 or (self.count == 1 and not self.is_processes)

    @property
    def has_processes(self) -> bool:
        """Whether processes are asked for outright. `workers="auto"` may choose them too."""
        return self.is_processes and self.count not in (0, "auto")


class Job(Protocol):
    """A number of batches, each a pure function of its position."""

    def __len__(self) -> int: ...

    def __call__(self, number: int, /) -> Any: ...

    def describe(self, number: int, /) -> str:
        """The batch and its rows, for messages."""

    def bytes_in(self, batch: Any, /) -> int:
        """The size of the arrays in a batch that the job has made."""

    def start_method(self) -> str | None:
        """How processes must be started for the job; None for the program's own choice."""

    def runs_user_code(self) -> bool:
        """Whether making a batch might draw random numbers or call a backend."""


class BatchFuture(Protocol):
    """A batch that a worker is making."""

    def result(self) -> Any:
        """Raises `CancelledError` if the runner was closed before the batch was made."""

    def cancel(self) -> object: ...


class Runner(Protocol):
    """Workers at the service of one job."""

    def submit(self, number: int) -> BatchFuture: ...

    def close(self) -> None: ...
