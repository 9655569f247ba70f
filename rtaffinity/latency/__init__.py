"""Sources of latency samples."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rtaffinity.latency.sources import Sources

__all__ = ["Sources"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that an application that imports the client does not get NumPy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("rtaffinity.latency.sources"), name)
