"""The control groups through which a container or a service manager limits this process."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our groups and their ancestors. A container may see its own group as the topmost."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))
