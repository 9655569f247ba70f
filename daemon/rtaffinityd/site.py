"""What the supervisor needs of a node beyond a `Plant`."""

from typing import Protocol

from rtaffinity.model.experience import Experience, Scenario
from rtaffinity.model.load import Load
from rtaffinity.node.memory import Held, Miss
from rtaffinity.phases.tracker import Tracker
from rtaffinity.tuning.plant import LoadSample, Plant


class Site(Plant, Protocol):
    @property
    def moves(self) -> int:
        """Counts the changes of the placement in force."""

    @property
    def held(self) -> Held | None: ...

    @property
    def level(self) -> Load:
        """The present load, without its noise."""

    @property
    def phases(self) -> Tracker: ...

    @property
    def is_trying(self) -> bool:
        """Whether a trial is in force."""

    @property
    def pause(self) -> str | None: ...

    @property
    def rival(self) -> str | None:
        """What someone else has changed of our placement."""

    @property
    def flaw(self) -> str | None:
        """Why the accepted placement cannot stay, whatever the latency."""

    @property
    def miss(self) -> Miss | None: ...

    def remember(self, miss: Miss | None) -> None: ...

    def hold(self, held: Held, soon: bool = True) -> None:
        """Apply and accept. Without `soon`, flash is spared for now."""

    def recall(self, scenario: Scenario) -> Experience | None:
        """The stored search that met the deadlines in this very scenario."""

    @property
    def has_given_policy(self) -> bool: ...

    def prescribe(self, sample: LoadSample) -> Held:
        """What the operator's policy file means here and now. Raises Error if it cannot be had."""

    def rest(self) -> None:
        """No window is open: system tests repeat by their `every`."""
