"""The loop's whole contact with the world. A real node and a simulated one both stand behind it.

The loop is made of generators. Each `yield` waits for the next `Tick`, and closing a generator
undoes the trial that it has in force. No act blocks for long: what takes time returns a future.
"""

from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol, TypeVar

from rtaffinity.model.batch import Batch
from rtaffinity.model.experience import Experience, Scenario
from rtaffinity.model.load import Load, Usage
from rtaffinity.model.problem import Assignment, Placement
from rtaffinity.model.trial import Trial


@dataclass(frozen=True)
class LoadSample:
    """Rates over about a second, from `since_s` to the tick that brings them."""

    since_s: float
    usage: Mapping[str, Usage]
    load: Load


class Cause(StrEnum):
    LOAD = "load"
    HOST = "host"
    """Interrupts moved, or CPUs came or went."""
    TASKS = "tasks"
    RIVAL = "rival"
    LOST = "lost"
    """Samples were lost."""
    GATE = "gate"
    BUDGET = "budget"


@dataclass(frozen=True)
class Upset:
    """Something after which a measurement no longer says what it set out to."""

    cause: Cause
    text: str


class Interrupted(Exception):
    def __init__(self, upset: Upset) -> None:
        super().__init__(upset.text)
        self.upset = upset


@dataclass(frozen=True)
class Tick:
    now_s: float
    batches: Mapping[str, Batch] = field(default_factory=dict)
    sample: LoadSample | None = None
    upsets: Sequence[Upset] = ()
    failures: Mapping[str, str] = field(default_factory=dict)
    """Why a task has no samples, where its source knows."""


@dataclass(frozen=True)
class Decision:
    event: str
    reason: str
    numbers: Mapping[str, object] = field(default_factory=dict)


T = TypeVar("T")
Steps = Generator[None, Tick, T]


class Advisor(Protocol):
    """One `Search`, wherever it runs. A failure arrives as the Error of a future."""

    def ask(self) -> Future[Assignment | None]: ...

    def tell(self, trial: Trial) -> None: ...

    def conclude(self, experience: Experience) -> Future[Experience]:
        """Learn the policy, check it and store it."""

    def close(self) -> None: ...


class Plant(Protocol):
    def present(self) -> frozenset[str]:
        """The tasks that match something now."""

    def is_in_force(self, placement: Placement) -> bool:
        """Whether, trials aside, the tasks already have just these CPUs, from us or from anyone."""

    def own_pins(self) -> Assignment | None:
        """Where the tasks are, if no placement of ours is accepted and each is pinned to one CPU."""

    def scenario(self, sample: LoadSample) -> Scenario:
        """The problem as it stands under this load. Raises Error if no placement is allowed."""

    def advisor(self, scenario: Scenario) -> Advisor: ...

    def gate(self) -> Future[str | None]:
        """Look anew for a reason why the placement must not change now."""

    def apply(self, placement: Placement) -> None:
        """Start a trial: whole, or undone with an Error, or with Interrupted if the problem was wrong."""

    def revert(self) -> None:
        """Undo the trial in force, if there is one."""

    def accept(self, experience: Experience) -> None:
        """Keep the trial in force, which this experience describes."""

    def start_window(self, seconds: float) -> None:
        """Start the system tests, if any, anew."""

    def note(self, decision: Decision) -> None: ...


def wait_for(future: Future[T]) -> Steps[T]:
    while not future.done():
        yield
    return future.result()
