"""How many threads this process can keep busy."""

import os
from pathlib import Path

import torch

from inspan.core.cgroups import cgroups


def usable_cores() -> int:
    """PyTorch counts physical cores and obeys OMP_NUM_THREADS, but knows nothing of quotas."""
    limits = [torch.get_num_threads(), cpu_quota(Path("/"))]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return min(limit for limit in limits if limit)


def cpu_quota(root: Path) -> int | None:
    """In whole cores, rounded down: a group that overspends is frozen until its next period."""
    quotas = [quota for group in cgroups(root, "cpu") if (quota := _quota_of(group))]
    return max(1, int(min(quotas))) if quotas else None


def _quota_of(group: Path) -> float | None:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, then 1
        try:
            words = " ".join((group / file).read_text() for file in files).split()
            quota, period = map(int, words)
        except (OSError, ValueError):  # no such file, or a quota of "max"
            continue
        return quota / period if quota > 0 else None
    return None
