"""Measures what tasks use, and notices when the load changes."""

from rtaffinity.load.detector import Change, ChangeDetector
from rtaffinity.load.sampler import LoadSampler
from rtaffinity.model.load import Load, Usage, describe
from rtaffinity.model.throughput import demand, lost_throughput

__all__ = [
    "Change",
    "ChangeDetector",
    "Load",
    "LoadSampler",
    "Usage",
    "demand",
    "describe",
    "lost_throughput",
]
