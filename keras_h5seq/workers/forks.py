"""What can go wrong in a forked worker that lasts."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import select
import signal
import sys
import time
import weakref
from pathlib import Path

_STILL_SECONDS = 3
_BACKEND_FRAME = re.compile(
    r'File "[^"]*-packages/(?:keras/src/backend/)?(jax|jaxlib|tensorflow|torch)/'
)


def let_go_of_locks() -> None:
    """A file stays locked while any fork holds its descriptor, though the parent has closed it."""
    with contextlib.suppress(OSError):
        for name in os.listdir("/proc/self/fdinfo"):
            with contextlib.suppress(OSError):
                if "FLOCK" in Path("/proc/self/fdinfo", name).read_text():
                    unlocked = os.open(f"/proc/self/fd/{name}", os.O_RDONLY)
                    os.dup2(unlocked, int(name))
                    os.close(unlocked)


def keep_torch_to_one_thread() -> None:
    """With more, it waits for its parent's threads, in native code that no stack of ours shows."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def show_stack_on_request(descriptor: int) -> None:
    if sys.platform != "win32":
        faulthandler.register(signal.SIGURG, descriptor, all_threads=False)


class DeadlockDetector:
    """Tells a fork that waits for a backend's threads, which it did not inherit, from a slow one.

    A slow worker uses the processor, or waits somewhere else than inside the backend.
    """

    def __init__(self) -> None:
        self._reading, self.pipe = os.pipe()
        for descriptor in (self._reading, self.pipe):
            weakref.finalize(self, os.close, descriptor)
        self._ticks, self._since, self._stack = 0, time.monotonic(), ""

    def reset(self) -> None:
        self._since, self._stack = time.monotonic(), ""

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._since >= _STILL_SECONDS

    def stuck_in(self, pid: int) -> str | None:
        """The backend in which the process has lain still for two looks running."""
        if not self.is_due:
            return None
        ticks, stack = _processor_ticks(pid), self._stack
        is_still, self._ticks = ticks - self._ticks <= 2, ticks
        self.reset()
        if not is_still:
            return None
        os.kill(pid, signal.SIGURG)
        while select.select([self._reading], [], [], 0.1)[0]:
            self._stack += os.read(self._reading, 2**16).decode(errors="replace")
        # Below the worker's own frames lie those that the parent was in when it forked.
        backend = _BACKEND_FRAME.search(stack.partition("workers/child.py")[0])
        return backend[1] if backend and stack == self._stack else None


def _processor_ticks(pid: int) -> int:
    """Time used so far, usually in hundredths of a second; 0 where the system does not say."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return 0
    return int(fields[11]) + int(fields[12])
