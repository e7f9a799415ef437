"""What this machine has to compute with, found without importing a framework."""

import ctypes
import os
import sys
from functools import cache

_COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)  # major and minor, from cuda.h


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_workers() -> int:
    """Two batches on half the cores each: no thread then waits for one that the decoder has displaced."""
    return 1 if usable_cores() % 2 else 2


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
