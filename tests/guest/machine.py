"""The guest's systemd, CPUs and threads, seen without the product's help."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from rtaffinity.cpulist import parse_cpu_list
from tests.placement.subjects import PROGRAM, Subject

CGROUPS = Path("/sys/fs/cgroup")
UNITS = Path("/etc/systemd/system")


def sh(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout.strip()


def cpus_in(path):
    return parse_cpu_list(Path(path).read_text())


def isolated_cpus():
    return cpus_in("/sys/devices/system/cpu/isolated")


def set_online(cpu, online):
    Path(f"/sys/devices/system/cpu/cpu{cpu}/online").write_text(str(int(online)))


def user_masks(except_pids=()):
    """The mask of every user-space thread, by id and name."""
    found = {}
    for task in Path("/proc").glob("[0-9]*/task/*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if int(task.parts[2]) not in except_pids and (task / "cmdline").read_bytes():
                found[int(task.name), (task / "comm").read_text().strip()] = os.sched_getaffinity(
                    int(task.name)
                )
    return found


class Service(Subject):
    """A subject that is the main process of a service, and takes its orders through two FIFOs."""

    def __init__(self, name, *settings, transient=False):
        self.unit, self.children = f"{name}.service", []
        self._fifos = [Path(f"/run/{name}.{end}") for end in ("in", "out")]
        for fifo in self._fifos:
            os.mkfifo(fifo)
        self.orders, self.answers = (
            os.fdopen(os.open(fifo, os.O_RDWR), mode) for fifo, mode in zip(self._fifos, "wr", strict=True)
        )
        settings = (
            f"StandardInput=file:{self._fifos[0]}",
            f"StandardOutput=file:{self._fifos[1]}",
            *settings,
        )
        if transient:
            sh(f"systemd-run -q -u {self.unit} -p {' -p '.join(settings)} {' '.join(PROGRAM)}")
        else:
            (UNITS / self.unit).write_text(
                "\n".join(["[Service]", f"ExecStart={' '.join(PROGRAM)}", *settings, ""])
            )
            sh(f"systemctl start {self.unit}")
        self.pid = self.answer()

    def restart(self):
        sh(f"systemctl restart {self.unit}")
        self.pid, self.children = self.answer(), []

    def show(self, name):
        return sh(f"systemctl show --value -p {name} {self.unit}")

    def settings(self):
        """All that systemd knows of its CPUs, and the files that it comes from."""
        drop_ins = sorted(Path("/run/systemd").glob(f"*/{self.unit}.d/**/"))
        return (
            sorted(
                sh(f"systemctl show -p AllowedCPUs,DropInPaths,NeedDaemonReload {self.unit}").splitlines()
            ),
            {folder: {file.name: file.read_text() for file in folder.iterdir()} for folder in drop_ins},
        )

    @staticmethod
    def remove(services):
        if services:
            sh(f"systemctl stop {' '.join(service.unit for service in services)} || true")
        for service in services:
            service.orders.close()
            service.answers.close()
            for file in (*service._fifos, UNITS / service.unit):
                file.unlink(missing_ok=True)
            for folder in (UNITS, Path("/run/systemd/system.control")):
                shutil.rmtree(folder / f"{service.unit}.d", ignore_errors=True)
