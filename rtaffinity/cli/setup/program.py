"""`tune` with no file: the configuration for one program that is chosen on the command line.

The search runs on the very text that is printed, so a daemon on that text knows the placement for its own.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from rtaffinity import paths
from rtaffinity.cli.diagnosis.watching import choose_tasks, no_match
from rtaffinity.cli.setup.draft import match_keys, yaml_scalar
from rtaffinity.cli.setup.matching import ProcessMatcher, program_name
from rtaffinity.cli.setup.proposal import uniquely_named
from rtaffinity.config import load_config, parse_config
from rtaffinity.config.units import format_duration, parse_duration_us
from rtaffinity.config.values import Match, TaskConfig
from rtaffinity.durable import write_durably
from rtaffinity.errors import Error, InputError
from rtaffinity.linux.cgroups import ContainerNames, is_cgroup
from rtaffinity.linux.follower import Follower
from rtaffinity.linux.procfs import REAL_TIME_POLICIES, Procfs
from rtaffinity.linux.survey import SurveyedProcess
from rtaffinity.model.accepted import AcceptedPlacement
from rtaffinity.model.members import Thread
from rtaffinity.node.session import Session
from rtaffinity.output import say, warn
from rtaffinity.text import count, first_of, printable

_PLACE = Path("<command line>")
_NOTE = "tuned-program.json"
_REAL_TIME_PRIORITIES = range(1, 100)
# A configuration strips spaces at the ends, refuses typographic quotes, and holds only UTF-8.
_UNWRITABLE = re.compile(r"\A[\s\u201c\u2018]|\s\Z|[\ud800-\udfff]")


class ChosenProgram:
    def __init__(
        self,
        selectors: Mapping[str, Any],
        thread: str | None,
        deadline_us: float | None = None,
        shield: bool = False,
        shield_within: str | None = None,
        window_us: float | None = None,
        percentile: float | None = None,
    ) -> None:
        """`selectors` holds at most one of `pid`, `name` and `unit`. Raises Error if nothing matches."""
        if shield_within is not None:
            shield_within = str(Path(shield_within).resolve())
            if _UNWRITABLE.search(shield_within) or not is_cgroup(shield_within):
                remedy = "give --shield-within the folder of a cgroup, such as /sys/fs/cgroup/plant"
                raise InputError(printable(f"there is no cgroup {shield_within}"), remedy)
        task, self._threads = _choose(selectors, thread)
        lines = ["mode: enforce", "tasks:", f"  {task.name}:", f"    match: {_flow(task.match)}"]
        lines.append(f"    deadline: {_duration(deadline_us)}" if deadline_us else "    role: critical")
        if percentile:
            lines.append(f"    percentile: {percentile}")
        if shield_within:
            lines.append(f"shield: {{within: {yaml_scalar(shield_within)}}}")
        elif shield:
            lines.append("shield: true")
        if window_us:
            lines.append(f"trials: {{window: {_duration(window_us)}}}")
        self.text = "\n".join([*lines, ""])
        self.config = parse_config(self.text, _PLACE)
        [self._task] = self.config.tasks

    @property
    def introduction(self) -> str:
        kind = "real-time thread" if self._threads[0].policy in REAL_TIME_POLICIES else "ordinary thread"
        chosen = f"{count(len(self._threads), kind)} with the match {_flow(self._task.match)}"
        return f"Tuning {chosen}, as the task {self._task.name}."

    def refuse_to_displace(self, session: Session) -> None:
        """A machine has one accepted placement, so a search would give back that of any other tasks."""
        remedy = (
            f"add a task with `match: {_flow(self._task.match)}` to that configuration and run "
            "`rtaffinity tune --config FILE`, or run `rtaffinity release` first"
        )
        if imported := session.memory.imported.starting_point(self.config):
            raise Error(f"the policy {imported} was imported for another configuration", remedy)
        if (stored := session.memory.accepted) and stored.placement and not self._owns(stored):
            tasks = first_of(sorted(stored.placement), 3)
            raise Error(f"another configuration has placed {tasks}, and this search would undo that", remedy)

    def remember(self, accepted: AcceptedPlacement | None) -> None:
        """So that the same command may run again. A task's name alone does not tell whose it is."""
        if accepted:
            try:
                write_durably(paths.state_dir() / _NOTE, self._note(accepted))
            except OSError as error:
                warn(f"Cannot write to {paths.state_dir()} ({error.strerror}), so a reboot loses the result.")

    def show(self, is_placed: bool) -> None:
        path, start = paths.DEFAULT_CONFIG, "`systemctl enable --now rtaffinityd`"
        aim = (
            "keep the placement when the program or the machine restarts" if is_placed else "go on measuring"
        )
        if not os.path.lexists(path):
            say(f"\nTo {aim}, save this as {path} and run {start}:\n")
        else:
            say(f"\nTo {aim}, merge this into {path}, which exists already, and run {start}.")
            say("The task's name, the mode and any shield must be as they are here:\n")
        say(self.text.rstrip("\n"))
        if self._task.match.pid:
            say("\n# Nothing but its PID tells this process from others. Change `match` before it restarts.")

    def _owns(self, stored: AcceptedPlacement) -> bool:
        if stored.placement.keys() != {self._task.name}:
            return False
        with suppress(OSError, ValueError):
            if (paths.state_dir() / _NOTE).read_text() == self._note(stored):
                return True
        with suppress(Error):  # The printed text was saved, and its daemon has searched since.
            saved = [(task.name, task.match) for task in load_config(paths.DEFAULT_CONFIG).tasks]
            return saved == [(self._task.name, self._task.match)]
        return False

    def _note(self, accepted: AcceptedPlacement) -> str:
        placement = {task: sorted(cpus) for task, cpus in accepted.placement.items()}
        match = match_keys(self._task.match)
        return json.dumps(
            {"format": 1, "match": match, "placement": placement, "search": accepted.experience_id}
        )


def _choose(selectors: Mapping[str, Any], thread: str | None) -> tuple[TaskConfig, Sequence[Thread]]:
    """The task, and the threads that it has now."""
    if "" in (thread, *selectors.values()):
        raise no_match(selectors, thread)
    tasks = choose_tasks(selectors, thread, None)
    if len(pids := {task.match.pid for task in tasks}) > 1:
        raise Error(
            f"{len(pids)} processes have a real-time thread called {thread}", "add --pid, --name or --unit"
        )
    name, match = tasks[0].name, tasks[0].match if selectors else replace(tasks[0].match, thread=thread)
    globs = {key: getattr(match, key) for key in ("name", "unit", "thread")}
    writable: dict[str, Any] = {key: glob and _UNWRITABLE.sub("?", glob) for key, glob in globs.items()}
    match = replace(match, **writable)
    members = Follower([TaskConfig(name, match)]).refresh()[name]
    if not (threads := [*members.threads, *(one for one, _ in members.left_alone)]):
        raise no_match(selectors, thread)
    if match.pid and (process := _describe(match.pid)):
        name = program_name(process)
        lasting = ProcessMatcher(os.getpid()).plainest_match(process, {match.pid})
        if lasting and lasting[1] == {match.pid}:
            match = replace(lasting[0], thread=match.thread)
    # The ordinary threads of a real-time program would crowd its loop's CPU.
    real_time = [one for one in threads if one.policy in REAL_TIME_POLICIES]
    if len(policies := {one.policy for one in real_time}) > 1:
        match = replace(match, priority=_REAL_TIME_PRIORITIES)
        real_time = [one for one in real_time if one.priority]  # SCHED_DEADLINE has none, and cannot move.
    elif policies:
        match = replace(match, policy=policies.pop())
    return uniquely_named(TaskConfig(name.removesuffix(".service"), match), set()), real_time or threads


def _describe(pid: int) -> SurveyedProcess | None:
    procfs = Procfs()
    if not (stat := procfs.stat(pid, pid)):
        return None
    owner = ContainerNames(procfs.root).owner_of(pid)
    return SurveyedProcess(pid, stat.name, procfs.exe(pid), procfs.argv(pid), *owner, stat.is_kernel, 0.0, ())


def _flow(match: Match) -> str:
    return "{" + ", ".join(f"{key}: {yaml_scalar(word)}" for key, word in match_keys(match).items()) + "}"


def _duration(us: float) -> str:
    """Short, unless that would round it."""
    short = format_duration(us).replace(" ", "").replace("µ", "u")
    return short if parse_duration_us(short) == us else f"{Decimal(repr(us)).normalize():f}us"
