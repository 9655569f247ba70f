"""A node on simulated time, behind the same `Plant` as a real one."""

from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from rtaffinity.config.values import Trials
from rtaffinity.load import Usage, describe
from rtaffinity.model.batch import Batch
from rtaffinity.model.experience import Scenario
from rtaffinity.model.goal import Goal
from rtaffinity.model.problem import Cpu, Interrupts, Problem, Role, Task
from rtaffinity.phases.tracker import Tracker
from rtaffinity.search import Search
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.loop import search
from rtaffinity.tuning.plant import Cause, LoadSample, Tick, Upset
from rtaffinity.tuning.progress import Progress

DEADLINE_US = 200.0


@dataclass(frozen=True)
class Behaviour:
    """Of the tasks `control` and `bulk` under one placement."""

    miss_rate: float = 0.0
    burst: int = 1
    usual_us: float = 80.0
    miss_us: float = 600.0
    rate_hz: float = 1000.0
    lost: int = 0
    bulk: Usage = Usage(0.5, 0.0, 100.0)  # noqa: RUF009


GOOD, BAD = Behaviour(), Behaviour(miss_rate=0.5)


def done(value):
    future = Future()
    future.set_result(value)
    return future


class Advisor:
    def __init__(self, plant, scenario):
        self._plant = plant
        self._search = Search(scenario.problem, "random", plant.seed)

    def ask(self):
        return done(self._search.ask())

    def tell(self, trial):
        self._search.tell(trial.assignment, trial.latency_us)
        self._plant.told.append(trial)

    def conclude(self, experience):
        self._plant.stored.insert(0, experience)
        return done(experience)

    def close(self):
        pass


class SimulatedPlant:
    """`behave` takes the CPUs of control and bulk, or None while they are unpinned."""

    def __init__(self, behave, seed=0, cpus=2, tick_s=0.1, deadline_us=DEADLINE_US, max_us=None, **limits):
        self.behave, self.seed, self.tick_s = behave, seed, tick_s
        self.job = Job(
            {"control": Goal(deadline_us, max_us=max_us)}, frozenset({"bulk"}), {}, Trials(**limits)
        )
        tasks = (Task("control", Role.CRITICAL, deadline_us), Task("bulk"))
        self.problem = Problem(tuple(map(Cpu, range(cpus))), Interrupts(), tasks)
        self.now_s = self._sampled_s = 0.0
        self.accepted = self.trial = self.forbidden = None
        self.upsets, self.decisions, self.told, self.stored, self.path = [], [], [], [], []
        self.packets_per_s = 1000.0
        self.misses = self.searches = 0
        self.phases = Tracker()
        self.rng = np.random.default_rng(seed)
        self._burst_left = 0

    @property
    def in_force(self):
        placement = self.trial or self.accepted
        return placement and (min(placement["control"]), min(placement["bulk"]))

    @property
    def moves(self):
        return len(self.path)

    def run(self, steps, each_tick=lambda: None):
        with closing(steps):
            try:
                next(steps)
                while self.now_s < 3600:
                    each_tick()
                    steps.send(self.tick())
            except StopIteration as end:
                return end.value
        raise AssertionError("the search did not end in an hour")

    def search(self, progress=None, each_tick=lambda: None, **aims):
        self.progress = progress or Progress()
        return self.run(search(self, self.job, self.progress, **aims), each_tick)

    def tick(self):
        self.now_s += self.tick_s
        behaviour, sample, upsets, self.upsets = self.behave(self.in_force), None, self.upsets, []
        if self.now_s - self._sampled_s > 0.99:
            usage = {"control": Usage(0.05, 0.0, behaviour.rate_hz), "bulk": behaviour.bulk}
            load = describe(usage, {"eth0": self.packets_per_s * self.rng.lognormal(0, 0.1)}, {})
            sample, self._sampled_s = LoadSample(self._sampled_s, usage, load), self.now_s
            if change := self.phases.add(sample, self.now_s):
                upsets.append(Upset(Cause.LOAD, str(change)))
        return Tick(self.now_s, {"control": self._batch(behaviour)}, sample, upsets)

    def _batch(self, behaviour):
        count = round(behaviour.rate_hz * self.tick_s)
        latency_us = behaviour.usual_us * self.rng.lognormal(0, 0.05, count)
        starts = np.flatnonzero(self.rng.random(count) < behaviour.miss_rate / behaviour.burst)
        latency_us[: self._burst_left] = behaviour.miss_us
        for start in starts:
            latency_us[start : start + behaviour.burst] = behaviour.miss_us
        self._burst_left = max(0, max(starts + behaviour.burst, default=self._burst_left) - count)
        self.misses += int(np.count_nonzero(latency_us > DEADLINE_US))
        return Batch(latency_us, lost=behaviour.lost)

    def present(self):
        return frozenset({"control", "bulk"})

    def is_in_force(self, placement):
        return placement == self.accepted

    def own_pins(self):
        return None

    def scenario(self, sample):
        return Scenario(self.problem, {}, sample.load)

    def advisor(self, scenario):
        self.searches += 1
        return Advisor(self, scenario)

    def gate(self):
        return done(self.forbidden)

    def apply(self, placement):
        if placement != self.trial:
            self.trial = placement
            self.path.append((self.now_s, self.in_force))

    def revert(self):
        if self.trial:
            self.trial = None
            self.path.append((self.now_s, self.in_force))

    def accept(self, experience):
        assert self.trial == experience.scenario.problem.placement(experience.assignment)
        self.accepted, self.trial = self.trial, None

    def start_window(self, seconds):
        pass

    def note(self, decision):
        self.decisions.append(decision)


def only(good, behaviour=GOOD, otherwise=BAD):
    return lambda cpus: behaviour if cpus == good else otherwise


def slower(behaviour, factor):
    return replace(behaviour, usual_us=behaviour.usual_us * factor)
