"""Inductive logic programming over bit vectors: the cheapest union of conjunctions of features."""

from rtaffinity.ilp.solver import Solution, solve
from rtaffinity.ilp.task import Feature

__all__ = ["Feature", "Solution", "solve"]
