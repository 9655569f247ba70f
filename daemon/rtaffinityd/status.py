"""The daemon's state as plain data, for the socket and the metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from rtaffinity.config.values import Mode, TaskConfig
from rtaffinity.model.goal import Verdict
from rtaffinity.model.problem import Assignment, Role
from rtaffinity.model.tally import Tally
from rtaffinity.node.view import present_cpus
from rtaffinityd.activity import State
from rtaffinityd.phase_status import NodePhase, TaskPhase, node_phase, task_phase
from rtaffinityd.real_site import RealSite
from rtaffinityd.supervisor import Supervisor
from rtaffinityd.vigil import Vigil


@dataclass(frozen=True)
class TaskStatus:
    role: Role
    pids: list[int]
    threads: int
    irqs: list[int]
    cpus: list[int]
    """Where it may run now."""
    verdict: Verdict = Verdict.UNKNOWN
    deadline_us: float | None = None
    percentile: float | None = None
    latency_us: float | None = None
    """The percentile of the recent `samples`; None if they do not give one."""
    max_us: float | None = None
    samples: int = 0
    misses: int = 0
    remark: str | None = None
    phase: TaskPhase | None = None


@dataclass(frozen=True)
class Status:
    mode: Mode
    state: State
    reason: str
    assignment: Assignment | None
    """The accepted one."""
    trying: Assignment | None
    policy: list[str]
    verified: bool | None
    """False until a policy found under another load has held under the one that missed."""
    trials: int
    tasks: dict[str, TaskStatus]
    warnings: list[str]
    phase: NodePhase | None


def read_tasks(site: RealSite, vigil: Vigil, failures: Mapping[str, str]) -> dict[str, TaskStatus]:
    def recent(name: str) -> Tally | None:  # One at a time, as each holds a whole histogram.
        return vigil.tasks[name].recent(vigil.now_s) if name in vigil.tasks else None

    def read(task: TaskConfig) -> TaskStatus:
        status = _task_status(site, task, recent(task.name), failures.get(task.name))
        phase = task_phase(site.phases.tasks, task.name, vigil.now_s)
        return replace(status, phase=phase) if phase else status

    return {task.name: read(task) for task in site.config.tasks}


def read_status(site: RealSite, supervisor: Supervisor, tasks: dict[str, TaskStatus]) -> Status:
    held = site.held
    warnings = [*(fault.message for fault in site.view.faults()), *map(str, site.drift), *site.view.remarks()]
    if site.miss:
        warnings.append(
            "deadlines were missed while trials were forbidden; a search follows when they are allowed"
        )
    return Status(
        site.config.mode,
        *supervisor.state,
        held.assignment if held else None,
        supervisor.progress.trying,
        list(held.policy.clauses) if held and held.policy else [],
        not held.unverified if held else None,
        supervisor.trials,
        tasks,
        warnings[:20],
        node_phase(site.phases, supervisor.vigil.now_s),
    )


def _task_status(site: RealSite, task: TaskConfig, tally: Tally | None, failure: str | None) -> TaskStatus:
    members = site.view.members[task.name]
    who = task.role, sorted(members.pids), len(members.threads), sorted(members.irqs), _cpus(site, task.name)
    remark = failure if members else "matches nothing that can be moved"
    if tally is None:
        return TaskStatus(*who, remark=remark)
    if tally.lost:
        remark = remark or f"lost samples ({tally.lost}) leave its percentile unknown"
    return TaskStatus(
        *who,
        tally.verdict,
        tally.goal.limit_us,
        tally.goal.percentile,
        tally.percentile_us,
        tally.max_us,
        tally.samples,
        tally.misses,
        remark,
    )


def _cpus(site: RealSite, task: str) -> list[int]:
    members, placed = site.view.members[task], site.placed.get(task)
    has_drifted = any(drift.task == task for drift in site.drift)
    if placed and site.config.mode is not Mode.OBSERVE and not has_drifted:
        return sorted(placed)
    cpus = {cpu for irq in members.irqs for cpu in site.view.host.irqs[irq].cpus}
    return sorted(cpus | present_cpus(members))
