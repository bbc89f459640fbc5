"""How much memory this process may use."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def memory_bytes() -> int:
    """The least of the machine's memory, a container's limit and `ulimit -v`."""
    if sys.platform == "win32":
        kibibytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
        return kibibytes.value * 1024
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError, ValueError):  # it says "max" where there is no limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text("ascii")))
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    return min(limits)
