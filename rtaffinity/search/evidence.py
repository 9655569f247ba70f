"""Trials as numbers that a model can be fitted to: log(latency / aim), and the noise of each."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rtaffinity.model.problem import Problem
from rtaffinity.model.trial import Trial
from rtaffinity.search.mechanisms import is_timed

Doubles = NDArray[np.float64]

NOISE = 0.025
ROUGH_NOISE = 0.35  # Of a trial that was cut short, or whose latency is known only to be bad.
LEEWAY_PER_EXCESS = 0.08  # Far from the best, the details say little about what happens near it.
IMPROVEMENT = 0.93  # A task with no deadline aims at this share of its latency in the best trial.
NEAR_BEST = np.log(1.1)
_LEAST_MISS = 0.25  # How far above its limit a failure counts whose latencies do not show it.
_MAX_LOG_RATIO = 14  # A million times the deadline.
_FAILURE = 0.7  # How far above its aim and the median a task counts that starved or never finished.


class Evidence:
    """Arrays run over trials and watched tasks. NaN is not measured."""

    def __init__(self, problem: Problem, trials: Sequence[Trial], failed: Sequence[bool] = ()) -> None:
        """`failed` tells which trials are known to have failed, whatever their rough latencies suggest."""
        timed = [at for at, task in enumerate(problem.tasks) if is_timed(task)]
        tasks = [problem.tasks[at] for at in timed]
        logs = np.log([[trial.latency_us.get(task.name, np.nan) for task in tasks] for trial in trials])
        logs = logs.reshape(len(trials), len(tasks))
        aims = np.log([task.deadline_us or np.nan for task in tasks])
        starved = np.array([trial.starved for trial in trials], dtype=bool)
        rough = np.array([trial.cut_short for trial in trials], dtype=bool)

        has_deadline = ~np.isnan(aims)
        met = (logs <= aims)[:, has_deadline].all(axis=1) & ~starved
        # Deadlines come first: the other tasks count once a trial has met them.
        watched = has_deadline | np.isfinite(logs[met]).any(axis=0)
        if not watched.any():
            watched = ~watched
        free = watched & ~has_deadline
        aims[free] = _best(logs[met][:, free]) + np.log(IMPROVEMENT)

        self.tasks = np.array(timed, dtype=np.intp)[watched]
        self.has_deadline = has_deadline[watched]
        self.log_aims = aims[watched]
        self.met = bool(met.any())
        self.values, is_guess = _with_failures((logs - aims)[:, watched], starved)
        np.clip(self.values, -_MAX_LOG_RATIO, _MAX_LOG_RATIO, out=self.values)
        self.worst = np.fmax.reduce(self.values, axis=1, initial=-np.inf)
        self.worst[np.isinf(self.worst)] = np.inf
        self.noise = np.where(is_guess | rough[:, None], ROUGH_NOISE, NOISE)
        best = self.worst.min(initial=np.inf)
        missed = best + NEAR_BEST if np.isfinite(best) and not self.met else 0.0
        self.limits = np.where(self.has_deadline, missed, NEAR_BEST - np.log(IMPROVEMENT))
        """What is good for each task: within its deadline or, if no trial met them, near the best."""
        for at in np.flatnonzero(failed):
            if rough[at] or np.isnan(self.values[at]).all():
                self.values[at], self.noise[at] = self.as_failure(self.values[at])
        excess = self.values - np.fmin.reduce(self.values, axis=0, initial=np.inf)
        self.leeway = np.hypot(self.noise, LEEWAY_PER_EXCESS * excess)
        """How far each value may be off as a guide to other placements."""

    def as_failure(self, values: Doubles) -> tuple[Doubles, Doubles]:
        """Rough values and their noise, given that the worst task, or those not heard, missed the limit."""
        over = values.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO) - self.limits
        worst = np.fmax.reduce(over, initial=-np.inf)
        is_suspect = np.isnan(over) if worst <= 0 and np.isnan(over).any() else over == worst
        over = np.where(is_suspect, np.fmax(over, _LEAST_MISS), over)
        return over + self.limits, np.where(is_suspect, np.fmin(over / 3, ROUGH_NOISE), ROUGH_NOISE)

    def most_telling(self, count: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The trial and task of at most `count` values, favouring good or late trials and bad values."""
        trial, task = np.nonzero(~np.isnan(self.values))
        rank = np.minimum(self.worst.argsort().argsort(), np.arange(len(self.worst))[::-1])
        within = (-self.values).argsort(axis=1).argsort(axis=1)
        chosen = np.argsort((1 + rank[trial]) * (4 + within[trial, task]), kind="stable")[:count]
        return trial[chosen], task[chosen]


def _best(logs: Doubles) -> Doubles:
    """The row with the lowest sum, where a gap counts as that task's worst. Without any value, 0."""
    finite = np.isfinite(logs)
    highest = np.max(logs, axis=0, where=finite, initial=-np.inf)
    filled = np.where(finite, logs, np.nan_to_num(highest, neginf=0.0))
    return np.asarray(filled[filled.sum(axis=1).argmin()]) if len(logs) else np.zeros(logs.shape[1])


def _with_failures(values: Doubles, starved: NDArray[np.bool_]) -> tuple[Doubles, NDArray[np.bool_]]:
    finite = values[np.isfinite(values)]
    bad = _FAILURE + max(0.0, float(np.median(finite)) if finite.size else 0.0)
    endless = np.isposinf(values)
    values = np.where(endless, max(bad, finite.max(initial=0.0)), values)
    return np.where(starved[:, None], np.fmax(values, bad), values), endless | starved[:, None]
