"""How a search ended."""

from dataclasses import dataclass
from enum import StrEnum

from rtaffinity.model.experience import Experience
from rtaffinity.tuning.measurement import Measurement
from rtaffinity.tuning.plant import Upset


class Outcome(StrEnum):
    MET = "met"
    BEST = "best"
    """There was no deadline, and the lowest tail that was found is in force."""
    UNMET = "unmet"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    reason: str
    baseline: Measurement | None = None
    winner: Measurement | None = None
    """What was applied; None if the placement in force stayed."""
    experience: Experience | None = None
    upset: Upset | None = None
    """What stopped the search before its end."""

    @property
    def in_force(self) -> Measurement | None:
        return self.winner or self.baseline
