"""Sources of latency samples."""

from typing import TYPE_CHECKING

from rtaffinity.lazy import lazy_exports

if TYPE_CHECKING:
    from rtaffinity.latency.sources import Sources

__all__ = ["Sources"]

__getattr__ = lazy_exports(__name__, Sources="sources")
