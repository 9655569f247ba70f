"""A task's `match`, as tests of processes and threads."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rtaffinity.config.values import TaskConfig
from rtaffinity.tasks.containers import ContainerNames
from rtaffinity.tasks.files import Pidfile, Program, identify
from rtaffinity.tasks.globs import NAME_BYTES, compile_globs, cut
from rtaffinity.tasks.narrowness import narrows_to_threads
from rtaffinity.tasks.processes import Process
from rtaffinity.tasks.procfs import Procfs, Stat

Test = Callable[[Process], object]
_CGROUP_MOUNT = "/sys/fs/cgroup/"


@dataclass(frozen=True)
class Surroundings:
    procfs: Procfs
    containers: ContainerNames
    launchers: frozenset[tuple[str, ...]]
    """The arguments of the shells and sudos above us, which may well quote what a task looks for."""


class Selector:
    def __init__(self, task: TaskConfig, surroundings: Surroundings) -> None:
        self.task = task
        self.match = match = task.match
        # `thread: "*"` narrows nothing. It asks for masks, under which a program can still pin its threads.
        self.takes_all_threads = match.thread is None and not narrows_to_threads(match)
        self.files: list[Pidfile | Program] = []
        """Refresh these: when one changes, so may the choice of processes."""
        self._thread = None if match.thread is None else compile_globs(match.thread, cut(match.thread))
        self._tests = list(self._process_tests(surroundings))

    def chooses(self, process: Process) -> bool:
        for test in self._tests:  # noqa: SIM110  # all() doubles the cost of the hottest loop at start-up.
            if not test(process):
                return False
        return True

    def takes(self, thread: Stat) -> bool:
        """Whether a thread of a chosen process matches."""
        match = self.match
        return (
            (match.policy is None or thread.policy == match.policy)
            and (match.priority is None or thread.priority in match.priority)
            and (self._thread is None or self._thread.match(thread.name) is not None)
        )

    def _process_tests(self, surroundings: Surroundings) -> Iterator[Test]:
        match = self.match
        if match.pid is not None:
            identity = identify(surroundings.procfs, match.pid)
            yield lambda process: (process.pid, process.start_ticks) == identity
        if match.pidfile is not None:
            pidfile = Pidfile(surroundings.procfs, match.pidfile)
            self.files.append(pidfile)
            yield lambda process: (process.pid, process.start_ticks) == pidfile.process
        if match.name is not None:
            yield _name_test(match.name)
        if match.exe is not None:
            program = Program(match.exe)
            self.files.append(program)
            yield lambda process: process.exe and program.pattern.match(process.exe)
        if match.unit is not None:
            yield _unit_test(match.unit)
        if match.cgroup is not None:
            yield _cgroup_test(match.cgroup)
        if match.container is not None:
            yield _container_test(match.container, surroundings.containers)
        if match.cmdline is not None:
            yield _cmdline_test(match.cmdline, surroundings.launchers)
        if match.pid is None and match.pidfile is None:
            yield lambda process: not process.is_helper


def _name_test(glob: str) -> Test:
    whole, shortened = compile_globs(glob), compile_globs(cut(glob))

    def test(process: Process) -> object:
        if whole.match(process.name):
            return True
        if len(process.name.encode()) < NAME_BYTES:
            return False
        # The first argument usually has the rest of the name, which tells planner_left from planner_right.
        full_name = process.argv[0].rpartition("/")[2] if process.argv else ""
        if full_name != process.name and full_name.startswith(process.name):
            return whole.match(full_name)
        return shortened.match(process.name)

    return test


def _unit_test(glob: str) -> Test:
    pattern = compile_globs(glob, f"{glob}.service")
    if glob.endswith(".slice"):
        return lambda process: any(map(pattern.match, process.cgroups.slices))
    return lambda process: any(map(pattern.match, process.cgroups.units))


def _cgroup_test(glob: str) -> Test:
    path = "/" + glob.removeprefix(_CGROUP_MOUNT).strip("/")
    pattern = compile_globs(path, f"{path.rstrip('/')}/*")
    may_name_hierarchy = glob.startswith(_CGROUP_MOUNT)

    def test(process: Process) -> bool:
        for controllers, own_path in process.cgroups.paths:
            if pattern.match(own_path):
                return True
            if may_name_hierarchy:
                mount = controllers.removeprefix("name=") or "unified"
                if any(pattern.match(f"/{name}{own_path}") for name in (mount, *mount.split(","))):
                    return True
        return False

    return test


def _container_test(glob: str, containers: ContainerNames) -> Test:
    pattern = compile_globs(glob.removeprefix("/"))
    may_be_id = re.fullmatch("[0-9a-f]{12,64}", glob)

    def test(process: Process) -> object:
        id_ = process.cgroups.container_id
        if id_ is None:
            return False
        return (may_be_id and id_.startswith(glob)) or any(map(pattern.match, containers.names.get(id_, ())))

    return test


def _cmdline_test(glob: str, launchers: frozenset[tuple[str, ...]]) -> Test:
    # Like `pgrep -f`, it matches anywhere in the line, but whole words only: `--id 1` is not `--id 10`.
    pattern = compile_globs(*(f"{start}{glob}{end}" for start in ("", "*[ /]") for end in ("", " *")))
    return lambda process: (
        process.argv and pattern.match(" ".join(process.argv)) and process.argv not in launchers
    )
