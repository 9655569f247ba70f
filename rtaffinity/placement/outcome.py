"""What came of a change of placement."""

from dataclasses import astuple, dataclass, field


@dataclass
class Released:
    """What was given back."""

    threads: int = 0
    cpusets: int = 0
    units: list[str] = field(default_factory=list)
    irqs: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __add__(self, other: "Released") -> "Released":
        return Released(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        counts = {
            "thread": self.threads,
            "cpuset": self.cpusets,
            "unit": len(self.units),
            "IRQ": len(self.irqs),
        }
        parts = [f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
        return "; ".join([f"released {', '.join(parts)}" if parts else "nothing to release", *self.notes])


@dataclass
class Outcome:
    released: Released = field(default_factory=Released)
    pids: set[int] = field(default_factory=set)
    """The processes that were looked at."""
    obstacles: list[str] = field(default_factory=list)
    """Why some threads cannot have their task's CPUs. They have their originals."""
    failures: list[str] = field(default_factory=list)
