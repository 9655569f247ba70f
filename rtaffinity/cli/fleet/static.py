"""What the exports for systemd and tuned share: fixed CPUs, no rule, and an account of what is missing."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path

from rtaffinity.config.values import Config, Match, TaskConfig
from rtaffinity.cpulist import format_cpu_mask
from rtaffinity.errors import Error
from rtaffinity.linux.topology import CPUS, read_isolated, read_online, read_siblings
from rtaffinity.model.accepted import AcceptedPlacement
from rtaffinity.model.problem import Role
from rtaffinity.model.settings import IDLE_LATENCY, SHIELD, describe_settings, shielded_cpus
from rtaffinity.placement.settings import idle_latency_file
from rtaffinity.placement.shield_files import WORKQUEUES
from rtaffinity.text import printable, show_cpus

GLOB_ATOM = re.compile(r"\[(!?)(.[^]]*)]|.", re.DOTALL)
_LIMITS = (
    "Not expressed: the rule itself. These CPUs suit only the hardware that it was made on, and do not "
    "follow the interrupts or the load. Nothing measures the latency."
)


class Inexpressible(Exception):
    """The format cannot place this task."""

    def __init__(self, why: str, remedy: str | None = None) -> None:
        super().__init__(why)
        self.why, self.remedy = why, remedy


@dataclass
class Rendering:
    accepted: AcceptedPlacement
    config: Config
    root: Path
    folder: str
    """Where the tool reads its files."""
    activation: str
    """What the operator must do once they are there."""
    files: dict[str, list[str]] = field(default_factory=dict)
    """The lines of each, by its path below the folder."""
    omissions: dict[str, Inexpressible] = field(default_factory=dict)
    """The tasks that are left out."""
    omitted_settings: dict[str, str] = field(default_factory=dict)
    """Why each is left out."""
    differences: list[str] = field(default_factory=list)
    """Sentences on what is expressed, but not as the daemon would hold it."""

    def __post_init__(self) -> None:
        for name in self.accepted.settings.keys() - {SHIELD, IDLE_LATENCY}:
            self.omitted_settings[name] = "no export knows that setting"
        if self.accepted.settings.get(SHIELD) is True:
            self.differences.append("Receive packet steering is not kept off the shielded CPUs.")

    def placed(self) -> Iterator[tuple[TaskConfig, frozenset[int]]]:
        configs = {task.name: task for task in self.config.tasks}
        for name, cpus in self.accepted.placement.items():
            if name in configs:
                yield configs[name], cpus
            else:
                self.omissions[name] = Inexpressible("the configuration has no such task")

    def require_critical_tasks(self, tool: str) -> None:
        """Files that place only the others would look like the placement and keep no deadline."""
        critical = [task.name for task in self.config.tasks if task.role is Role.CRITICAL]
        if unplaced := [name for name in critical if name not in self.accepted.placement]:
            raise Error(
                f"nothing was exported: the placement has no CPUs for critical task {', '.join(unplaced)}",
                "run `rtaffinity tune` while every critical task runs",
            )
        kind, missing = "critical task", [name for name in critical if name in self.omissions]
        if not missing and self.accepted.placement.keys() <= self.omissions.keys():
            kind, missing = "task", list(self.omissions)
        if missing:
            reasons = ", nor ".join(f"{kind} {name}, as {self.omissions[name].why}" for name in missing)
            remedies = dict.fromkeys(filter(None, (self.omissions[name].remedy for name in missing)))
            raise Error(
                f"nothing was exported: {tool} cannot place {reasons}",
                ", or ".join([*remedies, "hold the placement with the daemon in mode enforce"]),
            )

    @cached_property
    def critical_cpus(self) -> frozenset[int]:
        tasks = (task for task in self.config.tasks if task.role is Role.CRITICAL and not task.match.irq)
        return frozenset(cpu for task in tasks for cpu in self.accepted.placement.get(task.name, ()))

    @cached_property
    def shielded(self) -> frozenset[int]:
        folders = (self.root / CPUS / f"cpu{cpu}" for cpu in self.critical_cpus)
        siblings = frozenset[int]().union(*map(read_siblings, folders))
        return shielded_cpus(self.critical_cpus, siblings & read_online(self.root), self._ordinary)

    @property
    def unshielded(self) -> frozenset[int]:
        return self._ordinary - self.shielded

    @cached_property
    def _ordinary(self) -> frozenset[int]:
        online = read_online(self.root)
        return online - read_isolated(self.root) or online

    def kernel_files(self) -> dict[str, str]:
        """What the settings write below /sys."""
        files, settings = {}, self.accepted.settings
        if settings.get(SHIELD) is True:
            files[f"/{WORKQUEUES}"] = format_cpu_mask(self.unshielded)
        if IDLE_LATENCY in settings:
            if not isinstance(limit_us := settings[IDLE_LATENCY], int):
                raise Error(f"nothing was exported: the idle latency {limit_us!r} is not a number")
            for cpu in sorted(self.critical_cpus):
                files[str(idle_latency_file(Path("/"), cpu))] = f"{limit_us:d}"
        return files

    def notes(self) -> list[str]:
        tasks = (
            f"Not expressed: task {name} on {show_cpus(self.accepted.placement[name])}, as {reason.why}."
            for name, reason in self.omissions.items()
        )
        settings = (
            f"Not expressed: {describe_settings({name: self.accepted.settings[name]})}, as {why}. "
            "The placement was not measured without that."
            for name, why in self.omitted_settings.items()
        )
        return [*tasks, *settings, *self.differences]

    def texts(self) -> Mapping[str, str]:
        rule = [self.accepted.policy.sentence] if self.accepted.policy else []
        heading = comments(["Written by `rtaffinity export`.", *rule, _LIMITS, *self.notes()])
        return {path: "\n".join([*heading, *lines, ""]) for path, lines in self.files.items()}


def comments(notes: Iterable[str]) -> list[str]:
    lines = (line for note in notes for line in textwrap.wrap(printable(note), 98, break_on_hyphens=False))
    # To systemd before version 240, a backslash at the end of a comment swallows the next line.
    return [f"# {line}" + " #" * line.endswith("\\") for line in lines]


def keys_of(match: Match) -> set[str]:
    return {key.name for key in fields(match) if getattr(match, key.name) is not None}
