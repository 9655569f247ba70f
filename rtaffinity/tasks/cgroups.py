"""What the content of /proc/PID/cgroup says of a process's unit and container."""

import re
from dataclasses import dataclass
from functools import lru_cache

_UNIT_SUFFIXES = (".service", ".scope", ".socket", ".mount", ".swap")
# The systemd and cgroupfs drivers of both engines. Podman's monitor, libpod-conmon-ID, is not inside.
_CONTAINER = re.compile(r"/(?:docker[-/]|libpod-(?:payload-)?)([0-9a-f]{64})\b")
# Placement makes its cpusets inside a process's own cgroup, where the process still counts as being.
_OUR_CPUSET = re.compile(r"/rtaffinity-[0-9a-f]{8}-.*")
_USER = re.compile(r"/user-(\d+)\.slice/")


@dataclass(frozen=True)
class Cgroups:
    paths: tuple[tuple[str, str], ...] = ()
    """Each hierarchy's controllers (empty for v2), and the path in it."""
    slices: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    """The system's unit and, if that is a user's service manager, the user's unit."""
    container_id: str | None = None
    uid: int | None = None
    """The user in whose slice the process runs."""


@lru_cache(maxsize=1024)
def parse_cgroups(content: str) -> Cgroups:
    lines = re.findall(r"^\d+:([^:\n]*):(.*)$", content, re.MULTILINE)
    paths = {hierarchy: _OUR_CPUSET.sub("", path) or "/" for hierarchy, path in lines}
    slices, units = [], []
    for part in paths.get("name=systemd", paths.get("", "")).split("/")[1:]:
        name = part.removeprefix("_")  # systemd's escape for names that the kernel might use.
        if name.endswith(".slice"):
            slices.append(name)
            continue
        if name.endswith(_UNIT_SUFFIXES):
            units.append(name)
        # What lies below any other unit is its own affair, such as a container's systemd.
        if not name.startswith("user@"):
            break
    container, user = _CONTAINER.search(content), _USER.search(content)
    return Cgroups(
        tuple(paths.items()),
        tuple(slices),
        tuple(units),
        container[1] if container else None,
        int(user[1]) if user else None,
    )
