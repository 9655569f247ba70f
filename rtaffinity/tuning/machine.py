"""All that the decisions know of the world. A real machine and a simulated one both stand behind it.

The decisions are generators, in which each `yield` waits for the next `Tick`. No act blocks for long:
what takes time returns a future.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Protocol, TypeVar

from rtaffinity.model.accepted import AcceptedPlacement, Candidate, DeferredMiss
from rtaffinity.model.batch import Batch
from rtaffinity.model.causes import Findings
from rtaffinity.model.delays import Diagnoses
from rtaffinity.model.load import LoadSample
from rtaffinity.model.problem import Assignment, Placement
from rtaffinity.model.search_record import Scenario, SearchRecord
from rtaffinity.model.trial import Trial

if TYPE_CHECKING:
    from rtaffinity.tuning.phases.tracker import Tracker


class ChangeKind(StrEnum):
    LOAD = "load"
    TRAFFIC = "traffic"
    """Traffic began or ended, so other CPUs are interrupted, though no interrupt has moved."""
    HOST = "host"
    """Interrupts moved, or CPUs came or went."""
    TASKS = "tasks"
    EXTERNAL_CHANGE = "rival"
    """Someone else changed what we placed."""
    LOST = "lost"
    """Samples were lost."""
    GATE = "gate"
    BUDGET = "budget"


@dataclass(frozen=True)
class Invalidation:
    """Something after which a measurement may no longer say what it set out to."""

    cause: ChangeKind
    text: str
    task: str | None = None
    """The task that started or ended."""


class Interrupted(Exception):
    def __init__(self, invalidation: Invalidation) -> None:
        super().__init__(invalidation.text)
        self.invalidation = invalidation


@dataclass(frozen=True)
class Tick:
    now_s: float
    batches: Mapping[str, Batch] = field(default_factory=dict)
    sample: LoadSample | None = None
    invalidations: Sequence[Invalidation] = ()
    failures: Mapping[str, str] = field(default_factory=dict)
    """Why a task has no samples, where its source knows."""
    stalls_us: Mapping[str, float] = field(default_factory=dict)
    """How long each task has been held up so far. It is read only while the tasks are watched closely."""
    unix_s: float = 0.0
    findings: Mapping[str, Findings] = field(default_factory=dict)
    """Why cycles were late. While the tasks are watched closely, those of the tick before."""
    own_cpus: frozenset[int] = frozenset()
    """Where rtaffinity itself may run."""


@dataclass(frozen=True)
class Decision:
    event: str
    reason: str
    numbers: Mapping[str, object] = field(default_factory=dict)


T = TypeVar("T")
Steps = Generator[None, Tick, T]


class Tasks(Protocol):
    def present(self) -> frozenset[str]:
        """The tasks that match something now."""

    def is_in_force(self, placement: Placement) -> bool:
        """Whether, trials aside, the tasks already have just these CPUs, from us or from anyone."""

    def own_cpus(self) -> Placement:
        """Where each task may run with no placement of ours."""

    def scenario(self, sample: LoadSample) -> Scenario:
        """The problem as it stands under this load. Raises Error if no placement is allowed."""

    def flaw(self) -> str | None:
        """Why the accepted placement cannot stay, whatever the latency."""


class Placements(Protocol):
    """Only the `TrialRunner` changes them."""

    @property
    def accepted(self) -> AcceptedPlacement | None: ...

    @property
    def external_change(self) -> str | None:
        """What someone else has changed of our placement."""

    def apply(self, candidate: Candidate) -> None:
        """Put it in force, or go back to the accepted placement and raise Error or Interrupted."""

    def revert(self) -> None:
        """Go back to the accepted placement."""

    def accept(self, accepted: AcceptedPlacement, soon: bool) -> None:
        """Keep what is in force, which this describes. Without `soon`, flash is spared for now."""


class SystemTests(Protocol):
    def start_window(self, seconds: float) -> None:
        """Start them anew, to run once."""

    def stop_window(self) -> None:
        """Those that still run give no result."""

    def rest(self) -> None:
        """From now on they repeat by their `every`."""


@dataclass(frozen=True)
class Baseline:
    """What a search starts from."""

    tails_us: Mapping[str, float]
    causes: Diagnoses = field(default_factory=dict)
    in_force: Placement = field(default_factory=dict)
    """The CPUs that the tasks have now."""


class Searcher(Protocol):
    """One `Search`, wherever it runs. A failure arrives as the Error of a future."""

    def ask(self) -> Future[Assignment | None]: ...

    def tell(self, trial: Trial) -> None: ...

    def discard(self, assignment: Assignment) -> None:
        """Forget that it was asked or told."""

    def conclude(self, record: SearchRecord) -> Future[SearchRecord]:
        """Learn the policy, check it and store it."""

    def close(self) -> None: ...


class Policies(Protocol):
    """What earlier searches found or an operator gave, and the way to find more."""

    @property
    def is_given(self) -> bool:
        """Whether a policy file is to be held in place of what searches found."""

    def prescribe(self, sample: LoadSample) -> AcceptedPlacement:
        """What that file means here and now. Raises Error if it cannot be had."""

    def forget_given(self) -> None:
        """What was measured here outranks what was imported."""

    def nearest(self, scenario: Scenario) -> list[SearchRecord]:
        """The few stored searches that are most like it."""

    def follow_rule(self, record: SearchRecord, scenario: Scenario) -> Assignment | None:
        """The assignment nearest to that search's that keeps its rule in this scenario."""

    def search(self, scenario: Scenario, baseline: Baseline) -> Searcher: ...


class Notes(Protocol):
    """What outlasts a restart, besides the accepted placement."""

    pause: str | None
    miss: DeferredMiss | None

    def set_miss(self, miss: DeferredMiss | None) -> None: ...


@dataclass(frozen=True)
class Machine:
    tasks: Tasks
    placements: Placements
    tests: SystemTests
    policies: Policies
    notes: Notes
    phases: "Tracker"
    gate: Callable[[], Future[str | None]]
    """Looks anew for a reason why the placement must not change now. It cuts an earlier look short."""
    log: Callable[[Decision], None]
