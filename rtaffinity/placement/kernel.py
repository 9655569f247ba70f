"""Threads, their masks and the kernel's one-value files."""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from rtaffinity.cpulist import format_cpu_list, parse_cpu_list
from rtaffinity.tasks.procfs import TICKS_PER_S, Procfs, Stat

Mask = frozenset[int]

CPU_DIR = Path("/sys/devices/system/cpu")
PROC = Procfs()
GONE = (FileNotFoundError, ProcessLookupError)
_PF_EXITING = 0x4

# Thousands of threads have a handful of masks between them, and one of 256 CPUs takes 8 KB.
parse_mask = lru_cache(maxsize=1024)(parse_cpu_list)
format_mask = lru_cache(maxsize=1024)(format_cpu_list)


@lru_cache(maxsize=1024)
def _shared(mask: Mask) -> Mask:
    return mask


def is_old_kernel() -> bool:
    """From Linux 6.2 on, a thread's requested mask is remembered through changes of its cpuset."""
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 2)


def read_birth(tid: int) -> Stat | None:
    return PROC.stat(tid, tid)


def has_exited(birth: Stat) -> bool:
    """A thread on its way out no longer follows its cgroup."""
    return birth.is_dead or bool(birth.flags & _PF_EXITING)


def runs(tid: int, start_ticks: int) -> bool:
    birth = read_birth(tid)
    return birth is not None and birth.start_ticks == start_ticks and not has_exited(birth)


def now_ticks() -> int:
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS_PER_S)


def list_ids(folder: str) -> dict[int, int]:
    """The ids in /proc or /proc/PID/task, each with its inode.

    An id that is reused gets a new inode, so an unchanged one saves reading the start time again.
    """
    try:
        with os.scandir(folder) as entries:
            return {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
    except GONE:
        return {}


def get_mask(tid: int) -> Mask | None:
    """The online CPUs that a thread may run on, or None if it is gone."""
    try:
        return _shared(frozenset(os.sched_getaffinity(tid)))
    except ProcessLookupError:
        return None


def online_cpus() -> Mask:
    return read_cpus(CPU_DIR / "online")


def possible_cpus() -> Mask:
    return read_cpus(CPU_DIR / "possible")


def inodes(paths: Iterable[Path]) -> list[int]:
    """Those of the files that exist. The kernel gives a file that it makes anew another inode."""
    found = []
    for path in paths:
        with suppress(OSError):
            found.append(path.stat().st_ino)
    return found


def cpu_landmarks() -> list[int]:
    """These change when a CPU goes offline, even if it is back by now."""
    return inodes(CPU_DIR / f"cpu{cpu}/topology" for cpu in sorted(online_cpus()))


def read_cpus(path: Path) -> Mask:
    return parse_mask(read_file(path))


def read_file(path: Path | str) -> str:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - a Path would double the cost per thread.
        return os.fsdecode(file.read())


def write_file(path: Path, value: object) -> None:
    """One unbuffered write, so that the kernel's refusal is raised here."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, f"{value}\n".encode())
    finally:
        os.close(descriptor)
