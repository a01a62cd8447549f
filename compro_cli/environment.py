"""Environment variables that dependencies read once, on import. This module imports only the standard library."""

import math
import os
import sys
from pathlib import Path

_TELEMETRY_OPT_OUTS = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",  # For huggingface_hub, hf_xet and transformers.
    "RAY_USAGE_STATS_ENABLED": "0",
}
_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
# The files that hold the quota and then the period, in cgroup v2 and in cgroup v1.
_CPU_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def set_environment_defaults() -> None:
    """Disable telemetry, and limit thread pools to the CPU quota. A variable that the user has set is kept."""
    for name, value in _TELEMETRY_OPT_OUTS.items():
        os.environ.setdefault(name, value)
    cpu_quota = read_cpu_quota()
    if cpu_quota is not None:
        os.environ.setdefault("OMP_NUM_THREADS", str(cpu_quota))  # torch, OpenBLAS and Arrow read it.


def count_affinity_cores() -> int:
    """Return the number of cores in this process's affinity mask, which Slurm and taskset restrict."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def read_cpu_quota() -> int | None:
    """Return the container's CPU quota in cores, rounded up, or None unless it is lower than the affinity mask's."""
    for file_names in _CPU_QUOTA_FILES:
        try:
            quota, period = " ".join((_CGROUP_DIRECTORY / name).read_text() for name in file_names).split()
        except (OSError, ValueError):
            continue
        if quota.isdigit():  # An unlimited quota is "max" or "-1".
            core_count = math.ceil(int(quota) / int(period))
            return core_count if core_count < count_affinity_cores() else None
    return None
