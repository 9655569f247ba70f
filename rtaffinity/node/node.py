"""A real machine under one configuration: its parts, put together, and its ticks."""

import time
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Self

from rtaffinity.config.values import Config, Mode
from rtaffinity.errors import Error
from rtaffinity.latency.sources import Sources
from rtaffinity.linux.topology import has_idle_driver
from rtaffinity.model.accepted import AcceptedPlacement
from rtaffinity.model.settings import IDLE_LATENCY, SHIELD, describe_settings
from rtaffinity.node.gate import Gate
from rtaffinity.node.placements import KernelPlacements
from rtaffinity.node.policies import PolicySources
from rtaffinity.node.problem import find_starvation, require_cpus
from rtaffinity.node.sampler import Sampler
from rtaffinity.node.session import Session
from rtaffinity.node.tasks import LiveTasks, find_breach
from rtaffinity.node.view import View
from rtaffinity.policy.prolog.session import require_prolog
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.machine import Decision, Interrupted, Machine, Tick
from rtaffinity.tuning.record import LastingRecord
from rtaffinity.tuning.runner import TrialRunner

_MISFIT_FOR_S = 10.0  # At boot, tasks and interfaces may come a little after us.


class Node:
    """Making one checks the configuration against the host. Entering it starts to measure."""

    def __init__(self, config: Config, session: Session, record: LastingRecord | None = None) -> None:
        self.config, self.session, self._record = config, session, record
        require_cpus(config, session.watcher.host)
        self.view = View(config, session.watcher)
        if config.mode is not Mode.OBSERVE:
            session.placer.check(self.view.members)
        if config.mode is Mode.TUNE:
            require_prolog()
        self.policies = PolicySources(self.view, session)
        self._gate = Gate(config.trials)

    def __enter__(self) -> Self:
        session, view = self.session, self.view
        session.said.clear()
        with ExitStack() as cleanup:
            self.placements = cleanup.enter_context(closing(KernelPlacements(view, session, self.policies)))
            self.sources = cleanup.enter_context(
                Sources(self.config.tasks, session.run_dir, view.follower.owners, diagnoses=True)
            )
            self._sampler = cleanup.enter_context(closing(Sampler(view, self.sources)))
            cleanup.callback(self._gate.close)
            phases = self._sampler.phases
            self._tasks = LiveTasks(view, session.placer, self.placements, phases.tasks)
            parts = self._tasks, self.placements, self.sources, self.policies, session.memory, phases
            self.machine = Machine(*parts, self._gate.check, session.log)
            self._started_s = time.monotonic()
            futile = frozenset([] if has_idle_driver() else [IDLE_LATENCY])
            job = replace(Job.of(self.config), futile=futile)
            self.runner = TrialRunner(self.machine, job, self._started_s, self._record)
            cleanup.callback(self.runner.undo, "rtaffinity stops measuring")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def busy_interval_s(self) -> float:
        return min(self.sources.interval_s, self.runner.interval_s)

    def tick(self, closely: bool) -> Tick:
        """Watching `closely` also reads how long each task has been stalled."""
        session, is_pressed = self.session, self.runner.is_pressed
        self.placements.priority.tick(is_pressed)
        if self.config.mode is not Mode.OBSERVE and not is_pressed:
            self.placements.exempt()
            session.warn_once(session.placer.follow(self.view.members))
        self._gate.poll()
        self.policies.pass_on_warnings()
        changes, sample = ([], None) if is_pressed else self._sampler.read_slow_parts()
        if sample:
            now_s = time.monotonic()
            session.warn_once(self.view.remarks())
            if now_s - self._started_s > _MISFIT_FOR_S:
                session.warn_once(fault.message for fault in self.view.faults())
            if not self.runner.trial:
                self._tasks.watch_slowdown(sample.usage, now_s)
            changes += self.placements.check(now_s, at_once=bool(self.runner.trial or changes))
            changes += self.policies.refresh()
        findings = self.sources.diagnose(in_search=True) if closely and not is_pressed else {}
        # Latency comes last, so that nothing lies between seeing a stall and ending it.
        tick = self._sampler.read_latency(closely)
        findings = findings if closely else self.sources.diagnose()
        own_cpus = self.placements.own_cpus
        return replace(tick, sample=sample, invalidations=changes, findings=findings, own_cpus=own_cpus)

    def restore(self) -> None:
        """At a daemon's start or reload, fit the accepted placement to the machine and the configuration.

        This is no change of placement, or else an undo, so no gate applies.
        """
        stored, in_force = self.session.memory.accepted, self.placements.accepted
        if self.config.mode is Mode.OBSERVE or not stored:
            return
        stored = stored.among(self.view.members.keys())
        fitted = stored.under(self.config.consent.fit(stored.settings))
        if in_force and in_force.placement != stored.placement:
            self._give_back_unnamed(in_force, fitted)
        elif in_force and fitted is not stored:
            self._change_settings(fitted)
        elif not in_force and stored.placement:
            try:
                self._hold_after_reboot(fitted)
            except (Error, Interrupted) as error:
                self.session.warn(f"the stored placement is not applied: {error}")

    def _hold_after_reboot(self, stored: AcceptedPlacement) -> None:
        here = self.view.host.fingerprint
        # A NIC may show up late, and the placement is checked by measurement in any case.
        if differing := [key for key in here if key != "nics" and stored.hardware.get(key) != here[key]]:
            raise Error(f"the hardware's {differing[0]} changed")
        if breach := find_breach(stored, self.view, frozenset()):
            raise Error(breach)
        if starved := find_starvation(self.view, self.session.placer, stored.candidate):
            raise Error(starved)
        self.runner.hold(stored)
        numbers = {"assignment": stored.assignment}
        self.session.log(Decision("restore", "the stored placement is applied", numbers))

    def _change_settings(self, fitted: AcceptedPlacement) -> None:
        """The key `shield` is the consent to move what no task names."""
        cause = f"the configuration now asks for {describe_settings(fitted.settings) or 'no shield'}"
        try:
            if SHIELD in fitted.settings and (
                starved := find_starvation(self.view, self.session.placer, fitted.candidate)
            ):
                raise Error(starved)
            self.runner.hold(fitted)
            self.session.log(Decision("restore", f"{cause}: applied", {"assignment": fitted.assignment}))
        except (Error, Interrupted) as error:
            self.session.warn(f"{cause}, but that is not applied: {error}")

    def _give_back_unnamed(self, in_force: AcceptedPlacement, kept: AcceptedPlacement) -> None:
        """Naming a task was the consent to move it."""
        unnamed = ", ".join(sorted(in_force.placement.keys() - kept.placement.keys()))
        cause = f"the configuration no longer names {unnamed}"
        try:
            if kept.placement:
                self.runner.hold(kept)
            else:
                self.placements.release(keep_import=True)
            self.session.log(Decision("release", f"{cause}: given back"))
        except (Error, Interrupted) as error:
            self.session.warn(f"{cause}, but it is not given back: {error}")
