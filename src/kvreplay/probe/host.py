"""This machine's processor, and how busy it is."""

import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path


def processor_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    return platform.processor() or platform.machine() or "cpu"


def load_share() -> float:
    """The last minute's load average for each processor; 0 where the system does not say."""
    if sys.platform != "win32":
        with suppress(OSError):
            return os.getloadavg()[0] / (os.cpu_count() or 1)
    return 0.0
