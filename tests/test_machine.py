import ctypes
import os
import platform
from types import SimpleNamespace

import psutil
import pytest

from dunnock import machine

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="describes Linux")


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Eight CPUs, two to a core, and no cgroup limits until a test writes some."""
    for name in ("_CGROUPS", "_MEMBERSHIP", "_CPUS"):
        monkeypatch.setattr(machine, name, tmp_path / name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    write({f"_CPUS/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)})
    return write


def test_cores_are_physical_and_within_the_affinity(host, monkeypatch):
    assert machine.usable_cores() == 4
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 5})
    assert machine.usable_cores() == 2


def test_the_tightest_quota_on_the_way_to_the_root_counts(host):
    host({"_MEMBERSHIP": "0::/pod/box", "_CGROUPS/pod/box/cpu.max": "max 100000"})
    assert machine.usable_cores() == 4
    host({"_CGROUPS/pod/cpu.max": "150000 100000"})
    assert machine.usable_cores() == 2


def test_version_1_quotas_count(host):
    group = "_CGROUPS/cpu,cpuacct"
    host({"_MEMBERSHIP": "3:cpu,cpuacct:/box", f"{group}/cpu.cfs_period_us": "100000"})
    host({f"{group}/cpu.cfs_quota_us": "-1"})
    assert machine.usable_cores() == 4
    host({f"{group}/cpu.cfs_quota_us": "20000"})
    assert machine.usable_cores() == 1


def test_memory_is_the_limit_less_what_cannot_give_way(host, monkeypatch):
    host({"_MEMBERSHIP": "0::/", "_CGROUPS/memory.max": "5000"})
    host({"_CGROUPS/memory.stat": "anon 1200\nfile 3000"})
    assert machine.available_memory() == 3800
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=700))
    assert (machine.available_memory(), machine.memory_with_swap()) == (3800, 4500)
    host({"_CGROUPS/memory.swap.max": "0"})
    assert machine.memory_with_swap() == 3800


def pretend_macos(monkeypatch, known, reported):
    """A stand-in for macOS's C library, which follows sysctlbyname's manual page."""
    pointers = (ctypes.POINTER(kind) for kind in (ctypes.c_int32, ctypes.c_size_t))

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *pointers, ctypes.c_void_p, ctypes.c_size_t)
    def sysctlbyname(name, value, size, *new):
        if reported is None or (name, size[0]) != (known, 4):
            return -1
        value[0] = reported
        return 0

    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))


@pytest.mark.parametrize(("reported", "threads"), [(3, 3), (6, 4), (None, 4)])
def test_a_mac_leaves_out_its_efficiency_cores(host, monkeypatch, reported, threads):
    pretend_macos(monkeypatch, b"hw.perflevel0.physicalcpu", reported)
    assert (machine.usable_cores(), machine.default_threads()) == (4, threads)


@pytest.mark.parametrize("reported", [1, 0, None])
def test_a_mac_is_asked_whether_it_has_i8mm(monkeypatch, reported):
    pretend_macos(monkeypatch, b"hw.optional.arm.FEAT_I8MM", reported)
    assert machine.has_arm_matrix_multiply() == (reported == 1)


@pytest.mark.parametrize(("present", "has"), [({43}, False), ({43, 66}, True), ({43, 57}, True)])
def test_windows_is_asked_whether_it_has_i8mm(monkeypatch, present, has):
    """The numbers are those of winnt.h: the dot product, i8mm, and i8mm as a part of SVE."""
    kernel32 = SimpleNamespace(IsProcessorFeaturePresent=lambda feature: int(feature in present))
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    assert machine.has_arm_matrix_multiply() == has


@pytest.mark.parametrize("size", [0, 100, 5 << 20])
def test_allocations_are_zeroed_and_aligned(size):
    memory = machine.allocate(size)
    assert len(memory) == size and not memory.any()
    assert memory.ctypes.data % (2 << 20 if size > 100 else 4096) == 0


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc holds on to it")
def test_memory_that_was_freed_in_small_pieces_goes_back_to_the_system():
    pieces = [b"x" * size for size in [50_000] * 2000]
    del pieces[::2]  # the others keep the heap from shrinking by itself
    before = psutil.Process().memory_info().rss
    machine.release_freed_memory()
    assert before - psutil.Process().memory_info().rss > 25e6
