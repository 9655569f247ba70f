"""The covariance of what the mechanisms leave unexplained, in log latency."""

from dataclasses import dataclass

import numpy as np

from rtaffinity.search.mechanisms import Floats
from rtaffinity.search.views import Views


@dataclass(frozen=True)
class Residual:
    """Each field is a standard deviation."""

    offset: float = 1.0
    """Deadlines may be loose or out of reach."""
    task_offset: float = 0.15
    exposure: float = 0.02
    """Of a mechanism's effect beyond its cost, which may also be a gain."""
    company: float = 0.04
    knowledge: float = 0.15
    interplay: float = 0.04
    """Of effects that do not add up."""
    own_interplay: float = 0.03
    cpu: float = 0.04
    """Of causes on one CPU that no fact shows."""
    own_cpu: float = 0.015
    reach: float = 2.0
    """The distance between exposures over which interplay fades."""

    def between(self, these: Views, those: Views) -> Floats:
        linear = self._linear(these) @ self._linear(those).T
        one, other = self._position(these), self._position(those)
        alike = np.exp(one @ other.T - (one**2).sum(axis=1)[:, None] / 2 - (other**2).sum(axis=1) / 2)
        same_task = (these.task[:, None] == those.task).astype(np.float32)
        same_cpu = (these.cpu[:, None] == those.cpu).astype(np.float32)
        return linear + self._local(alike, same_task, same_cpu)

    def of(self, views: Views) -> Floats:
        """The diagonal of `between(views, views)`."""
        one = np.ones(len(views), np.float32)
        return np.asarray((self._linear(views) ** 2).sum(axis=1) + self._local(one, one, one))

    def _local(self, alike: Floats, same_task: Floats, same_cpu: Floats) -> Floats:
        own = self.task_offset**2 + self.own_interplay**2 * alike + self.own_cpu**2 * same_cpu
        return self.offset**2 + self.interplay**2 * alike + self.cpu**2 * same_cpu + same_task * own

    def _linear(self, views: Views) -> Floats:
        exposures = self.exposure / 2 * (views.alone + views.chained)
        return np.hstack([exposures, self.company * views.company, self.knowledge * views.knowledge])

    def _position(self, views: Views) -> Floats:
        return np.hstack([(views.alone + views.chained) / 2, views.company, views.knowledge]) / self.reach
