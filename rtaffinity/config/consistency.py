"""Contradictions between tasks that show without looking at any host."""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from rtaffinity.config.values import Config, Constraint, Match
from rtaffinity.cpulist import format_cpu_list
from rtaffinity.errors import InputError


@dataclass(eq=False)
class _Group:
    """Tasks that `together` ties to one CPU, and the CPUs open to all of them. None is any."""

    tasks: list[str]
    cpus: frozenset[int] | None


def check_matches(config: Config) -> None:
    owners: dict[Match, str] = {}
    for task in config.tasks:
        owner = owners.setdefault(task.match, task.name)
        if owner != task.name:
            raise InputError(
                f"{task.place}: tasks {owner!r} and {task.name!r} have the same match, which is a tie",
                "narrow one of them, for instance with thread, policy or priority",
            )


def check_chains(config: Config) -> None:
    try:
        TopologicalSorter({task.name: task.after for task in config.tasks}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        place = next(task.place for task in config.tasks if task.name == cycle[0])
        raise InputError(
            f"{place}: the chain is a cycle: {' after '.join(cycle)}", "remove one `after` from it"
        ) from None


def check_constraints(config: Config) -> None:
    groups = {task.name: _Group([task.name], task.cpus or config.cpus) for task in config.tasks}
    for together in config.together:
        _tie(groups, together)
    for apart in config.apart:
        _check_apart(groups, apart)


def _tie(groups: dict[str, _Group], together: Constraint) -> None:
    for name in together.tasks[1:]:
        small, large = sorted((groups[name], groups[together.tasks[0]]), key=lambda group: len(group.tasks))
        if small is large:
            continue
        if small.cpus and large.cpus and small.cpus.isdisjoint(large.cpus):
            sides = (
                f"{', '.join(side.tasks)} to {format_cpu_list(side.cpus or ())}" for side in (large, small)
            )
            raise InputError(
                f"{together.place}: together cannot hold, since cpus keeps {' and '.join(sides)}",
                "give them a CPU in common, or remove the constraint",
            )
        large.cpus = large.cpus & small.cpus if large.cpus and small.cpus else large.cpus or small.cpus
        large.tasks += small.tasks
        groups.update(dict.fromkeys(small.tasks, large))


def _check_apart(groups: dict[str, _Group], apart: Constraint) -> None:
    members: dict[_Group, str] = {}
    for name in apart.tasks:
        other = members.setdefault(groups[name], name)
        if other != name:
            raise InputError(
                f"{apart.place}: apart cannot hold, since together ties {other!r} and {name!r} to one CPU",
                "remove one of the two constraints",
            )
    # Not every impossible case, which is graph colouring: only too many tasks inside one task's CPUs.
    for cpus in dict.fromkeys(group.cpus for group in members):
        if cpus and len(cpus) < len(members):
            confined = [name for group, name in members.items() if group.cpus and group.cpus <= cpus]
            if len(confined) > len(cpus):
                raise InputError(
                    f"{apart.place}: apart cannot hold, since {', '.join(confined)} need a CPU each "
                    f"and may use only {format_cpu_list(cpus)}",
                    "allow more cpus, or keep fewer tasks apart",
                )
