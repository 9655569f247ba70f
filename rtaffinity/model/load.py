"""What tasks use, and the load that this shows whatever their placement."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from statistics import fmean

Load = Mapping[str, float]
"""Rates by `KIND:NAME`: `cpu:TASK` in CPUs; `wakeups:TASK`, `packets:IFACE`, `irqs:IFACE` per second."""

SAME_LOAD = 0.65
"""Loads nearer than this are one load: no rate differs by more than a factor of about 1.6."""

# Below these, a rate is housekeeping, or the cost of a cold cache, and says nothing of the work.
_IDLE_RATES = {"cpu": 0.1, "wakeups": 50.0, "packets": 100.0, "irqs": 200.0}
_IDLE_RATES |= {"faults": 5e3, "instructions": 2e8, "cache_misses": 2e6}  # These mark only a task's phases.

# A thread that stays runnable this long for each time that it sleeps is not keeping up.
_BEHIND_S = 0.25


@dataclass(frozen=True, slots=True)
class Usage:
    """The rates of one thread, or the sum over a task's threads."""

    running: float = 0.0
    """CPUs' worth of run time."""
    waiting: float = 0.0
    """CPUs' worth of time spent runnable, but not running."""
    wakeups_per_s: float = 0.0
    """Sleeps that ended. Preemptions do not count."""
    unserved: float | None = None
    """CPUs' worth of work left undone for want of a CPU. None has it estimated from the rates above."""
    skipped_wakeups_per_s: float = 0.0
    """Wake-ups that did not happen because their thread was too far behind to sleep."""
    cpu_bound: float = 0.0
    """How many of a task's threads would each fill a CPU."""
    short_lived: float = 0.0
    """How many of its threads and children that come and go are at work at a time."""

    @property
    def backlog(self) -> float:
        """A thread that still sleeps gets its work done, however long it waits. One that cannot does not."""
        if self.unserved is not None:
            return self.unserved
        is_behind = self.running + self.waiting > _BEHIND_S * self.wakeups_per_s
        return self.waiting if is_behind else 0.0

    @property
    def offered(self) -> float:
        """CPUs' worth of work, done or not."""
        return self.running + self.backlog


@dataclass(frozen=True)
class LoadSample:
    """Rates over about a second, from `since_s` to the tick that brings them."""

    since_s: float
    usage: Mapping[str, Usage]
    load: Load
    own_running: float = 0.0
    """CPUs' worth of rtaffinity's own run time."""


def mean_load(samples: Sequence[LoadSample]) -> LoadSample:
    def mean_usage(usages: Iterable[Usage]) -> Usage:
        rates = (astuple(replace(usage, unserved=usage.backlog)) for usage in usages)
        return Usage(*map(fmean, zip(*rates, strict=True)))

    last = samples[-1]
    return LoadSample(
        samples[0].since_s,
        {name: mean_usage(s.usage[name] for s in samples if name in s.usage) for name in last.usage},
        {key: fmean(sample.load.get(key, 0.0) for sample in samples) for key in last.load},
        fmean(sample.own_running for sample in samples),
    )


def describe(
    usage: Mapping[str, Usage], packets_per_s: Mapping[str, float], irqs_per_s: Mapping[str, float]
) -> Load:
    """The work on offer, from each task's usage and each interface's rates."""
    load = {}
    for task, used in usage.items():
        load[f"cpu:{task}"] = used.offered
        load[f"wakeups:{task}"] = used.wakeups_per_s + used.skipped_wakeups_per_s
    load.update((f"packets:{interface}", rate) for interface, rate in packets_per_s.items())
    load.update((f"irqs:{interface}", rate) for interface, rate in irqs_per_s.items())
    return load


def idle_rate(key: str) -> float:
    """The rate up to which all readings of a key count as equal."""
    return _IDLE_RATES.get(key.partition(":")[0], 1.0)


def distance(a: Load, b: Load) -> float:
    """The doublings between two loads, in the rate that differs most. A missing key is idle."""

    def log_rate(load: Load, key: str) -> float:
        return math.log2(max(load.get(key, 0.0), idle_rate(key)))

    return max((abs(log_rate(a, key) - log_rate(b, key)) for key in {*a, *b}), default=0.0)


def has_fallen(before: Load, now: Load) -> bool:
    """Whether any rate is now so much lower that the load is another."""
    return distance(before, {key: min(rate, now.get(key, 0.0)) for key, rate in before.items()}) > SAME_LOAD
