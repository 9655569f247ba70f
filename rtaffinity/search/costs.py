"""What each mechanism may cost on this machine: the prior, and samples of the posterior.

A task's latency is proportional to 1 + the sum of cost times exposure. Costs are positive and most are
near zero, so the posterior has no closed form and often several modes: either of two mechanisms may
explain a slow trial. Sequential Monte Carlo with Hamiltonian moves keeps those explanations apart.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rtaffinity.search.views import Views

Doubles = NDArray[np.float64]

FREEDOM = 4.0
"""Of the Student-t likelihood, through which the trials decide how much the mechanisms leave unexplained."""

_LEAPS = 6
_STEP = 0.4


@dataclass(frozen=True)
class Belief:
    """A normal distribution over the logarithms of the costs and, last, the log odds that tasks are chained."""

    mean: Doubles
    root: Doubles
    """A square root of the covariance."""


@dataclass(frozen=True)
class Explanations:
    """One row for each sample."""

    parameters: Doubles

    @property
    def costs(self) -> Doubles:
        return np.exp(np.minimum(self.parameters[:, :-1], 20))

    @property
    def chained(self) -> Doubles:
        return (1 + np.tanh(self.parameters[:, -1:] / 2)) / 2

    def log_latency(self, views: Views) -> NDArray[np.float32]:
        """By sample and view."""
        costs, chained = self.costs, self.chained
        weights = np.hstack([costs * (1 - chained), costs * chained]).astype(np.float32)
        return np.log1p(weights @ np.hstack([views.alone, views.chained]).T)


class _Target:
    """The likelihood over whitened parameters, in which the prior is standard normal."""

    def __init__(self, belief: Belief, views: Views, observed: Doubles, whitener: Doubles) -> None:
        self._belief, self._observed, self._whitener = belief, observed, whitener
        self._alone = views.alone.astype(np.float64)
        self._shift = views.chained - self._alone

    def explanations(self, points: Doubles) -> Explanations:
        return Explanations(self._belief.mean + points @ self._belief.root.T)

    def _forward(self, points: Doubles) -> tuple[Doubles, ...]:
        explanations = self.explanations(points)
        costs, chained = explanations.costs, explanations.chained
        shift = costs @ self._shift.T
        latency = 1 + costs @ self._alone.T + chained * shift
        latency = np.maximum(latency, 1)
        misfit = (self._observed - np.log(latency)) @ self._whitener.T
        return costs, chained, shift, latency, misfit, FREEDOM + (misfit**2).sum(axis=1, keepdims=True)

    def __call__(self, points: Doubles) -> tuple[Doubles, Doubles]:
        """The log likelihood and its gradient."""
        costs, chained, shift, latency, misfit, spread = self._forward(points)
        freedom = FREEDOM + len(self._observed)
        pull = (misfit @ self._whitener) * (freedom / spread) / latency
        by_cost = costs * (pull @ self._alone + chained * (pull @ self._shift))
        by_odds = chained * (1 - chained) * (pull * shift).sum(axis=1, keepdims=True)
        return -freedom / 2 * np.log(spread[:, 0]), np.hstack([by_cost, by_odds]) @ self._belief.root

    def curvature(self, points: Doubles) -> Doubles:
        """The Gauss-Newton matrix, averaged over the points."""
        costs, chained, shift, latency, _, spread = self._forward(points)
        by_cost = costs[:, None] * (self._alone + chained[..., None] * self._shift)
        by_odds = (chained * (1 - chained) * shift)[..., None]
        slopes = self._whitener @ (np.concatenate([by_cost, by_odds], axis=2) / latency[..., None])
        slopes *= np.sqrt((FREEDOM + len(self._observed)) / spread / len(points))[..., None]
        flat = slopes.reshape(-1, slopes.shape[2])
        return np.asarray(self._belief.root.T @ (flat.T @ flat) @ self._belief.root)


def explain(
    belief: Belief,
    views: Views,
    observed: Doubles,
    whitener: Doubles,
    rng: np.random.Generator,
    samples: int,
    stages: int,
) -> Explanations:
    """Sample the costs, given log latencies whose residuals `whitener` makes independent."""
    target = _Target(belief, views, observed, whitener)
    points = rng.standard_normal((samples, len(belief.mean)))
    if len(observed) < 2:  # Only differences between latencies say anything about costs.
        return target.explanations(points)
    likelihood, _ = target(points)
    heats = np.geomspace(min(0.2, 0.5 / len(observed)), 1, stages)
    for heat, added in zip([*heats, 1], np.diff(heats, prepend=0, append=1), strict=True):
        weights = np.exp(added * (likelihood - likelihood.max())).cumsum()
        points = points[np.searchsorted(weights, (np.arange(samples) + rng.random()) / samples * weights[-1])]
        points, likelihood = _move(target, points, heat, rng)
    return target.explanations(points)


def _move(target: _Target, points: Doubles, heat: float, rng: np.random.Generator) -> tuple[Doubles, Doubles]:
    """One Hamiltonian move of every point, under the likelihood to the power of `heat`."""
    mass = np.eye(points.shape[1]) + heat * target.curvature(points[:: max(1, len(points) // 12)])
    unmass = np.linalg.inv(np.linalg.cholesky(mass))
    step = _STEP * rng.uniform(0.2, 1, (len(points), 1))
    momentum = rng.standard_normal(points.shape)

    def energy(at: Doubles, likelihood: Doubles) -> Doubles:
        return np.asarray(((at**2).sum(axis=1) + (momentum**2).sum(axis=1)) / 2 - heat * likelihood)

    before, gradient = target(points)
    start, moved, after = energy(points, before), points, before
    push = step / 2 * ((heat * gradient - moved) @ unmass.T)
    for _ in range(_LEAPS):
        momentum = momentum + push
        moved = moved + step * (momentum @ unmass)
        after, gradient = target(moved)
        push = step / 2 * ((heat * gradient - moved) @ unmass.T)
        momentum = momentum + push
    accepted = energy(moved, after) - start < rng.exponential(size=len(points))
    return np.where(accepted[:, None], moved, points), np.where(accepted, after, before)
