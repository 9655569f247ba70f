"""The circumstances of a search in words, and where those of two searches differ."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rtaffinity.config.units import format_duration
from rtaffinity.cpulist import format_cpu_list
from rtaffinity.model.experience import Scenario
from rtaffinity.model.load import SAME_LOAD, distance
from rtaffinity.model.problem import Kind, Task


@dataclass(frozen=True)
class Difference:
    what: str
    a: str | None
    b: str | None


def differences(a: Scenario, b: Scenario) -> Iterator[Difference]:
    """A rate is listed only if it differs enough to make the load another one."""
    ours, theirs = _facts(a), _facts(b)
    names_a, names_b = ([task.name for task in one.problem.tasks] for one in (a, b))
    only_a, only_b = (
        [name for name in x if name not in y] for x, y in ((names_a, names_b), (names_b, names_a))
    )
    lone = {f"task {name}" for name in only_a + only_b}
    if lone:
        yield Difference("tasks in one only", ", ".join(only_a) or None, ", ".join(only_b) or None)
    for key in ours | theirs:
        if key not in lone and ours.get(key) != theirs.get(key):
            yield Difference(key, ours.get(key), theirs.get(key))
    for key in sorted({*a.load, *b.load}):
        if distance({key: a.load.get(key, 0)}, {key: b.load.get(key, 0)}) > SAME_LOAD:
            kind, _, name = key.partition(":")
            yield Difference(f"load: {kind} of {name}", *(_rate(kind, one.load.get(key)) for one in (a, b)))


def _facts(scenario: Scenario) -> dict[str, str]:
    problem = scenario.problem

    def constraint(groups: Iterable[Iterable[str]]) -> str:
        return "; ".join(sorted(", ".join(sorted(group)) for group in groups)) or "none"

    return {
        "cpus": format_cpu_list(cpu.id for cpu in problem.cpus),
        "isolated": format_cpu_list(cpu.id for cpu in problem.cpus if cpu.isolated) or "none",
        **{key.replace("_", " "): value for key, value in scenario.hardware.items()},
        "critical interrupts": format_cpu_list(problem.interrupts.critical) or "none",
        "background interrupts": format_cpu_list(problem.interrupts.background) or "none",
        "together": constraint(problem.together),
        "apart": constraint(problem.apart),
        **{f"task {task.name}": _task(task) for task in problem.tasks},
    }


def _task(task: Task) -> str:
    facts = (
        task.role + " IRQ" * (task.kind is Kind.IRQ),
        task.deadline_us and f"deadline {format_duration(task.deadline_us)}",
        task.width > 1 and f"{task.width} CPUs wide",
        task.cpus and f"within {format_cpu_list(task.cpus)}",
        task.interrupts and f"interrupts on {format_cpu_list(task.interrupts)}",
        task.after and f"after {' '.join(task.after)}",
    )
    return ", ".join(str(fact) for fact in facts if fact)


def _rate(kind: str, rate: float | None) -> str | None:
    if rate is None:
        return None
    return f"{rate:.2f} CPUs" if kind == "cpu" else f"{rate:,.0f}/s"
