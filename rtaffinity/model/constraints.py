"""Which assignments may be tried at all."""

from collections import Counter

from rtaffinity.model.problem import FULL_CAPACITY, Assignment, Cpu, Problem, Task

MAX_FILL = 1.1  # Measured loads are rough, and a task that has a CPU to itself may read a little over 1.
_ROUNDING = 1e-9


def room(cpu: Cpu) -> float:
    """The load that managed tasks may put on a CPU, in CPUs of full capacity."""
    return max(0.0, MAX_FILL - cpu.reserved) * cpu.capacity / FULL_CAPACITY + _ROUNDING


def demands(problem: Problem, task: Task) -> dict[int, float]:
    """For each CPU that the task may use, the load that it puts there when assigned to it."""
    usable = [cpu for cpu in problem.cpus if task.may_use(cpu)]
    width = min(task.width, sum(not cpu.isolated for cpu in usable))
    return {cpu.id: task.load if cpu.isolated else task.load / width for cpu in usable}


def allows(problem: Problem, assignment: Assignment) -> bool:
    if assignment.keys() != {task.name for task in problem.tasks}:
        return False
    filled: dict[int, float] = dict.fromkeys(assignment.values(), 0.0)
    for task in problem.tasks:
        cpu = assignment[task.name]
        demand = demands(problem, task).get(cpu)
        if demand is None:
            return False
        filled[cpu] += demand

    def sharing(group: tuple[str, ...]) -> Counter[int]:
        return Counter(assignment[name] for name in group)

    return (
        all(filled.get(cpu.id, 0.0) <= room(cpu) for cpu in problem.cpus)
        and all(len(sharing(group)) <= 1 for group in problem.together)
        and all(len(sharing(group)) == len(group) for group in problem.apart)
    )
