"""What this machine allows: memory, open files and room on disk."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import shutil
import sys
from pathlib import Path

if sys.platform != "win32":
    import resource

_CGROUP_ROOT, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += [int(text) for text in _cgroup_settings("memory", name) if text.isdigit()]
    return min(limits)


def usable_cores() -> int:
    """The cores that this process may run on, or the share of them that its container may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    older = (_cgroup_settings("cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    quotas = [*map(str.split, _cgroup_settings("cpu", "cpu.max")), *zip(*older, strict=False)]
    shares = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min([cores or 1, *shares])


def _cgroup_settings(controller: str, name: str) -> list[str]:
    """A setting of this process's control group and of each above it: SLURM and systemd nest."""
    folders = [_CGROUP_ROOT, _CGROUP_ROOT / controller]
    with contextlib.suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(place.lstrip("/"))
                folders += [_CGROUP_ROOT / controllers / each for each in (own, *own.parents)]
    settings = []
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(OSError):
            settings.append((folder / name).read_text().strip())
    return settings


def keep_freed_memory() -> None:
    """For a process of our own. glibc hands large arrays back, to fault each page in again."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 2**25)
            mallopt(_M_TRIM_THRESHOLD, 2**27)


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
    return min(free, free_memory()) if file_system_of(folder) in ("tmpfs", "ramfs") else free


def free_memory() -> float:
    """The memory that could be used now, the system's cache included."""
    return min(memory_limit(), _available_memory())


def file_system_of(folder: str) -> str:
    """Its kind, such as 'ext4'; empty where the system does not say."""
    place = os.path.join(os.path.realpath(folder), "")
    above = [(point, kind) for point, kind in _mounts() if place.startswith(point)]
    return max(reversed(above), key=lambda mount: len(mount[0]), default=("", ""))[1]


def _mounts() -> list[tuple[str, str]]:
    try:
        mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines()]
    except OSError:
        return []
    return [(os.path.join(point.replace("\\040", " "), ""), kind) for point, kind in mounts]


def _available_memory() -> float:
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    return math.inf
