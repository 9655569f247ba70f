"""Finds the threads that each task consists of, and follows them."""

from rtaffinity.tasks.cgroups import unit_of
from rtaffinity.tasks.follower import Follower
from rtaffinity.tasks.procfs import is_alive, read_thread

__all__ = ["Follower", "is_alive", "read_thread", "unit_of"]
