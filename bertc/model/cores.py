"""Counting usable CPU cores. This module does not import torch."""

import math
import os
from pathlib import Path


def count_physical_cores() -> int:
    """Return the number of physical cores available to this process. More threads only add contention."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings_path = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    core_count = len(
        {_read_optional_file(siblings_path.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)}
    )
    quota, period = (_read_optional_file("/sys/fs/cgroup/cpu.max") or "max 1").split()
    return core_count if quota == "max" else min(core_count, math.ceil(int(quota) / int(period)))


def _read_optional_file(path: str) -> str:
    return Path(path).read_text("ascii") if Path(path).exists() else ""
