"""Plans for graphs of tasks on unequal processors."""

from rtaffinity.chains.suggestion import suggest_assignments

__all__ = ["suggest_assignments"]
