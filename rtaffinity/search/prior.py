"""What mechanisms are expected to cost before any trial, on a few kinds of machine.

The first kind is agnostic: apart from the obvious, such as a slow CPU, every mechanism is as likely to
matter as any other. The others are fitted to the event-level simulator by `python -m benchmarks.search.fit`.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rtaffinity.search.mechanisms import Floats

KIND_ODDS = (0.5, 0.25, 0.1, 0.15)

MECHANISMS = {
    "woken from another CPU": (-3.8, -3.1, -3.1, -3.1),
    "woken from another core": (-3.8, -1.6, -2.0, -1.8),
    "woken from another cache": (-3.8, -3.4, -2.8, -2.4),
    "woken from another NUMA node": (-3.8, -2.6, -2.2, -2.6),
    "its CPU idles": (-3.8, -5.1, -4.9, -4.8),
    "its core idles": (-3.8, -4.1, -4.2, -3.1),
    "its core idles at times": (-4.3, -4.9, -4.9, -4.6),
    "its core idles and takes no interrupts": (-3.8, -4.6, -4.7, -4.1),
    "background interrupts on its CPU": (-2.5, -4.6, -3.6, -4.2),
    "background interrupts on its sibling": (-3.8, -4.7, -4.1, -4.4),
    "softirqs on its CPU wake other CPUs": (-3.8, -4.8, -3.5, -4.2),
    "softirqs on its sibling wake other CPUs": (-3.8, -4.6, -4.0, -4.0),
    "critical interrupts on its CPU": (-3.8, -5.2, -4.8, -5.0),
    "critical interrupts on its sibling": (-3.8, -4.6, -4.3, -4.3),
    "background load on its interrupt's CPU": (-3.8, -5.3, -4.0, -4.9),
    "background load on its interrupt's core": (-3.8, -5.1, -4.3, -4.6),
    "its interrupt's core idles": (-3.8, -3.9, -4.4, -3.0),
    "its interrupt's core idles at times": (-4.3, -4.0, -4.6, -4.4),
    "a background task on its CPU": (-3.8, -4.7, -4.2, -4.4),
    "background load on its CPU": (-3.8, -4.9, -4.2, -4.5),
    "a background task on its core": (-3.8, -4.3, -3.4, -4.1),
    "background load on its core": (-3.8, -4.6, -3.3, -3.7),
    "a background task on its cache": (-3.8, -4.5, -4.3, -4.3),
    "background load on its cache": (-3.8, -3.6, -3.6, -3.6),
    "a background task on its NUMA node": (-3.8, -4.3, -4.4, -4.4),
    "background load on its NUMA node": (-3.8, -4.1, -4.1, -4.2),
    "a background task on its sibling": (-3.8, -3.6, -2.6, -2.6),
    "background load on its sibling": (-3.8, -4.1, -3.6, -3.7),
    "background load evicts its core's cache": (-3.8, -4.2, -2.8, -3.5),
    "readers on their interrupt's CPU": (-3.8, -4.3, -3.2, -3.3),
    "readers off their interrupt's CPU": (-3.8, -3.7, -3.9, -4.0),
    "readers off their interrupt's core": (-3.8, -4.6, -4.4, -4.5),
    "readers off their interrupt's cache": (-3.8, -4.4, -4.1, -4.0),
    "readers off their interrupt's NUMA node": (-3.8, -4.4, -3.9, -4.0),
    "readers off its CPU": (-3.8, -4.7, -4.3, -4.4),
    "readers on a third CPU": (-3.8, -5.3, -4.9, -5.1),
    "readers scattered": (-3.8, -3.7, -3.8, -3.8),
    "readers on slow CPUs": (-3.8, -3.7, -3.2, -3.4),
    "critical tasks on its CPU": (-1.8, -1.7, -1.4, -1.4),
    "critical tasks on its slow CPU": (-3.8, -3.1, -3.4, -3.3),
    "critical tasks on its sibling": (-3.8, -4.4, -3.9, -3.9),
    "critical load on its CPU": (-0.5, -0.5, -0.5, -0.5),
    "a slow CPU": (-1.2, -1.2, -0.9, -1.1),
    "a cold cache on a slow CPU": (-3.8, -3.3, -3.2, -3.5),
    "its interrupt on a slow CPU": (-3.8, -3.6, -3.7, -3.7),
    "a CPU that is not isolated": (-1.5, -1.5, -1.5, -1.5),
    "unmanaged real-time load on its CPU": (-0.5, -0.5, -0.5, -0.5),
    "load on its CPU": (-3.8, -3.8, -3.8, -3.8),
    "a CPU nearly full": (-3.0, -3.0, -3.0, -3.0),
    "high phases overlap near it": (-1.0, -1.0, -1.0, -1.0),
}
"""For each kind, the median of log(cost / the latency with no cost at all)."""

BLOCKERS = (
    "a background task on its CPU",
    "critical tasks on its CPU",
    "background interrupts on its CPU",
    "unmanaged real-time load on its CPU",
    "a CPU that is not isolated",
)
"""The usual culprits of a gross miss: they can keep a task off its CPU for as long as something else runs."""

SPREAD = 1.4  # Of each log cost: one in six costs four times its median or more.
COMMON_SPREAD = 0.5  # Of all of them together: on some machines placement matters more.


@dataclass(frozen=True)
class Prior:
    """A mixture of normal distributions over the log costs."""

    odds: Floats
    means: Floats
    """By kind and mechanism."""
    root: Floats
    """A square root of the covariance, which the kinds share."""

    @staticmethod
    def of(odds: ArrayLike, means: ArrayLike, spread: float = SPREAD) -> "Prior":
        root = np.linalg.cholesky(spread**2 * np.eye(len(MECHANISMS)) + COMMON_SPREAD**2)
        return Prior(np.array(odds, np.float32), np.array(means, np.float32), root.astype(np.float32))


PRIOR = Prior.of(KIND_ODDS, np.transpose([*MECHANISMS.values()]))
