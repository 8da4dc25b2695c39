"""The machine's memory, or a container's share of it."""

from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def host_memory() -> tuple[int, int]:
    """The bytes that are free, and all of them."""
    host = psutil.virtual_memory()
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no cgroup, or a limit of "max"
        return host.available, host.total
    taken = int(usage["anon"]) + int(usage.get("shmem", 0))
    return min(host.available, limit - taken), min(host.total, limit)
