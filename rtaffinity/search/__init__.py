"""Choosing the next placement to try. Nothing here touches a file, a clock or a socket."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rtaffinity.search.search import Search

__all__ = ["Search"]


def __getattr__(name: str) -> object:
    # Loaded on first use: policies build on `space`, and strategies on policies.
    if name != "Search":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rtaffinity.search.search import Search

    return Search
