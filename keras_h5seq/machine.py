"""What this machine allows: memory, cores, open files and room on disk."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from keras_h5seq import system

BUDGET_VARIABLE = "KERAS_H5SEQ_LOOKAHEAD_BYTES"
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# In version 2 of control groups and in version 1: the limit, the use, and the prefix of the
# statistics that include groups below. Past `memory.high`, a process is slowed almost to a halt.
_CGROUP_MEMORY = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
# Version 1 gives a number above this for a group that has no limit.
_NO_LIMIT = 2**62
_SURELY_FREE = 2**24
_IN_MEMORY = ("tmpfs", "ramfs")
_LOCAL = (
    *_IN_MEMORY,
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "overlay"),
    *("apfs", "hfs", "ntfs", "ntfs3", "refs", "exfat", "vfat"),
)

# File systems whose bytes come over a network. Any FUSE program counts too, but for these few.
_NETWORK = (
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "afpfs", "webdav", "ceph"),
    *("lustre", "gpfs", "beegfs", "panfs", "wekafs", "fuse", "macfuse", "osxfuse", "remote"),
)
_LOCAL_FUSE = ("fuse.fuse-overlayfs", "fuse.squashfuse", "fuse.squashfuse_ll", "fuse.fuse2fs")

_assumed: dict[str, int] = {}


@contextlib.contextmanager
def limits(**assumed: int) -> Iterator[None]:
    """Assume other values for `memory`, `free_memory`, `disk`, `handles` or `cores`.

    For tests and benchmarks. Forked workers inherit them.
    """
    global _assumed
    before = _assumed
    _assumed = before | assumed
    try:
        yield
    finally:
        _assumed = before


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 1000 or unit == "TB":
            break
        nbytes /= 1000
    if unit == "B":
        return f"{nbytes:,.0f} B"
    return f"{nbytes:,.1f} {unit}"


def memory_limit() -> float:
    """The bytes that this process could ever hold."""
    return _assumed.get("memory") or _memory_limit()


@functools.cache
def _memory_limit() -> float:
    allowed = (limit for limit, _ in _cgroup_memory())
    return float(min(psutil.virtual_memory().total, system.soft_limit("RLIMIT_AS"), *allowed))


def free_memory() -> float:
    """The memory that could be used now, the page cache included."""
    if "free_memory" in _assumed:
        return _assumed["free_memory"]
    unused = (max(0, limit - used) for limit, used in _cgroup_memory())
    return float(min(memory_limit(), psutil.virtual_memory().available, *unused))


def given_budget() -> int | None:
    """The bytes for rows that are read ahead, if the user has set them."""
    given = os.environ.get(BUDGET_VARIABLE)
    if given is None:
        return None
    if not given.isdigit():
        raise ValueError(f"{BUDGET_VARIABLE} must be a number of bytes, but is {given!r}.")
    return int(given)


def memory_budget() -> int:
    """The bytes that rows which are read ahead may take, however little memory is free."""
    given = given_budget()
    if given is not None:
        return given
    return int(memory_limit() / 8)


def require_memory(nbytes: int, what: str, remedy: str) -> None:
    """Refuse up front what would otherwise end with the system killing the process."""
    if nbytes > memory_limit():
        raise ValueError(
            f"{what} needs {format_size(nbytes)} of memory, but the limit on this machine is "
            f"{format_size(memory_limit())}. {remedy}"
        )


def is_surely_free(nbytes: int) -> bool:
    """Whether so few bytes are not worth the look at free memory, which takes 0.3 ms."""
    return nbytes <= min(_SURELY_FREE, _assumed.get("free_memory", _SURELY_FREE), memory_limit())


def require_free_memory(nbytes: int, what: str, remedy: str) -> None:
    """As `require_memory`, for what must fit beside all that is in memory now."""
    if not is_surely_free(nbytes) and nbytes > (free := free_memory()):
        raise ValueError(
            f"{what} needs {format_size(nbytes)} of memory, but only {format_size(free)} is free. "
            f"{remedy}"
        )


def usable_cores() -> int:
    """The cores that this process may run on, or the share of them that its container may use."""
    if hasattr(os, "sched_getaffinity"):
        allowed = [len(os.sched_getaffinity(0))]
    else:
        allowed = [os.cpu_count() or 1]
    for folder in _cgroups("cpu"):
        version_1 = [_text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = _text(folder / "cpu.max").split() or version_1
        if quota.isdigit():
            allowed.append(math.ceil(int(quota) / int(period)))
    return _assumed.get("cores") or min(allowed)


def handle_budget() -> int:
    """How many files the package may hold open, leaving most of `ulimit -n` to the program."""
    # Well under 1024 whatever the limit, since `select` cannot watch descriptors beyond that.
    allowed = min(512, system.soft_limit("RLIMIT_NOFILE") / 4)
    return _assumed.get("handles") or max(4, int(allowed))


def free_space(folder: str, reclaimable: int = 0) -> float:
    """The free bytes in `folder`, plus `reclaimable`. A tmpfs is bounded by free memory too."""
    free: float = shutil.disk_usage(folder).free
    if _file_system_of(folder) in _IN_MEMORY:
        free = min(free, free_memory())
    return _assumed.get("disk", free + reclaimable)


def may_be_shared(folder: str) -> bool:
    """Whether other hosts might write in `folder`: its file system is no known local kind."""
    return _file_system_of(folder) not in _LOCAL


def is_mounted(path: str) -> bool:
    """Whether a file or a folder is on a network mount."""
    kind = _file_system_of(path)
    return kind in _NETWORK or (kind.startswith("fuse.") and kind not in _LOCAL_FUSE)


@functools.lru_cache(maxsize=64)
def _file_system_of(folder: str) -> str:
    """A name such as 'ext4'; empty where the system does not say."""
    path = os.path.join(os.path.realpath(folder), "")
    kinds = {"": ""}  # by each mount point above the folder
    for mount in psutil.disk_partitions(all=True):
        if not path.startswith(os.path.join(mount.mountpoint, "")):
            continue
        kinds[mount.mountpoint] = mount.fstype
        # Windows gives a network drive the kind of the disk behind it.
        if "remote" in mount.opts.split(","):
            kinds[mount.mountpoint] = "remote"
    innermost = max(kinds, key=len)
    return kinds[innermost].lower()


def _cgroup_memory() -> Iterator[tuple[int, int]]:
    """Each control group's limit, and what it uses that is not page cache."""
    for folder in _cgroups("memory"):
        for limit_name, used_name, prefix in _CGROUP_MEMORY:
            limit = _text(folder / limit_name)
            if not limit.isdigit():
                continue
            stats = dict(map(str.split, _text(folder / "memory.stat").splitlines()))
            # In version 1, this includes the limits of the groups above, which a container hides.
            limit = stats.get("hierarchical_memory_limit", limit)
            if int(limit) < _NO_LIMIT:
                cached = [stats.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive")]
                used = int(_text(folder / used_name) or 0)
                yield int(limit), used - sum(map(int, cached))


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's control group and of each above it: SLURM and systemd nest."""
    folders = [_CGROUP_ROOT, _CGROUP_ROOT / controller]
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, place = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(place.lstrip("/"))
            folders += [_CGROUP_ROOT / controllers / group for group in (own, *own.parents)]
    return list(dict.fromkeys(folders))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
