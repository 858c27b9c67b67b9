"""What this process may use of the machine. Each answer has a portable default."""

import ctypes
import math
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_HUGE_PAGE = 2 << 20
_AT_HWCAP, _HWCAP_ASIMDDP, _AT_HWCAP2, _HWCAP2_I8MM = 16, 1 << 20, 26, 1 << 13  # Linux's names
_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43  # Windows' names, as are the next
_PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE, _PF_ARM_SVE_I8MM_INSTRUCTIONS_AVAILABLE = 66, 57
_MEM_COMMIT, _MEM_RESERVE, _MEM_RELEASE, _PAGE_READWRITE = 0x1000, 0x2000, 0x8000, 4

# How long a thread sleeps while it waits for a slower one. Windows would round any sleep up to a
# tick of its timer, by default 15.6 ms, so there the thread only yields its core.
NAP_MICROSECONDS = 0 if sys.platform == "win32" else 50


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


def default_threads() -> int:
    """One for each usable core, less a Mac's efficiency cores, which every step would wait for."""
    cores = usable_cores()
    if sys.platform == "darwin":
        cores = min(cores, _sysctl(b"hw.perflevel0.physicalcpu") or cores)  # since macOS 12
    return cores


def _sysctl(name: bytes) -> int:
    """One of macOS's 32-bit values, or 0 if it has none of that name."""
    value, size = ctypes.c_int32(), ctypes.c_size_t(4)
    places = ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    ctypes.CDLL(None).sysctlbyname(name, *places)
    return value.value


def has_arm_dot_product() -> bool:
    """Whether this 64-bit Arm CPU has `sdot`, as its system reports it."""
    if sys.platform == "win32":
        feature = _PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(feature))
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    return sys.platform == "darwin"  # every Apple chip has it


def has_arm_matrix_multiply() -> bool:
    """Whether this 64-bit Arm CPU has `smmla`, of the i8mm extension, as its system reports it."""
    if sys.platform == "win32":  # which has a name for it alone, and an older one within SVE
        features = _PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE, _PF_ARM_SVE_I8MM_INSTRUCTIONS_AVAILABLE
        return any(map(ctypes.windll.kernel32.IsProcessorFeaturePresent, features))
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP2)) & _HWCAP2_I8MM)
    return sys.platform == "darwin" and bool(_sysctl(b"hw.optional.arm.FEAT_I8MM"))


def yield_function() -> int:
    """The address of the C function that yields the calling thread's core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def available_memory() -> int:
    """Bytes that this process can still take without swapping, within its limits."""
    return _within_limits(psutil.virtual_memory().available, swap=0)


def memory_with_swap() -> int:
    """Bytes that this process can take at all."""
    memory = psutil.virtual_memory()
    # macOS makes room by compressing other programs, and adds swap space as it needs it.
    free = memory.total if sys.platform == "darwin" else memory.available
    try:
        swap = psutil.swap_memory().free
    except RuntimeError:  # on Windows, with its performance counters switched off
        swap = 0
    return _within_limits(free, swap)


def _within_limits(free: int, swap: int) -> int:
    available = free + swap
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=True))
            # Cached file pages count against the limit too, but are evicted when needed.
            held = int(usage.get("anon") or usage.get("total_rss") or 0)
            swap = min([swap, *map(int, filter(str.isdigit, _words(group / "memory.swap.max")))])
            available = min(available, max(0, int(limit[0]) - held) + swap)
    if sys.platform == "linux":
        process = psutil.Process()
        if (space := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            available = min(available, max(0, space - process.memory_info().vms))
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


class Reservation:
    """Like `allocate`, for memory of which only the start may ever be used.

    Windows charges memory against its commit limit when it is allocated, not when it is touched,
    and other programs then go without. There, only the first `usable` bytes may be touched.
    """

    def __init__(self, size: int) -> None:
        if sys.platform != "win32":
            self.memory, self.usable = allocate(size), size
            return
        address = _virtual_alloc(None, max(size, 1), _MEM_RESERVE)
        owner = (ctypes.c_uint8 * size).from_address(address)
        release = ctypes.c_void_p(address), ctypes.c_size_t(0), _MEM_RELEASE
        weakref.finalize(owner, ctypes.windll.kernel32.VirtualFree, *release).atexit = False
        self.memory, self.usable = np.frombuffer(owner, np.uint8), 0

    def commit(self, size: int) -> None:
        """Make at least the first `size` bytes usable."""
        if size > self.usable:
            size = min(size + _HUGE_PAGE, len(self.memory))
            _virtual_alloc(self.memory.ctypes.data + self.usable, size - self.usable, _MEM_COMMIT)
            self.usable = size


def _virtual_alloc(address: int | None, size: int, action: int) -> int:
    types = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32, ctypes.c_uint32
    system: Any = ctypes  # mypy knows these names only when it runs on Windows
    function = system.WINFUNCTYPE(ctypes.c_void_p, *types)(("VirtualAlloc", system.windll.kernel32))
    if not (start := function(address, size, action, _PAGE_READWRITE)):
        raise MemoryError(f"Windows has no memory for {size:,} more bytes")
    return int(start)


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


def release_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, which after large work is a gigabyte."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
