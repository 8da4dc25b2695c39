"""The machine's memory, or the share of it that a container or a service has."""

from pathlib import Path

import psutil

from inspan.core.cgroups import cgroups

# The file of each limit, and the lines of memory.stat with what cannot be reclaimed.
_LIMITS = {
    "memory.max": ("anon", "shmem"),
    "memory.high": ("anon", "shmem"),  # past which the group is all but frozen
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),  # of version 1
}


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """The bytes that are free, and all of them."""
    host = psutil.virtual_memory()
    free, total = host.available, host.total
    for group in cgroups(root, "memory"):
        for file, kinds in _LIMITS.items():
            try:
                if (limit := int((group / file).read_text())) >= host.total:
                    continue
                usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # no such file, or a limit of "max"
                continue
            taken = sum(int(usage.get(kind, 0)) for kind in kinds)
            free, total = min(free, max(limit - taken, 0)), min(total, limit)
    return free, total
