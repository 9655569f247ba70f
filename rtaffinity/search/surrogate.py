"""The latency that any assignment is expected to give.

It is a Gaussian process on log latency. Its mean is a sum of mechanisms' costs, of which many samples are
kept; its covariance holds whatever those leave unexplained.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rtaffinity.model.experience import Neighbour
from rtaffinity.model.problem import Problem
from rtaffinity.model.relations import Relation
from rtaffinity.model.trial import Trial
from rtaffinity.search import prior
from rtaffinity.search.costs import FREEDOM, Belief, explain
from rtaffinity.search.evidence import IMPROVEMENT, NOISE, Evidence
from rtaffinity.search.mechanisms import Floats
from rtaffinity.search.memory import Observations, observe, recall
from rtaffinity.search.residual import Residual
from rtaffinity.search.space import Rows, Space
from rtaffinity.search.views import Viewer

Doubles = NDArray[np.float64]

SAMPLES = 192
STAGES = 8
MAX_OBSERVATIONS = 128
NEAR_BEST = np.log(1.1)
RESIDUAL = Residual()
_VIEWS_AT_ONCE = 4096
_PROBIT_TO_LOGIT = 1.7


@dataclass(frozen=True)
class Forecast:
    """log(latency / aim) by sample, watched task and row."""

    mean: Floats
    deviation: Floats

    def chance_within(self, limits: Floats) -> Floats:
        """By sample and row, the probability that every task is within its limit."""
        odds = np.exp(np.clip((self.mean - limits) * _PROBIT_TO_LOGIT / self.deviation, -30, 30))
        return np.asarray((1 / (1 + odds)).prod(axis=1))


@dataclass(frozen=True)
class Estimate:
    """A median in microseconds, and the range that holds the truth nine times in ten."""

    median_us: Doubles
    low_us: Doubles
    high_us: Doubles

    @staticmethod
    def of(samples_us: Doubles) -> "Estimate":
        return Estimate(*np.quantile(samples_us, [0.5, 0.05, 0.95], axis=0))


class Surrogate:
    """Rows are positions in `problem.cpus`, one column for each task, as `Space.rows` makes them."""

    def __init__(
        self,
        problem: Problem,
        trials: Sequence[Trial],
        past: Sequence[Neighbour] = (),
        knowledge: Sequence[Relation] = (),
        rng: np.random.Generator | None = None,
        belief: Belief | None = None,
    ) -> None:
        self.problem = problem
        self.evidence = Evidence(problem, trials)
        self._rng = rng or np.random.default_rng(0)
        self._viewer = Viewer(problem, knowledge)
        present = observe(self._viewer, self.evidence, trials, MAX_OBSERVATIONS)
        self._seen = Observations.join([present, *recall(self._viewer, present, past, len(trials))])
        self.anchored = len(self._seen.values) > 0
        """Whether anything tells how high the latencies are, and not just how they differ."""
        self._residual = self._fit_residual()
        self._condition(belief or prior.belief(self._viewer.mechanisms.chains.declared))

    def _fit_residual(self) -> Residual:
        if not self.anchored:
            return replace(RESIDUAL, offset=0.0, task_offset=0.0)
        lowest = np.fmin.reduce(self.evidence.values, axis=0, initial=np.inf)
        lowest = lowest[np.isfinite(lowest)]
        return replace(
            RESIDUAL, task_offset=max(RESIDUAL.task_offset, float(lowest.std()) if lowest.size else 0)
        )

    def _condition(self, belief: Belief) -> None:
        seen = self._seen
        self._centre = float(seen.values.mean()) if self.anchored else 0.0
        observed = seen.values - self._centre + 0.5
        covariance = self._residual.between(seen.views, seen.views) + seen.noise
        whitener = np.linalg.inv(np.linalg.cholesky(covariance))
        self.explanations = explain(belief, seen.views, observed, whitener, self._rng, SAMPLES, STAGES)
        misfit = (observed - self.explanations.log_latency(seen.views)) @ whitener.T
        scale = np.sqrt((FREEDOM + (misfit**2).sum(axis=1)) / (FREEDOM + max(len(observed) - 1, 0)))
        self._whitener, self._misfit = whitener.astype(np.float32), misfit.astype(np.float32)
        self._scale = scale.astype(np.float32)

    def forecast(self, rows: Rows) -> Forecast:
        tasks = self.evidence.tasks
        views = self._viewer.views(rows, tasks)
        known = self._whitener @ self._residual.between(self._seen.views, views)
        mean = self.explanations.log_latency(views) + self._misfit @ known + (self._centre - 0.5)
        variance = np.maximum(self._residual.of(views) - (known**2).sum(axis=0), 0) + NOISE**2
        deviation = self._scale[:, None, None] * np.sqrt(variance).reshape(len(tasks), len(rows))
        return Forecast(mean.reshape(deviation.shape), deviation)

    def chance(self, rows: Rows) -> Doubles:
        """The probability that each row is good: it meets the deadlines or, if no trial did, is near the best."""
        evidence = self.evidence
        best = evidence.worst.min(initial=np.inf)
        missed = best + NEAR_BEST if np.isfinite(best) and not evidence.met else 0.0
        limits = np.where(evidence.has_deadline, missed, NEAR_BEST - np.log(IMPROVEMENT)).astype(np.float32)
        chances = [part.chance_within(limits[:, None]).mean(axis=0) for part in self._forecasts(rows)]
        return np.concatenate(chances, dtype=np.float64)

    def _forecasts(self, rows: Rows):
        for part in np.array_split(
            rows, 1 + len(rows) * len(self._viewer.mechanisms.timed) // _VIEWS_AT_ONCE
        ):
            yield self.forecast(part)
