"""The hierarchy that has the cpuset controller, v1 or v2. A cgroup is its path from the mount point."""

import errno
import os
import posixpath
import re
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rtaffinity.placement.kernel import GONE, Mask, format_mask, read_cpus, read_file, write_file

_REMOVAL_PATIENCE_S = 2.0


def own_prefix(run_dir: Path) -> str:
    """How the names of one instance's cpusets begin."""
    return f"rtaffinity-{zlib.crc32(bytes(run_dir.resolve())):08x}-"


def ancestors(cgroup: str) -> list[str]:
    """From the root down to the cgroup itself."""
    return [cgroup] if cgroup == "/" else [*ancestors(posixpath.dirname(cgroup)), cgroup]


@dataclass(frozen=True)
class Hierarchy:
    mount: Path
    version: int
    prefix: str
    mounted_cgroup: str = "/"
    """A container may be shown only its own part of the tree."""

    @classmethod
    def find(cls, run_dir: Path) -> "Hierarchy | None":
        for line in read_file("/proc/self/mountinfo").splitlines():
            before, _, after = line.partition(" - ")
            mounted_cgroup, mount = before.split()[3:5]
            kind, *_, options = after.split()
            if kind == "cgroup" and "cpuset" in options.split(",") and Path(mount, "cpuset.cpus").exists():
                return cls(Path(mount), 1, own_prefix(run_dir), mounted_cgroup)
            if kind == "cgroup2":
                with suppress(OSError):
                    if "cpuset" in read_file(f"{mount}/cgroup.controllers").split():
                        return cls(Path(mount), 2, own_prefix(run_dir), mounted_cgroup)
        return None

    def folder(self, cgroup: str) -> Path:
        return self.mount / cgroup.lstrip("/")

    def cgroup_of(self, tid: int) -> str | None:
        """None if the thread is gone, or outside what is mounted."""
        try:
            if self.version == 1:
                path = read_file(f"/proc/{tid}/cpuset")
            else:
                path = ("\n" + read_file(f"/proc/{tid}/cgroup")).partition("\n0::")[2]
        except GONE:
            return None
        path, top = path.rstrip("\n"), self.mounted_cgroup.rstrip("/")
        if not f"{path}/".startswith(f"{top}/") or path.startswith("/.."):
            return None
        return path.removeprefix(top) or "/"

    def cgroup_of_any(self, tids: Iterable[int]) -> str | None:
        return next(filter(None, map(self.cgroup_of, tids)), None)

    def own_cpuset(self, home: str, task: str) -> str:
        """Task names are the user's text: the name shows what is harmless of it, and a checksum."""
        readable = re.sub(r"[^A-Za-z0-9_]+", "_", task)[:32]
        return posixpath.join(home, f"{self.prefix}{readable}-{zlib.crc32(ascii(task).encode()):08x}")

    def is_own(self, cgroup: str) -> bool:
        return posixpath.basename(cgroup).startswith(self.prefix)

    def home(self, cgroup: str) -> str:
        """Where a thread was before us. Our cpusets lie directly below that, so its limits still hold."""
        return posixpath.dirname(cgroup) if self.is_own(cgroup) else cgroup

    def effective_cpus(self, cgroup: str) -> Mask:
        """On v2 a cgroup without the controller has the CPUs of its nearest ancestor with it."""
        name = "cpuset.effective_cpus" if self.version == 1 else "cpuset.cpus.effective"
        while cgroup != "/":
            with suppress(OSError):
                return read_cpus(self.folder(cgroup) / name)
            cgroup = posixpath.dirname(cgroup)
        return read_cpus(self.mount / name)

    def tids(self, cgroup: str) -> set[int]:
        return self._ids(self._threads_file(cgroup))

    def pids(self, cgroup: str) -> set[int]:
        return self._ids(self.folder(cgroup) / "cgroup.procs")

    def children(self, cgroup: str) -> list[Path]:
        folder = self.folder(cgroup)
        with suppress(OSError):
            if folder.stat().st_nlink > 2:
                return [path for path in folder.iterdir() if path.is_dir()]
        return []

    def reserved_cpus(self, folder: Path) -> Mask:
        """Those of an exclusive cpuset or a partition. A sibling's overlap fails on v1, and ends it on v2."""
        name = "cpuset.cpu_exclusive" if self.version == 1 else "cpuset.cpus.partition"
        with suppress(OSError):  # It has no controller, or was removed just now.
            if read_file(folder / name) in ("1\n", "root\n", "isolated\n"):
                return read_cpus(folder / "cpuset.cpus")
        return frozenset()

    def has_controller(self, cgroup: str) -> bool:
        return (self.folder(cgroup) / "cpuset.cpus").exists()

    def lacking_controller(self, home: str) -> list[str]:
        """The cgroups that must turn cpuset on before a child of `home` has it, parents first."""
        return [] if self.version == 1 else [path for path in ancestors(home) if not self.hands_down(path)]

    def hands_down(self, cgroup: str) -> bool:
        try:
            return "cpuset" in read_file(self.folder(cgroup) / "cgroup.subtree_control").split()
        except FileNotFoundError:
            return False

    def enable(self, cgroup: str) -> None:
        write_file(self.folder(cgroup) / "cgroup.subtree_control", "+cpuset")

    def disable(self, cgroup: str) -> None:
        """Turn the controller off again, unless someone else has begun to rely on it."""
        if self.hands_down(cgroup) and not any(
            read_cpus(child / "cpuset.cpus")
            or read_file(child / "cpuset.mems").strip()
            or "cpuset" in read_file(child / "cgroup.subtree_control").split()
            for child in self.children(cgroup)
        ):
            write_file(self.folder(cgroup) / "cgroup.subtree_control", "-cpuset")

    def create(self, cgroup: str) -> None:
        folder = self.folder(cgroup)
        if not folder.exists():
            folder.mkdir()
        if self.version == 1:
            # The parent's balancing covers its children. Their own would undo someone's shielding,
            # and have the scheduler's domains rebuilt at each change of CPUs.
            mems = read_file(folder.parent / "cpuset.mems")
            for name, value in (("cpuset.mems", mems), ("cpuset.sched_load_balance", "0\n")):
                if read_file(folder / name) != value:
                    write_file(folder / name, value.strip())
        elif (folder.parent / "cgroup.type").exists() and read_file(folder / "cgroup.type") != "threaded\n":
            # Below the root, only a threaded child may hold processes while its parent does.
            write_file(folder / "cgroup.type", "threaded")

    def set_cpus(self, cgroup: str, cpus: Mask) -> None:
        write_file(self.folder(cgroup) / "cpuset.cpus", format_mask(cpus))

    def move(self, pid: int, cgroup: str) -> None:
        write_file(self.folder(cgroup) / "cgroup.procs", pid)

    def remove(self, cgroup: str) -> None:
        """Whatever is still inside goes to the parent. A thread that is exiting has to be waited for."""
        give_up = time.monotonic() + _REMOVAL_PATIENCE_S
        while True:
            for tid in self.tids(cgroup):
                with suppress(ProcessLookupError):
                    self.move(tid, self.home(cgroup))
            try:
                return self.folder(cgroup).rmdir()
            except FileNotFoundError:
                return None
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > give_up:
                    raise
            time.sleep(0.005)

    def find_own(self) -> list[str]:
        folders = (Path(folder) for folder, _, _ in os.walk(self.mount))
        return [f"/{folder.relative_to(self.mount)}" for folder in folders if self.is_own(folder.name)]

    def _threads_file(self, cgroup: str) -> Path:
        return self.folder(cgroup) / ("tasks" if self.version == 1 else "cgroup.threads")

    @staticmethod
    def _ids(path: Path) -> set[int]:
        try:
            return set(map(int, read_file(path).split()))
        except OSError:  # The cgroup is gone, or going.
            return set()
