"""How an accepted placement breaks the configuration, which may have changed since."""

from collections.abc import Set

from rtaffinity.cpulist import format_cpu_list
from rtaffinity.node.memory import Held
from rtaffinity.node.view import View


def find_breach(held: Held, view: View, present: Set[str]) -> str | None:
    """A task among `present` that the placement lacks runs anywhere, and so keeps no constraint."""
    config, placement = view.config, held.placement
    for task in (task for task in config.tasks if task.name in placement):
        allowed, cpus = task.cpus or config.cpus, placement[task.name]
        if allowed and not cpus <= allowed:
            return f"task {task.name} is placed on CPUs {format_cpu_list(cpus)}, outside its `cpus`"
        meant = held.widths.get(task.name, len(cpus))
        if task.width and not len(cpus) <= min(task.width, len(view.host.cpus)) <= meant:
            shown = format_cpu_list(cpus)
            return f"task {task.name} is placed on CPUs {shown}, and its `width` is {task.width}"
    for constraint in (*config.together, *config.apart):
        placed = [name for name in constraint.tasks if name in placement]
        sets = [placement[name] for name in placed]
        if constraint in config.together:
            is_broken = len({held.assignment[name] for name in placed}) > 1
        else:
            is_broken = sum(map(len, sets)) > len(frozenset().union(*sets))
        if is_broken or (placed and present & ({*constraint.tasks} - placement.keys())):
            return f"the placement breaks the constraint at {constraint.place}"
    return None
