"""How many cores the process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads(root: Path = Path("/")) -> int:
    """A container sees all the host's cores, but is stopped once it has used its share of time."""
    return min([usable_cores(), *(math.ceil(cores) for cores in _quotas(root) if cores > 0)])


def _quotas(root: Path) -> Iterator[float]:
    """Of Linux's control groups, in either version: the process's own, and all above them."""
    try:
        memberships = (root / "proc/self/cgroup").read_text("utf-8", "surrogateescape").splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = PurePosixPath(path.lstrip("/"))
        for each in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / each
            with suppress(OSError, ValueError):  # the group is hidden, or its quota is "max"
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                yield int(quota) / int(period)
