"""The guest with the built .deb: its service, its journal, and tasks that run as units."""

import json
import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import yaml

from rtaffinity import control
from rtaffinity.paths import DEFAULT_CONFIG
from tests.guest.machine import UNITS, isolated_cpus, sh, user_masks
from tests.scene import REPORTER

DEB = "/opt/rtaffinity/dist/rtaffinity_*.deb"
FOLDER = Path("/srv/story")
RUN_DIR, STATE_DIR = Path("/run/rtaffinity"), Path("/var/lib/rtaffinity")
REPORTED = {"deadline": "250us", "percentile": 99, "latency": "reported"}
PATIENCE_S = 240
SLOW_STARTS = UNITS / "service.d/emulated.conf"


def until(condition, within_s=PATIENCE_S, every_s=0.5, why=str):
    limit_s = time.monotonic() + within_s
    while not (value := condition()):
        assert time.monotonic() < limit_s, f"the condition never held {why()}"
        time.sleep(every_s)
    return value


def attempt(command):
    return subprocess.run(command, shell=True, capture_output=True, text=True, timeout=PATIENCE_S)


def show(name, unit="rtaffinityd"):
    return sh(f"systemctl show --value -p {name} {unit}")


def configure(tasks, **settings):
    DEFAULT_CONFIG.write_text(yaml.safe_dump({"tasks": tasks, **settings}, sort_keys=False))


def status():
    return control.call("Status", patience_s=PATIENCE_S)


def status_once(condition):
    """The first status that satisfies the condition."""

    def story():
        return f"{status()}\n{sh('journalctl -q -o short-monotonic -n 40 -u rtaffinityd')}"

    return until(lambda: control.is_listening() and condition(now := status()) and now, every_s=1, why=story)


def decisions(*events):
    entries = control.call("History", patience_s=PATIENCE_S)["decisions"]
    return [entry for entry in entries if entry["event"] in events]


def journal(event):
    lines = sh(f"journalctl -q -o json -u rtaffinityd RTAFFINITY_EVENT={event}").splitlines()
    return [json.loads(line) for line in lines]


class Unit:
    """A service that runs as an ordinary user."""

    def __init__(self, name, command, *settings):
        self.name, self._file = name, UNITS / f"{name}.service"
        lines = ["[Service]", "Type=exec", "User=nobody", f"ExecStart={command}", *settings, ""]
        self._file.write_text("\n".join(lines))
        self.restart()

    def restart(self):
        sh(f"systemctl restart {self.name}")
        self.pid = int(show("MainPID", self.name))

    @property
    def cpus(self):
        return os.sched_getaffinity(self.pid)

    def task(self, **keys):
        return {"match": {"unit": self._file.name}, **keys}

    def close(self):
        sh(f"systemctl stop {self.name}")
        self._file.unlink()


class Reporter(Unit):
    """Its latency depends on its placement: see tests/reporter.py."""

    def __init__(self, name, **behaviour):
        self._control = FOLDER / f"{name}.json"
        self.behave(**behaviour)
        super().__init__(name, f"/usr/bin/python3 -IS {REPORTER} {name} {self._control}")

    def behave(self, **behaviour):
        self._control.write_text(json.dumps({"batch": 100, **behaviour}))


class Bystanders:
    """Every thread outside the managed units, and two pinned services to make sure that some have pins."""

    def __init__(self, cleanup):
        for name, settings in {
            "near": ["CPUAffinity=1"],
            "far": ["CPUAffinity=0", "Slice=far.slice"],
        }.items():
            cleanup.callback(Unit(name, "sleep infinity", *settings).close)
        self._before, self._usual = user_masks(), os.sched_getaffinity(1)
        assert self._usual.isdisjoint(isolated_cpus()), "the masks were wiped before the test began"

    def disturbed(self, *managed):
        """A thread born since must have PID 1's mask. The daemon's own may be narrower."""
        found = {}
        for (tid, name), mask in user_masks([unit.pid for unit in managed]).items():
            with suppress(OSError):
                is_ours = "rtaffinityd.service" in Path(f"/proc/{tid}/cgroup").read_text()
                if not (
                    mask <= self._usual if is_ours else mask == self._before.get((tid, name), self._usual)
                ):
                    found[tid, name] = mask
        return found


@contextmanager
def only_the_package():
    """The checkout's commands would hide the package's, and each test's own directories the service's."""
    with ExitStack() as cleanup:
        patch = cleanup.enter_context(pytest.MonkeyPatch.context())
        for variable in ("RTAFFINITY_RUN_DIR", "RTAFFINITY_STATE_DIR"):
            patch.delenv(variable, raising=False)
        sh("mount -t tmpfs none /usr/local/bin")
        cleanup.callback(sh, "umount --lazy /usr/local/bin")
        FOLDER.mkdir()
        SLOW_STARTS.parent.mkdir(exist_ok=True)
        SLOW_STARTS.write_text(f"[Service]\nTimeoutSec={PATIENCE_S}\n")
        cleanup.callback(shutil.rmtree, FOLDER)
        cleanup.callback(SLOW_STARTS.unlink)
        yield cleanup


@contextmanager
def package():
    """Yields a stack that is unwound before the package is purged."""
    with only_the_package(), ExitStack() as cleanup:
        sh(f"dpkg -i {DEB}")
        cleanup.callback(sh, "dpkg --purge rtaffinity")
        yield cleanup


def start_afresh():
    sh("systemctl stop rtaffinityd.socket rtaffinityd && rtaffinity release")
    sh(f"rm -rf {RUN_DIR} {STATE_DIR}/*")


@pytest.fixture
def instance():
    """Takes the place of the fixture that gives each test its own directories, and shows the test's log."""
    since = f"@{time.time():.3f}"
    yield
    print(sh(f"journalctl -q -o short-monotonic --no-hostname -u rtaffinityd --since {since} | tail -n 60"))
