"""What a search learns from trying one assignment."""

from collections.abc import Mapping
from dataclasses import dataclass

from rtaffinity.model.problem import Assignment


@dataclass(frozen=True)
class Trial:
    assignment: Assignment
    latency_us: Mapping[str, float]
    """The tail latency of each measured task. It may lack tasks if the trial starved one."""
    cut_short: bool = False
    """The trial was dropped early, so its latencies are rough estimates and no percentiles."""
    starved: bool = False
    """A task fell silent or lost throughput, so the trial failed whatever its latencies."""
