"""The undo record: all that is needed to go back, with no configuration, in a fresh process.

It runs ahead of the kernel. An entry is made before its change, and dropped only after the change is undone.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from rtaffinity.model.problem import Placement
from rtaffinity.placement.kernel import Mask, now_ticks, online_cpus


class Original(NamedTuple):
    cpus: Mask
    pinned: bool
    """False if the thread had all of its cpuset, and so should follow that when it widens."""


Bequests = dict[Mask, Original]
"""A thread born with one of these masks has it from us. Each maps to what it would have had instead."""


@dataclass(slots=True)
class ThreadEntry:
    start_ticks: int
    original: Original
    task: str | None = None
    given: Mask | None = None
    """The mask it has from us, if any."""


@dataclass
class ProcessEntry:
    """It lists unmanaged threads too, so that those born later can be told from them."""

    start_ticks: int
    process_group: int
    since_ticks: int
    """Children born before this inherited nothing from us."""
    whole: str | None = None
    """The task that owns all its threads."""
    cpuset: str | None = None
    """The cgroup in `Record.cpusets` that it is meant to be in."""
    bequests: Bequests = field(default_factory=dict)
    threads: dict[int, ThreadEntry] = field(default_factory=dict)


@dataclass
class UnitEntry:
    allowed_cpus: Mask
    """Its own AllowedCPUs; empty if it had none."""
    drop_in: str
    """The file that systemd writes when the property is set."""
    drop_in_text: str | None
    """What that file held before."""
    pins: Mask
    """Its CPUAffinity."""


@dataclass
class CpusetEntry:
    """A cpuset of our own, or that of a systemd unit."""

    task: str
    default: Original
    """What a process born in it would have had without us."""
    unit: UnitEntry | None = None
    given: Mask | None = None
    """None once it is being given up."""
    bequests: Bequests = field(default_factory=dict)


@dataclass
class IrqEntry:
    actions: str
    """The names of its handlers. A driver reload can give the number to another device."""
    original: Mask
    task: str | None = None
    given: Mask | None = None


@dataclass
class BystanderEntry:
    """The masks of threads that are not ours, on a kernel that may wipe them."""

    masks: dict[int, tuple[int, Mask]] = field(default_factory=dict)
    """Start time and mask by thread id, of those that cannot run everywhere."""
    surveyed_ticks: int = 0
    landmarks: list[int] = field(default_factory=list)
    """Inodes that change when something happens that wipes masks."""
    exposed: bool = False
    """We are doing such a thing now."""
    spills: bool = False
    """New services land on isolated CPUs, only because we turned the controller on."""


@dataclass
class Record:
    accepted: Placement | None = None
    trial: Placement | None = None
    settled: bool = True
    """False while the kernel may lag behind this record."""
    since_ticks: int = field(default_factory=now_ticks)
    processes: dict[int, ProcessEntry] = field(default_factory=dict)
    cpusets: dict[str, CpusetEntry] = field(default_factory=dict)
    pins: dict[str, Mask] = field(default_factory=dict)
    """By task, the CPUs that it may pin its threads to, now or after a restart."""
    running_ticks: int = 0
    """Processes born by then are known to have finished starting."""
    cpus: Mask = frozenset()
    """Every CPU that has been online while something was placed."""
    controllers: list[str] = field(default_factory=list)
    """The cgroups in whose `cgroup.subtree_control` we turned cpuset on, parents first."""
    irqs: dict[int, IrqEntry] = field(default_factory=dict)
    bystanders: BystanderEntry = field(default_factory=BystanderEntry)

    @property
    def in_force(self) -> Placement | None:
        return self.accepted if self.trial is None else self.trial

    @property
    def tasks(self) -> set[str]:
        return {*(self.accepted or ()), *(self.trial or ())}

    def cpus_away(self) -> Mask:
        """An undo that would lose these for good stays unfinished until they return."""
        return self.cpus - online_cpus()

    @property
    def is_empty(self) -> bool:
        return self.in_force is None and not (self.processes or self.cpusets or self.controllers or self.irqs)
