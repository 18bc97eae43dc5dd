"""Reads the memory limits of this process's control groups, in both versions of their interface."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cgroup_room(membership: Path, root: Path) -> Iterator[int]:
    """Yields the bytes left under each limit of our cgroup and its ancestors. Page cache counts as free."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            base, files = root, ("memory.max", "memory.current", "")
        elif "memory" in controllers.split(","):
            base, files = root / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (base / level for level in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # not mounted here, or no limit
                limit, usage = (int((group / name).read_text()) for name in files[:2])
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cache = int(stat[f"{files[2]}active_file"]) + int(stat[f"{files[2]}inactive_file"])
                yield limit - usage + cache
