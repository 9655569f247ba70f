"""One configuration at work, and all that an operator can ask of it or tell it."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from rtaffinity.config import load_config
from rtaffinity.config.values import Config, Mode
from rtaffinity.errors import Error
from rtaffinity.node.node import Ground
from rtaffinity.node.release import RELEASED
from rtaffinity.placement import Released
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.plant import Decision, Tick
from rtaffinityd.activity import State
from rtaffinityd.real_site import RealSite
from rtaffinityd.stand_in import StandIn
from rtaffinityd.status import Status, TaskStatus, read_status, read_tasks
from rtaffinityd.supervisor import Supervisor


class Desk:
    """A method that cannot do as told raises Error."""

    def __init__(self, config_path: Path, config: Config, ground: Ground, stand_in: StandIn) -> None:
        self._config_path, self._ground, self._stand_in = config_path, ground, stand_in
        self._failures: Mapping[str, str] = {}
        self._tasks: tuple[int, dict[str, TaskStatus]] | None = None
        self._open(RealSite(config, ground, stand_in), trials=0, searches=0)

    @property
    def config(self) -> Config:
        return self.site.config

    @property
    def searches(self) -> int:
        """Since the start. A check that needed no trial is none."""
        return self.site.searches

    @property
    def interval_s(self) -> float:
        """How soon the next tick is due. A switch ahead of a phase needs the usual pace."""
        site, (state, _) = self.site, self.supervisor.state
        is_busy = state in (State.CHECKING, State.SEARCHING) or site.is_trying or site.phases.outlook
        return site.interval_s if is_busy else site.sources.resting_interval_s

    def tick(self) -> Tick:
        try:
            tick = self.site.tick()
        except (Error, OSError) as error:
            self.site.warn_once([f"cannot read the machine: {error}"])
            tick = Tick(time.monotonic())
            self.supervisor.interrupt()  # No trial may run unwatched.
        self.supervisor.step(tick)
        self._failures, self._tasks = tick.failures, None
        return tick

    def status(self) -> Status:
        """The tasks are read once for each tick or move, however many clients ask."""
        site = self.site
        if not self._tasks or self._tasks[0] != site.moves:
            self._tasks = site.moves, read_tasks(site, self.supervisor.vigil, self._failures)
        return read_status(site, self.supervisor, self._tasks[1])

    def retune(self, improve: bool) -> None:
        """It ends in a decision named `result`, `forbidden` or `error`."""
        self.require_retune()
        self._take_back()
        self.supervisor.retune(improve)

    def require_retune(self) -> None:
        site = self.site
        if site.config.mode is not Mode.TUNE:
            raise Error(f"mode {site.config.mode} allows no trials", "set `mode: tune` and reload")
        if site.pause:
            raise Error(f"the daemon is paused: {site.pause}", "run `rtaffinity resume` first")
        if not Job.of(site.config).among(site.present()).goals:
            raise Error("no critical task is running")

    def pause(self, reason: str) -> None:
        self._ground.note(Decision("pause", reason))
        try:
            self.supervisor.interrupt()
        finally:  # Only now, so that the undo waits for no disk, and `paused` means that it is over.
            self._ground.memory.set_pause(reason)

    def resume(self) -> None:
        if self.site.pause:
            self._ground.memory.set_pause(None)
            self._ground.note(Decision("resume", "an operator ended the pause"))
            self.supervisor.interrupt()
        self._take_back()

    def release(self) -> Released:
        self.pause(RELEASED)
        released = self.site.release()
        self._ground.note(Decision("release", str(released)))
        return released

    def reload(self) -> None:
        """A file that is bad, or that cannot be put to work, leaves the old configuration in force."""
        with self._stand_in.covering():
            old, new = self.config, RealSite(load_config(self._config_path), self._ground, self._stand_in)
        counts = self.supervisor.trials, self.searches
        self.close()
        try:
            self._open(new, *counts)
        except (Error, OSError):
            self._open(RealSite(old, self._ground, self._stand_in), *counts)
            raise
        self._ground.note(Decision("reload", f"{self._config_path} is in force"))

    def close(self) -> None:
        self._cleanup.close()

    def _open(self, site: RealSite, trials: int, searches: int) -> None:
        with ExitStack() as cleanup:
            with self._stand_in.covering():  # Until then, answers are about the old site.
                cleanup.enter_context(site).restore()
            self.site = site
            self.supervisor = Supervisor(site, Job.of(site.config), site.config.mode, time.monotonic())
            self.supervisor.trials, site.searches = trials, searches
            cleanup.callback(self.supervisor.close)
            self._cleanup, self._tasks = cleanup.pop_all(), None

    def _take_back(self) -> None:
        if self.site.rival and self.config.mode is not Mode.OBSERVE:
            reason = f"an operator asked, after someone changed {self.site.rival}"
            self._ground.note(Decision("reapply", reason))
            self.site.reapply()
