"""A reason to look at the placement."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Need:
    reason: str
    is_miss: bool = False
    is_asked: bool = False
    improve: bool = False
    must_move: bool = False
    may_search: bool = True
