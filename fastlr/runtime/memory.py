"""How much memory and CPU time this process may count on, and how it keeps to that."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller. Version 2 of control groups has only the one with no name.
_MEMORY_FILES = {"": ["memory.max"], "memory": ["memory.limit_in_bytes"]}
_CPU_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LEAST_DEFAULT = 1 << 28


def _group_limits(files: dict[str, list[str]]) -> Iterator[list[int]]:
    """Yield the numbers in these files, for this control group and each above it."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for controller in files.keys() & controllers.split(","):
            for folder in group, *group.parents:
                with contextlib.suppress(OSError, ValueError):  # no limit is "max", or no file
                    texts = [
                        (_GROUPS / controller / folder / x).read_text() for x in files[controller]
                    ]
                    yield list(map(int, " ".join(texts).split()))


@functools.cache
def cpu_quota() -> int:
    """Return the most cores that a container may keep busy. joblib counts them alike, but is slow
    to import."""
    quotas = (-(-time // period) for time, period in _group_limits(_CPU_FILES) if time > 0)
    return min(quotas, default=sys.maxsize)


@functools.cache
def _machine_limit() -> int:
    """Return half of all memory, and no more than is free. That is rounded down to a power of two,
    so that one run gets the budget of the next."""
    memory = psutil.virtual_memory()
    free = max(1 << memory.available.bit_length() - 1, _LEAST_DEFAULT)
    return min(free, min([memory.total, *(x for (x,) in _group_limits(_MEMORY_FILES))]) // 2)


def default_memory() -> int:
    """Return a budget that leaves room for other programs, within what the container and `ulimit
    -v` allow."""
    allowed = _machine_limit()
    with contextlib.suppress(ImportError):  # Windows has no such limit
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
            allowed = min(allowed, limit * 3 // 8)
    return allowed


def share_one_heap() -> None:
    """Make Arrow and all threads share one heap, which takes 100 MB off a peak. This holds for the
    whole process, and for Arrow only if that is not yet imported."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)


def reuse_freed() -> None:
    """Keep freed arrays for the next part, in the whole process. Each part would otherwise get
    fresh pages from the system, which takes a third of the time of reading a table."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def give_back_freed() -> None:
    """Return freed memory to the system. The heap would keep gaps that no large array can use."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
