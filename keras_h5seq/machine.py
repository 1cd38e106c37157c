"""What this machine allows: memory, open files and room on disk."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import shutil
import sys
from pathlib import Path

if sys.platform != "win32":
    import resource

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 1000 or unit == "TB":
            break
        nbytes /= 1000
    return f"{nbytes:,.0f} B" if unit == "B" else f"{nbytes:,.1f} {unit}"


@functools.cache
def memory_limit() -> float:
    """The bytes this process could ever hold; infinite where the system does not say."""
    limits = [math.inf]
    if sys.platform != "win32":
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
        if address_space != resource.RLIM_INFINITY:
            limits.append(address_space)
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(nbytes: int, what: str, remedy: str) -> None:
    """Refuse up front what would otherwise end with the system killing the process."""
    if nbytes > memory_limit():
        raise ValueError(
            f"{what} needs {format_size(nbytes)} of memory, but the limit on this machine is "
            f"{format_size(memory_limit())}. {remedy}"
        )


def handle_budget() -> int:
    """How many files the package may hold open, leaving most of `ulimit -n` to the program."""
    if sys.platform == "win32":
        return 128
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    # Well under 1024 whatever the limit, since `select` cannot watch descriptors beyond that.
    return 512 if allowed == resource.RLIM_INFINITY else max(4, min(512, allowed // 4))


def free_space(folder: str) -> float:
    """The bytes that can be written in `folder`, minding that a tmpfs spends memory."""
    free: float = shutil.disk_usage(folder).free
    if _is_in_memory(folder):
        free = min(free, memory_limit(), _available_memory())
    return free


def _is_in_memory(folder: str) -> bool:
    try:
        mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines()]
    except OSError:
        return False
    place = Path(folder).resolve()
    above = [(point, kind) for point, kind in mounts if place.is_relative_to(point)]
    above.sort(key=lambda mount: len(mount[0]))
    return bool(above) and above[-1][1] in ("tmpfs", "ramfs")


def _available_memory() -> float:
    for line in Path("/proc/meminfo").read_text().splitlines():
        if line.startswith("MemAvailable:"):
            return int(line.split()[1]) * 1024
    return math.inf
