"""What this process may use of the machine. Each answer has a portable default."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_HUGE_PAGE = 2 << 20


def usable_cores() -> int:
    """Physical cores within this process's affinity and CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        siblings = "cpu{}/topology/thread_siblings_list"
        cpus = os.sched_getaffinity(0)
        cores = len({tuple(_words(_CPUS / siblings.format(cpu))) or cpu for cpu in cpus})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def offer_core() -> int:
    """The address of a C function that lets any waiting thread have the caller's core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def available_memory() -> int:
    """Bytes that this process can still take, within its cgroup's limit."""
    available = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=True))
            # Cached file pages count against the limit too, but give way.
            held = int(usage.get("anon") or usage.get("total_rss") or 0)
            available = min(available, max(0, int(limit[0]) - held))
    return available


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed, page-aligned bytes that become resident as they are touched, on huge pages."""
    if os.name == "nt":
        return np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8)[:size]
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    memory = mmap.mmap(-1, max(size, 1) + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE if slack else 0
    if slack and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel without transparent huge pages
            memory.madvise(mmap.MADV_HUGEPAGE, start, size)
    return whole[start : start + size]


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in versions 1 and 2."""
    for entry in _words(_MEMBERSHIP):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
