"""Choosing the next placement to try. Nothing here touches a file, a clock or a socket."""

from rtaffinity.search.search import Search

__all__ = ["Search"]
