"""What this machine has to compute with, found without importing a framework."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from abn_core.errors import UsageError

CORES_VARIABLE = "ABN_CORES"
_MAX_WORKERS = 8
_CGROUP_ROOT, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)  # major and minor, from cuda.h


def _cgroup_folders() -> Iterator[Path]:
    """This process's control group and those above it, as a limit on any of them holds."""
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / each for each in (own, *own.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:
        return ""


def _quota_cores(folder: Path) -> float:
    version_1 = f"{_text(folder / 'cpu.cfs_quota_us')} {_text(folder / 'cpu.cfs_period_us')}"
    words = (_text(folder / "cpu.max") or version_1).split()
    return int(words[0]) / int(words[1]) if words and words[0].isdecimal() else math.inf


def usable_cores() -> int:
    """The least of the affinity mask, a container's quota, and `ABN_CORES`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    given = os.environ.get(CORES_VARIABLE) or str(cores)
    if not given.isdecimal():
        raise UsageError(f"{CORES_VARIABLE} is {given!r}. Set it to a whole number of cores.")
    return max(1, math.ceil(min(cores, int(given), *map(_quota_cores, _cgroup_folders()))))


@cache
def processor_flags() -> frozenset[str]:
    lines = _text(Path("/proc/cpuinfo")).splitlines()
    return frozenset(next((line.split() for line in lines if line.startswith(("flags", "Features"))), ()))


def has_bf16() -> bool:
    """Whether the processor multiplies bf16 itself; emulated, it is slower than fp32."""
    return bool(processor_flags() & {"avx512_bf16", "amx_bf16"})


def cpu_workers() -> int:
    """Several batches on few cores each: no thread then waits for one that a decoder has displaced."""
    cores = usable_cores()
    return cores if cores < 4 else min(cores // 2, _MAX_WORKERS)


def release_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, which after loading a model is hundreds of megabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def gpu_name() -> str | None:
    """The first visible GPU and its architecture, such as 'NVIDIA L4 (SM 8.9)'."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device, name, major, minor = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    driver.cuDeviceGetName(name, len(name), device)
    for value, attribute in zip((major, minor), _COMPUTE_CAPABILITY_ATTRIBUTES, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
    return f"{name.value.decode()} (SM {major.value}.{minor.value})"
