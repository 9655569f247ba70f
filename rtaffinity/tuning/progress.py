"""What a search has done so far. It outlives an interruption, so that the next attempt repeats no trial."""

from dataclasses import dataclass, field

from rtaffinity.model.experience import Scenario
from rtaffinity.model.problem import Assignment
from rtaffinity.tuning.measurement import Measurement
from rtaffinity.tuning.window import Window

PATIENCE_WITH_LOAD = 3


@dataclass
class Progress:
    scenario: Scenario | None = None
    measurements: list[Measurement] = field(default_factory=list)
    """The latest of each assignment tried in that scenario, in the order of their first trials."""
    trials: int = 0
    misses: int = 0
    """Deadlines missed while a trial was in force."""
    load_upsets: int = 0
    suspects: list[Assignment] = field(default_factory=list)
    """Under these a task ended or samples were lost. The second time it is their fault."""
    window: Window | None = None
    trying: Assignment | None = None

    @property
    def heeds_load(self) -> bool:
        """A load that never holds still for a window is one load, and windows must span its changes."""
        return self.load_upsets < PATIENCE_WITH_LOAD

    def enter(self, scenario: Scenario) -> None:
        if self.scenario is None or not self._still_holds(self.scenario, scenario):
            self.measurements = []
        elif self.load_upsets:
            self.load_upsets = PATIENCE_WITH_LOAD  # The change was a passing one, or the trial's own doing.
        self.scenario = scenario

    def record(self, measurement: Measurement) -> None:
        tried = [old.assignment for old in self.measurements]
        place = tried.index(measurement.assignment) if measurement.assignment in tried else len(tried)
        self.measurements[place : place + 1] = [measurement]

    def _still_holds(self, old: Scenario, new: Scenario) -> bool:
        return new.same_as(old if self.heeds_load else Scenario(old.problem, old.hardware, new.load))
