"""From one CPU for each task to a set of CPUs for each task."""

from rtaffinity.model.constraints import demands, room
from rtaffinity.model.problem import Assignment, Cpu, Placement, Problem, Role, Task


def spread(problem: Problem, assignment: Assignment) -> Placement:
    """Widen the tasks, critical ones first. A task stays narrower where too few CPUs are open to it."""
    if all(task.width == 1 for task in problem.tasks):
        return {task.name: frozenset({assignment[task.name]}) for task in problem.tasks}
    layout = _Layout(problem, assignment)
    for task in sorted(problem.tasks, key=lambda task: task.role is not Role.CRITICAL):
        if task.width > 1:
            layout.widen(task)
    return {name: frozenset(cpus) for name, cpus in layout.sets.items()}


class _Layout:
    def __init__(self, problem: Problem, assignment: Assignment) -> None:
        self._problem = problem
        self._cpus = {cpu.id: cpu for cpu in problem.cpus}
        self._homes = {task.name: self._cpus[assignment[task.name]] for task in problem.tasks}
        self.sets = {name: {cpu.id} for name, cpu in self._homes.items()}
        self._free = {cpu.id: room(cpu) for cpu in problem.cpus}
        self._share: dict[str, float] = {}
        for task in problem.tasks:
            home = assignment[task.name]
            self._share[task.name] = demands(problem, task).get(home, task.load)
            self._free[home] -= self._share[task.name]

    def widen(self, task: Task) -> None:
        home, share = self._homes[task.name], self._share[task.name]
        if home.isolated:  # The kernel balances no load across isolated CPUs.
            return
        partners = {name for group in self._problem.apart if task.name in group for name in group}
        closed = {home.id}.union(*(self.sets[name] for name in partners))
        critical = {
            cpu
            for other in self._problem.tasks
            if other.role is Role.CRITICAL and other is not task
            for cpu in self.sets[other.name]
        }
        critical_cores = {self._cpus[cpu].core for cpu in critical} - {None}

        def drawbacks(cpu: Cpu) -> tuple[int, ...]:
            full = self._free[cpu.id] < share
            return cpu.id in critical, full, cpu.core in critical_cores, *_distance(home, cpu)

        usable = (cpu for cpu in self._problem.cpus if task.may_use(cpu) and not cpu.isolated)
        for cpu in sorted((cpu for cpu in usable if cpu.id not in closed), key=drawbacks)[: task.width - 1]:
            self.sets[task.name].add(cpu.id)
            self._free[cpu.id] -= share


def _distance(one: Cpu, other: Cpu) -> tuple[int, ...]:
    return one.node != other.node, one.cache != other.cache, one.core != other.core, abs(one.id - other.id)
