"""Why cycles were late: the causes, the timeline of one incident, and their sums."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from heapq import nlargest
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

RT_THROTTLING = "RT throttling"
A_STOP = "a stop signal or a debugger"
X86_VECTORS = "local_timer", "reschedule", "call_function", "call_function_single", "thermal_apic"
PER_CPU_INTERRUPTS = *X86_VECTORS, "arch_timer", "IPI"
MAX_CAUSES = 24
_MAX_DELAYS, _MAX_STEPS = 4, 48


class CauseKind(StrEnum):
    THREAD = "thread"
    IRQ = "irq"
    SOFTIRQ = "softirq"
    BLOCKED = "blocked"
    THROTTLED = "throttled"
    FAULTS = "faults"
    OWN = "own"
    TIMER = "timer"
    IDLE = "idle"
    UNKNOWN = "unknown"


ON_ITS_CPU = CauseKind.THREAD, CauseKind.IRQ, CauseKind.SOFTIRQ
"""The kinds whose culprit ran in the late thread's place, so that parting the two is a cure."""


@dataclass(frozen=True)
class Cause:
    """Time that late cycles spent in one way, beyond what a usual cycle spends so."""

    kind: CauseKind
    culprit: str | None = None
    """A thread's name, a device or vector, a limit, or an idle state."""
    task: str | None = None
    """The configured task that the culprit belongs to."""
    excess_us: float = 0.0
    """In all. Where only a sample of the late cycles was explained, it is scaled up to all of them."""
    incidents: float = 0.0
    longest_us: float = 0.0
    """In one incident. The fields below are those of that incident."""
    cpu: int | None = None
    tid: int | None = None
    pid: int | None = None
    priority: int | None = None
    """Of a thread: its real-time priority, or 0 under an ordinary policy."""
    unit: str | None = None
    container: str | None = None
    pod: str | None = None
    detail: str | None = None
    """What the culprit was doing, such as a kernel worker's function."""
    inversion: bool = False
    """The culprit was waited for while threads of a lower priority than the waiter's kept it from running."""
    delayed_by: tuple["Cause", ...] = ()
    """Of a thread that was waited for: how it spent that time."""
    started_by: str | None = None
    """Of a culprit that has ended: its nearest living ancestor, whose `pid` and owner are then given."""

    @property
    def key(self) -> tuple[CauseKind, str | None, str | None]:
        return self.kind, self.culprit, self.task

    def scaled(self, factor: float) -> "Cause":
        delays = tuple(cause.scaled(factor) for cause in self.delayed_by)
        return replace(
            self, excess_us=self.excess_us * factor, incidents=self.incidents * factor, delayed_by=delays
        )

    def __add__(self, other: "Cause") -> "Cause":
        longer, shorter = (self, other) if self.longest_us >= other.longest_us else (other, self)
        # A culprit that has ended may no longer tell its process or its unit.
        known = shorter if shorter.pid and not longer.pid else longer
        return replace(
            known,
            excess_us=self.excess_us + other.excess_us,
            incidents=self.incidents + other.incidents,
            longest_us=longer.longest_us,
            inversion=self.inversion or other.inversion,
            delayed_by=summed(self.delayed_by + other.delayed_by, _MAX_DELAYS),
        )


def summed(causes: Iterable[Cause], most: int = MAX_CAUSES) -> tuple[Cause, ...]:
    """One for each kind and culprit, the largest first. Past `most`, each kind's least become one."""
    sums: dict[object, Cause] = {}
    for cause in causes:
        sums[cause.key] = sums[cause.key] + cause if cause.key in sums else cause
    ordered = sorted(sums.values(), key=lambda cause: -cause.excess_us)
    if not any(cause.culprit for cause in ordered[most:]):
        return tuple(ordered)
    rest = (Cause(c.kind, None, None, c.excess_us, c.incidents, c.longest_us, c.cpu) for c in ordered[most:])
    return summed([*ordered[:most], *rest], len(ordered))


class Step(NamedTuple):
    """One stretch of a timeline, from when the cycle was due."""

    start_us: float
    length_us: float
    kind: CauseKind
    culprit: str | None = None
    cpu: int | None = None
    detail: str | None = None


def longest_steps(steps: Iterable[Step]) -> tuple[Step, ...]:
    """Of too many the shortest go, and like ones that only those had parted become one."""
    kept = list(steps)
    while len(kept) > _MAX_STEPS:
        longer = nlargest(max(_MAX_STEPS, 3 * len(kept) // 4), kept, attrgetter("length_us"))
        kept = []
        for step in sorted(longer, key=attrgetter("start_us")):
            if kept and (last := kept[-1])[2:] == step[2:]:
                whole_us = step.start_us + step.length_us - last.start_us
                if last.length_us + step.length_us > 0.95 * whole_us:
                    step = kept.pop()._replace(length_us=whole_us)
            kept.append(step)
    return tuple(kept)


@dataclass(frozen=True)
class Incident:
    """A late cycle, with those that had to catch up after it."""

    at: float
    """Unix time."""
    thread: str
    tid: int
    latency_us: float
    usual_us: float | None
    causes: tuple[Cause, ...]
    timeline: tuple[Step, ...]
    cpus: Mapping[int, tuple[Step, ...]] = field(default_factory=dict)
    """What ran meanwhile on the CPUs that had a part in it."""

    def continued_by(self, later: "Incident") -> "Incident":
        """A long stall is explained in parts, as it goes on. The later's causes have their whole lengths."""
        if later.latency_us <= self.latency_us:
            return self
        causes = summed({cause.key: cause for cause in self.causes + later.causes}.values(), _MAX_DELAYS)
        steps = longest_steps(self.timeline + later.timeline)
        return replace(self, latency_us=later.latency_us, causes=causes, timeline=steps)


@dataclass(frozen=True)
class Findings:
    """Of one task, over some time."""

    samples: int = 0
    late: int = 0
    """Samples over the deadline, or with no deadline the slowest ones."""
    explained: int = 0
    """How many of them were looked at."""
    causes: tuple[Cause, ...] = ()
    worst: tuple[Incident, ...] = ()
    obstacles: tuple[Cause, ...] = ()
    """What would have kept the task waiting for longest on each CPU, at its priority. Only a search looks."""
    surveyed_us: Mapping[int, float] = field(default_factory=dict)
    """For how long each CPU was looked at for that."""

    def __add__(self, other: "Findings") -> "Findings":
        causes = summed(self.causes + other.causes) if other.causes else self.causes
        worst = _worth_keeping(self.worst + other.worst) if other.worst else self.worst
        obstacles, surveyed_us = self.obstacles, self.surveyed_us
        if other.surveyed_us:
            both = sorted(obstacles + other.obstacles, key=attrgetter("cpu"))
            obstacles = tuple(c for _, on_cpu in groupby(both, attrgetter("cpu")) for c in summed(on_cpu, 4))
            surveyed_us = Counter(surveyed_us) + Counter(other.surveyed_us)
        counts = self.samples + other.samples, self.late + other.late, self.explained + other.explained
        return Findings(*counts, causes, worst, obstacles, surveyed_us)

    def abridged(self) -> "Findings":
        """The main causes and the worst incident, which is what a report shows."""
        return Findings(self.samples, self.late, self.explained, summed(self.causes, 8), self.worst[:1])


@dataclass
class LastingDiagnosis:
    """What a daemon has found outside trials. It is stored, and so outlasts restarts."""

    since_s: float | None = None
    """Unix time."""
    tasks: dict[str, Findings] = field(default_factory=dict)


WORST_KEPT, HOURS_KEPT = 5, 24


def _worth_keeping(incidents: Iterable[Incident]) -> tuple[Incident, ...]:
    """The worst of all, and the worst of each recent hour, which an older and worse one must not hide."""
    distinct: dict[object, Incident] = {}
    for incident in sorted(incidents, key=lambda each: -each.latency_us):
        distinct.setdefault((incident.tid, incident.at), incident)  # A long stall is reported as it grows.
    ordered = list(distinct.values())
    by_hour = {incident.at // 3600: incident for incident in reversed(ordered)}
    recent = {id(by_hour[hour]) for hour in sorted(by_hour)[-HOURS_KEPT:]}
    others = (replace(each, cpus={}) for each in ordered[WORST_KEPT:] if id(each) in recent)
    return *ordered[:WORST_KEPT], *others
