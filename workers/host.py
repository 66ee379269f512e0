"""The cores and memory that this process may use. A container sees the host's figures, so its own limits count too."""

import os
import sys
from pathlib import Path

import psutil

_KV_SHARE = 1 / 3
"""The pool fills with cached blocks in time, and a host runs other things too."""

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Physical ones: two threads on one core share its arithmetic units."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else psutil.cpu_count()
    cores: int = min(allowed, psutil.cpu_count(logical=False) or allowed)
    if (_CGROUP / "cpu.max").exists() and (quota := (_CGROUP / "cpu.max").read_text().split())[0] != "max":
        cores = min(cores, max(1, int(quota[0]) // int(quota[1])))
    return cores


def free_memory() -> int:
    """In bytes."""
    free: int = psutil.virtual_memory().available
    if (_CGROUP / "memory.max").exists() and (limit := (_CGROUP / "memory.max").read_text().strip()) != "max":
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int(limit) - int(usage["anon"]))
    return free


def default_kv_memory(host_share: float) -> int:
    """For an engine that owns this fraction of the host."""
    return int(free_memory() * _KV_SHARE * host_share)
