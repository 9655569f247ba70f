"""From the configuration, the host and the measured load to the problem that a search is given."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from rtaffinity.config.values import Config, Constraint, TaskConfig
from rtaffinity.cpulist import format_cpu_list
from rtaffinity.errors import InputError, NoSafePlacement
from rtaffinity.linux.cgroups import read_exclusive_cpus
from rtaffinity.linux.host import Host
from rtaffinity.linux.load import LoadSampler
from rtaffinity.linux.survey import SurveyedThread, reserved_shares, thread_loads
from rtaffinity.model.accepted import Candidate
from rtaffinity.model.load import Usage
from rtaffinity.model.members import Members
from rtaffinity.model.problem import FULL_CAPACITY, Cpu, Kind, Problem, Role, Task
from rtaffinity.model.space import Space
from rtaffinity.model.starvation import Starvation, ThreadLoad
from rtaffinity.model.throughput import BUSIEST, cpus_needed, load_to_keep
from rtaffinity.node.view import View, present_cpus
from rtaffinity.placement import Inspector
from rtaffinity.tuning.settings import starved_by_shield

_BRIEF_SAMPLE_S = 0.25
_PARALLEL_SHARE = 0.2  # Of a CPU. So much work in further real-time threads earns a further CPU.


def require_cpus(config: Config, host: Host) -> None:
    """An offline CPU may come back; one that the machine lacks is a mistake."""
    online = frozenset(cpu.id for cpu in host.cpus)
    named = [(config.cpus_place, config.cpus), *((task.place, task.cpus) for task in config.tasks)]
    for place, cpus in named:
        if missing := (cpus or frozenset()) - online - host.offline:
            raise InputError(
                f"{place}: this machine has no CPU {format_cpu_list(missing)}",
                f"its online CPUs are {format_cpu_list(online)}",
            )


def _parallel_width(members: Members, measured: Iterable[SurveyedThread], inspector: Inspector) -> int:
    """Busy real-time threads that ran side by side would take turns on one CPU, and answer later for it.

    They get at most half of the CPUs that they had, so that the search has some to keep them from.
    """
    shares = {
        one.thread: one.running for one in measured if one.is_real_time and one.thread in members.threads
    }
    width = min(len(shares), 1 + round(sum(sorted(shares.values())[:-1]) / _PARALLEL_SHARE))
    return min(width, len(inspector.original_cpus(Members(frozenset(shares)))) // 2) if width > 1 else 1


def idle_problem(view: View, inspector: Inspector, absent_too: bool = False) -> Problem:
    """The problem with no load. Raises InputError if no assignment keeps the constraints."""
    config = view.config
    chosen = [task for task in config.tasks if absent_too or view.members[task.name]]
    names = {task.name for task in chosen}
    with inspector.at_one_moment():
        usable = {task.name: _usable_cpus(task, view, inspector) for task in chosen}
    tasks = tuple(
        Task(
            task.name,
            task.role,
            task.deadline_us or task.max_us,
            task.kind,
            usable[task.name],
            view.wiring.own_interrupts.get(task.name),
            task.width or 1,
            after=tuple(name for name in task.after if name in names),
            may_widen=task.role is Role.BACKGROUND and task.kind is Kind.THREADS and not task.width,
        )
        for task in chosen
    )

    def among(constraints: Sequence[Constraint]) -> dict[str, tuple[str, ...]]:
        groups = {one.place: tuple(name for name in one.tasks if name in names) for one in constraints}
        return {place: group for place, group in groups.items() if len(group) > 1}

    together, apart = among(config.together), among(config.apart)
    constraints = tuple(together.values()), tuple(apart.values())
    problem = Problem(view.host.cpus, view.wiring.interrupts, tasks, *constraints)
    if tasks and Space(problem).any() is None:
        raise _first_impossible(problem, together, apart)
    return problem


def loaded_problem(
    view: View, inspector: Inspector, usage: Mapping[str, Usage], absent_too: bool = False
) -> Problem:
    """The present tasks, as wide as their load needs. Raises NoSafePlacement if it allows nothing."""
    idle, measured = idle_problem(view, inspector, absent_too), view.follower.real_time_threads()
    reserved = reserved_shares(measured, view.members)
    threads = _thread_loads(idle, view, inspector, usage, measured)
    starvation = Starvation(threads)
    configs = {task.name: task for task in view.config.tasks}

    def loaded(task: Task) -> Task:
        config, members, used = configs[task.name], view.members[task.name], usage.get(task.name, Usage())
        width = config.width or max(
            cpus_needed(used, len(members.threads), config.slowdown, len(idle.cpus)),
            _parallel_width(members, measured, inspector) if task.role is Role.CRITICAL else 1,
            starvation.fewest_cpus(task.name, task.cpus or frozenset()),
        )
        running = used.running * _speed(members, idle.cpus)
        run_us = min(1e6 * running / used.wakeups_per_s, 1e6) if used.wakeups_per_s else None
        load = load_to_keep(running, config.slowdown)
        return replace(task, width=min(width, len(idle.cpus)), load=load, run_us=run_us)

    def widest(task: Task) -> Task:
        return replace(task, width=len(idle.cpus)) if task.may_widen and task.load > 1 - BUSIEST else task

    cpus = tuple(replace(cpu, reserved=reserved.get(cpu.id, 0.0)) for cpu in idle.cpus)
    problem = replace(
        idle,
        cpus=cpus,
        tasks=tuple(map(loaded, idle.tasks)),
        threads=threads,
        exclusive=read_exclusive_cpus(),
    )
    # On a full machine the busy tasks may fit only as the scheduler shares them out.
    attempts = problem, replace(problem, tasks=tuple(map(widest, problem.tasks)))
    for attempt in attempts:
        if Space(attempt).any() is not None:
            return attempt
    raise _why_none_is_safe(attempts[-1])


def _thread_loads(
    problem: Problem,
    view: View,
    inspector: Inspector,
    usage: Mapping[str, Usage],
    measured: Iterable[SurveyedThread],
) -> tuple[ThreadLoad, ...]:
    threads = thread_loads(problem, view.config, view.members, usage, measured)
    left_alone = inspector.left_alone_by_shield(one.tid for one in threads if one.tid and not one.task)
    return tuple(replace(one, is_left_alone=one.tid in left_alone) for one in threads)


def find_starvation(view: View, inspector: Inspector, candidate: Candidate) -> str | None:
    """Who would starve under a placement that gets no trial, as far as the threads that run now show."""
    members, placement = view.members, candidate.placement
    tasks = tuple(
        Task(t.name, t.role, kind=t.kind)
        for t in view.config.tasks
        if t.name in placement and members[t.name]
    )
    if not tasks:
        return None
    sampler = LoadSampler()
    sampler.sample(members, time.monotonic())
    time.sleep(_BRIEF_SAMPLE_S)
    usage, measured = sampler.sample(members, time.monotonic()), view.follower.real_time_threads()
    problem = Problem(view.host.cpus, view.wiring.interrupts, tasks, exclusive=read_exclusive_cpus())
    threads = _thread_loads(problem, view, inspector, usage, measured)
    starved = next(iter(Starvation(threads).reasons(placement)), None)
    return starved or starved_by_shield(replace(problem, threads=threads), candidate)


def _why_none_is_safe(problem: Problem) -> NoSafePlacement:
    unloaded = replace(problem, tasks=tuple(replace(task, load=0.0) for task in problem.tasks))
    space = Space(replace(problem, threads=()))
    if space.any() is None:
        space = Space(replace(unloaded, threads=()))
        if Space(unloaded).any() is not None:
            busiest = max(problem.tasks, key=lambda task: task.load)
            need = f"{busiest.name} alone needs {busiest.load:.2f} CPUs"
            return NoSafePlacement(
                f"every allowed placement would overfill a CPU ({need})",
                "allow more `cpus`, drop a constraint or a `width`, raise a `slowdown`, or lower the load",
            )
    reasons = Counter(text for row in islice(space, 100) for text in problem.starves(space.assignment(row)))
    return NoSafePlacement(
        "no allowed placement is safe: " + "; ".join(text for text, _ in reasons.most_common(3)),
        "allow more `cpus`, drop a constraint or a `width`, or make such a thread a task of its own",
    )


def _speed(members: Members, cpus: Sequence[Cpu]) -> float:
    """Of the fastest CPU that the task may run on now, where the scheduler sends a busy thread."""
    capacities = {cpu.id: cpu.capacity for cpu in cpus}
    if len(set(capacities.values())) == 1:
        return 1.0
    reach = present_cpus(members) & capacities.keys()
    return max((capacities[cpu] for cpu in reach), default=FULL_CAPACITY) / FULL_CAPACITY


def _usable_cpus(task: TaskConfig, view: View, inspector: Inspector) -> frozenset[int]:
    members = view.members[task.name]
    reach = inspector.allowed(members)
    named = task.cpus or view.config.cpus or reach
    cpus = named & reach
    cause = f"it is confined to {format_cpu_list(reach)} and the configuration names {format_cpu_list(named)}"
    if cpus and not task.cpus:
        isolated = frozenset(cpu.id for cpu in view.host.cpus if cpu.isolated)
        original = inspector.original_cpus(members) if isolated else frozenset()
        if original and original <= isolated:
            cpus, cause = cpus & isolated, f"it stays on the isolated CPUs {format_cpu_list(isolated)}"
        elif task.role is Role.BACKGROUND:
            cpus, cause = cpus - isolated, f"it stays off the isolated CPUs {format_cpu_list(isolated)}"
    if not cpus:
        raise InputError(f"{task.place}: task {task.name} has no CPU to go to: {cause}", "set its own `cpus`")
    return cpus


def _first_impossible(
    problem: Problem, together: Mapping[str, tuple[str, ...]], apart: Mapping[str, tuple[str, ...]]
) -> InputError:
    ties, splits = (*together.values(),), (*apart.values(),)
    one_more_each = [
        *(replace(problem, together=ties[: count + 1], apart=()) for count in range(len(ties))),
        *(replace(problem, apart=splits[: count + 1]) for count in range(len(splits))),
    ]
    first = next(at for at, partial in enumerate(one_more_each) if Space(partial).any() is None)
    place, group = [*together.items(), *apart.items()][first]
    kind = "together" if first < len(ties) else "apart"
    reach = (
        f"{task.name} on {format_cpu_list(task.cpus or ())}" for task in problem.tasks if task.name in group
    )
    return InputError(
        f"{place}: these tasks cannot be kept {kind}, given where they may go: {', '.join(reach)}",
        "drop a constraint or allow more CPUs",
    )
