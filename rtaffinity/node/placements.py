"""Placements on a real machine: putting them in force, keeping them, and noticing what others change."""

import time

from rtaffinity.config.values import Mode
from rtaffinity.errors import Error
from rtaffinity.model.accepted import AcceptedPlacement, Candidate
from rtaffinity.model.members import Members
from rtaffinity.model.problem import Kind, Placement, Role
from rtaffinity.node.memory import release
from rtaffinity.node.own_scheduling import SelfAffinity, TrialPriority
from rtaffinity.node.policies import PolicySources
from rtaffinity.node.session import Session
from rtaffinity.node.view import View
from rtaffinity.placement import Drift, DriftKind, ImmovableIrq, Released
from rtaffinity.tuning.machine import ChangeKind, Decision, Interrupted, Invalidation

_CROWDED = 0.8  # The share of a CPU in unmanaged real-time threads, above which we might starve there.
# A check reads every placed thread's mask. At rest, thousands of them are read less often.
_CHECK_CPU_SHARE, _LONGEST_PAUSE_S = 0.003, 4.0
_OF_THE_HOST = (DriftKind.OFFLINE, DriftKind.RESET)


class KernelPlacements:
    def __init__(self, view: View, session: Session, policies: PolicySources) -> None:
        self._view, self._session, self._placer, self._policies = view, session, session.placer, policies
        self._self = SelfAffinity({cpu.id for cpu in view.host.cpus if cpu.isolated}, self._placer.own_cpus())
        self.priority = TrialPriority(self._self)
        self._critical = [
            t.name for t in view.config.tasks if t.role is Role.CRITICAL and t.kind is Kind.THREADS
        ]
        self._real_time: set[str] = set()
        self._check_due_s = 0.0
        self.reserved = view.follower.reserved()
        """The share of each CPU that unmanaged real-time threads took, when that was last measured."""
        self.drift: list[Drift] = []

    @property
    def accepted(self) -> AcceptedPlacement | None:
        """None also if the one on record is from before a reboot, and not in force yet."""
        return self._session.memory.accepted if self._placer.accepted else None

    @property
    def own_cpus(self) -> frozenset[int]:
        return self._self.cpus

    @property
    def external_change(self) -> str | None:
        return next((drift.text for drift in self.drift if drift.kind not in _OF_THE_HOST), None)

    def apply(self, candidate: Candidate) -> None:
        if self._placer.in_force == self._placer.accepted:
            self._session.warn_once(self._overridden_pins(candidate.placement))
        self._self.widen()
        # At the best nice value we would stall an ordinary critical task for as long as the move takes.
        members = self._view.members
        running = [members[name] for name in self._critical if members[name]]
        self.priority.hurry(True, may_favour=all(map(_is_real_time, running)))
        self.exempt()
        try:
            self._placer.apply(candidate.placement, members, candidate.settings)
        except BaseException as error:
            self.priority.hurry(False)
            if not isinstance(error, ImmovableIrq):
                raise
            self._view.refused_irqs[error.irq] = "the kernel refuses"
            self._view.refresh_host()
            raise Interrupted(Invalidation(ChangeKind.HOST, error.message)) from None
        finally:
            self._moved()

    def revert(self) -> None:
        self._self.widen()
        try:
            self._placer.revert()
        except Error as error:  # The placer goes on trying with each tick.
            self._session.log(Decision("error", f"undoing a trial: {error}"))
        finally:
            self.priority.hurry(False)
            self._moved()

    def accept(self, accepted: AcceptedPlacement, soon: bool) -> None:
        self._placer.accept()
        self.priority.hurry(False)
        self._session.memory.set_accepted(accepted, soon)
        self._policies.mark_used(accepted)

    def exempt(self) -> None:
        wiring = self._view.wiring
        self._placer.exempt({*self._child_pids}, wiring.critical_irqs, wiring.critical_interfaces)

    def reapply(self) -> None:
        self._self.widen()
        self._placer.reapply(self._view.members)
        self._moved()

    def release(self, keep_import: bool = False) -> Released:
        self._self.widen()
        try:
            return release(self._placer, self._session.memory, keep_import)
        finally:  # One that fails has given back all that it could.
            self._moved()

    def check(self, now_s: float, at_once: bool) -> list[Invalidation]:
        """What is new of others' changes and of CPUs that went offline. Tasks follow a CPU that returns."""
        self._avoid_critical_cpus()
        if not (at_once or self.drift or now_s >= self._check_due_s):
            return []
        started_s = time.thread_time()
        before, self.drift = self.drift, self._placer.drift()
        self._check_due_s = now_s + min((time.thread_time() - started_s) / _CHECK_CPU_SHARE, _LONGEST_PAUSE_S)
        known = {(drift.task, drift.kind) for drift in before}
        new = [_invalidation(drift) for drift in self.drift if (drift.task, drift.kind) not in known]
        returned = _offline_tasks(before) - _offline_tasks(self.drift)
        reasons = [f"the CPUs of {', '.join(sorted(returned))} are back"] if returned else []
        resets = [drift for drift in self.drift if drift.kind is DriftKind.RESET]
        if not self.external_change:  # Writing again would overrule that too.
            reasons += map(str, resets)
        if reasons and self._view.config.mode is not Mode.OBSERVE:
            self._session.log(Decision("reapply", "; ".join(reasons)))
            try:
                self.reapply()
                return [*map(_invalidation, resets)]
            except Error as error:
                self._session.warn_once([str(error)])
        return new

    def close(self) -> None:
        self.priority.close()
        self._self.widen()

    @property
    def _child_pids(self) -> list[int]:
        return [*self._policies.child_pids, *self.priority.child_pids]

    def _moved(self) -> None:
        self.drift = []
        self._avoid_critical_cpus()

    def _avoid_critical_cpus(self) -> None:
        members, placed = self._view.members, self._placer.in_force or {}
        self._real_time |= {name for name, task in members.items() if _is_real_time(task)}
        crowded = {cpu for cpu, share in self.reserved.items() if share > _CROWDED}
        crowded = crowded.union(*(placed.get(name, ()) for name in self._real_time))
        self._self.avoid((members[name] for name in self._critical), crowded, self._child_pids)

    def _overridden_pins(self, placement: Placement) -> list[str]:
        members = self._view.members
        with self._placer.at_one_moment():
            pinned = [name for name in placement if self._placer.own_pins(members.get(name, Members()))]
        return [
            f"task {name} has a pin of its own: it is overridden, and `release` restores it"
            for name in pinned
        ]


def _is_real_time(task: Members) -> bool:
    return any(thread.priority for thread in task.threads)


def _invalidation(drift: Drift) -> Invalidation:
    if drift.kind in _OF_THE_HOST:
        return Invalidation(ChangeKind.HOST, drift.text)
    return Invalidation(ChangeKind.EXTERNAL_CHANGE, f"someone else changed {drift}")


def _offline_tasks(drifts: list[Drift]) -> set[str]:
    return {drift.task for drift in drifts if drift.kind is DriftKind.OFFLINE}
