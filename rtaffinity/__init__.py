"""Find, apply and explain the CPU placement that meets a real-time deadline."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rtaffinity.model.problem import Problem
    from rtaffinity.search import Search

__all__ = ["Problem", "Search"]

_HOMES = {"Problem": "rtaffinity.model.problem", "Search": "rtaffinity.search"}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that quick commands do not pay for NumPy.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
